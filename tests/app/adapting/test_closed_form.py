"""The adapter's pooling, solution and choice, against their formulas in NumPy."""

import numpy as np
import pytest
import timm
import torch

from dcfast.adapting import views
from dcfast.adapting.choice import choose
from dcfast.adapting.solve import Choice, Moments, Rows, Shares, Solver
from dcfast.config.schema import AdapterSettings
from dcfast.models.adapter import MOST_COLUMNS, Block, Pooled, choose_blocks
from dcfast.models.resnet import ResNet
from dcfast.models.timm_backbone import as_backbone

BLOCKS = [Block("features", -1, 24), Block("mean", 0, 30), Block("peak", 0, 10)]
RANK = 12


def random_rows(images, seed=0):
    """With large means, unlike scales and a dead column, as real features have."""
    fixed, random = np.random.RandomState(0), np.random.RandomState(seed + 1)
    mixing = fixed.randn(4, 64, 64) * fixed.rand(4, 64, 1) ** 3
    pooled, crop, turn, teacher = random.randn(images, 64) @ mixing
    crop, turn = random.randn(2, images, 64) @ mixing[1:3]
    scale = np.exp(fixed.randn(64)) * (np.arange(64) != 40)
    tables = [(each + 20) * scale for each in (pooled, pooled + crop, pooled + turn)]
    teacher = teacher[:, :20] + random.randn(images, 20)
    return Rows(*(torch.tensor(t, dtype=torch.float32) for t in (tables[0], teacher, *tables[1:])))


def by_the_formulas(rows, choice, new):
    """The inner products of the new images' features, which no rotation changes."""
    x, teacher, cropped, turned = (table.double().numpy() for table in vars(rows).values())
    centred, new = x - x.mean(0), new.double().numpy() - x.mean(0)
    spread = np.concatenate([s + 0.1 * s.mean() for s in np.split(x.std(0), [24, 54])])
    early, late = (np.repeat(w, [24, 30, 10]) / spread for w in ([0.5, 1, 0.5], [1, 0.4, 0.2]))

    def leading(mapping):
        return mapping @ np.linalg.svd(centred @ mapping, full_matrices=False)[2][:RANK].T

    scale = {"early": early, "late": late}[choice.emphasis]
    crops, turns = (np.cov(((x - view) * scale).T, bias=True) for view in (cropped, turned))
    noise = crops + choice.turns * turns
    values, vectors = np.linalg.eigh(noise + 0.5 * noise.diagonal().mean() * np.eye(64))
    invariant = leading(scale[:, None] * vectors / np.sqrt(values))

    penalty = np.sqrt(800 * (centred * late).var(0).mean()) * np.eye(64)
    wanted = np.vstack([teacher - teacher.mean(0), np.zeros((64, 20))])
    guess = late[:, None] * np.linalg.lstsq(np.vstack([centred * late, penalty]), wanted)[0]
    parts = invariant, leading(guess), np.diag(late)[:, :24]
    features = [new @ part / np.sqrt((centred @ part).var(0).sum()) for part in parts]
    return sum(share * f @ f.T for share, f in zip(choice.shares, features, strict=True))


@pytest.mark.parametrize("images", [50, 400])
@pytest.mark.parametrize(
    "choice",
    [
        Choice(Shares(1, 0, 0), 0.0, "early"),
        Choice(Shares(0, 1, 0), 0.0, "late"),
        Choice(Shares(0.5, 0.3, 0.2), 1.5, "late"),
    ],
)
def test_the_solution_is_the_float64_formula_s(images, choice):
    rows, new = random_rows(images), random_rows(30, seed=1).pooled
    features = Solver(Moments.of(rows, "torch"), BLOCKS, RANK).adapter(choice)(new).detach()
    expected = by_the_formulas(rows, choice, new)
    found = (features @ features.T / features.shape[1]).numpy()
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


def test_standardising_the_features_keeps_their_spectrum():
    rows = random_rows(400)
    adapter = Solver(Moments.of(rows, "torch"), BLOCKS, 48).adapter(
        Choice(Shares(1, 0, 0), 0, "early")
    )
    features = adapter(rows.pooled).detach()
    before, after = (torch.linalg.svdvals(f) for f in (features, features / features.std(0)))
    assert before[0] > 10 * before[-1]
    torch.testing.assert_close(after, before, rtol=0.25, atol=0)


def test_copies_of_one_image_give_finite_features():
    same = torch.ones(20, 64)
    rows = Rows(same, torch.zeros(20, 5), same, same)
    choice, _ = choose(rows, torch.arange(20) % 2, BLOCKS, AdapterSettings(rank=RANK), "torch")
    adapter = Solver(Moments.of(rows, "torch"), BLOCKS, RANK).adapter(choice)
    features = adapter(random_rows(3).pooled)
    assert features.isfinite().all()
    assert features.std(0).min() > 0


def two_factors(*, is_in_last_stage=False):
    """Turning an image changes one factor and leaves the other. Each fills half of a block."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(*shape, generator=generator)

    kept, changed = torch.arange(600) % 6, torch.arange(600) // 6 % 6
    codes = noise(2, 6, 15)

    def pooled(second):
        factors = torch.cat([codes[0, kept], 2 * codes[1, second]], 1) + noise(600, 30)
        own = factors[:, :24] if is_in_last_stage else noise(600, 24)
        return torch.cat([own, noise(600, 30) if is_in_last_stage else factors, noise(600, 10)], 1)

    whole = pooled(changed)
    turned = pooled(torch.randint(6, (600,), generator=generator))
    teacher = whole[:, :24] if is_in_last_stage else whole[:, 24:54]
    return Rows(whole, teacher, pooled(changed), turned), kept, changed


def test_labels_decide_whether_a_turn_matters():
    rows, kept, changed = two_factors()
    settings = AdapterSettings(rank=5)
    unlabelled, used_labels = choose(rows, torch.full((600,), -1), BLOCKS, settings, "torch")
    assert not used_labels
    (ignoring, _), (heeding, used_labels) = (
        choose(rows, labels, BLOCKS, settings, "torch") for labels in (kept, changed)
    )
    assert used_labels
    assert heeding.turns <= unlabelled.turns <= ignoring.turns
    assert heeding.turns < ignoring.turns


@pytest.mark.parametrize("is_familiar", [False, True])
def test_without_labels_the_teacher_shows_whether_the_weights_know_the_images(is_familiar):
    rows, *_ = two_factors(is_in_last_stage=is_familiar)
    choice, _ = choose(rows, torch.full((600,), -1), BLOCKS, AdapterSettings(rank=RANK), "torch")
    assert (choice.shares.invariant == 0) == is_familiar


@torch.no_grad()
def test_the_statistics_are_those_of_the_stages_before_the_last():
    torch.manual_seed(0)
    network, images = ResNet("resnet18", 3, small_stem=False).eval(), torch.randn(2, 3, 48, 64)
    blocks = choose_blocks(network, images)
    maps = [each.double().numpy() for each in network.forward_stages(images).maps[1:4]]
    down, across = np.array([-2, 0, 2])[:, None] / 3, np.array([-3, -1, 1, 3]) / 4
    expected = [network(images).numpy()]
    for stage in maps:
        expected += [stage.mean((2, 3)), np.sqrt(stage.var((2, 3)) + 1e-6)]
    expected += [stage.max((2, 3)) for stage in maps]
    expected += [(maps[2] * ramp).mean((2, 3)) for ramp in (across, down, across * down)]
    np.testing.assert_allclose(Pooled(network, blocks)(images), np.hstack(expected), atol=1e-5)


def test_a_deep_transformer_is_read_at_each_quarter_and_within_the_limit():
    network = as_backbone(timm.create_model("test_vit", depth=12, embed_dim=384, img_size=32))
    blocks = choose_blocks(network.eval(), torch.zeros(1, 3, 32, 32))
    assert {block.stage for block in blocks[1:]} == {2, 5, 8}
    assert MOST_COLUMNS - 384 < sum(block.width for block in blocks[1:]) <= MOST_COLUMNS


def test_a_quarter_turn_is_torch_s_and_the_mildest_crop_is_the_image():
    images, draws = torch.randn(1, 3, 8, 8), torch.zeros(1, views.DRAWS)
    draws[0, :2], draws[0, 8] = -1, 0.5
    torch.testing.assert_close(views.cropped(images, draws), images)
    torch.testing.assert_close(views.turned(images, draws), images.rot90(1, (2, 3)))
