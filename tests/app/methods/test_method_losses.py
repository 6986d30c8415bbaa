"""Each method's loss against lightly's, in float64, in value and gradient."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from lightly import loss as lightly
from lightly.loss.wmse_loss import WMSELoss
from lightly.models.utils import update_momentum
from lightly.utils.scheduler import cosine_schedule
from torch import nn

from dcfast.config import load_config
from dcfast.config.parts import Networks
from dcfast.engine.task import Update
from dcfast.methods.ema import EmaTeacher
from dcfast.methods.wmse import whiten
from dcfast.pretraining.task import PretrainTask
from dcfast.runtime.world import World
from support.runs import flags

ROWS, WIDTH, PROTOTYPES = 24, 6, 11


def build(name, **settings):
    settings = {f"method.{key}": value for key, value in settings.items()}
    settings |= {"method.name": name, "method.width": WIDTH, "train.batch_size": ROWS}
    return PretrainTask(
        Networks.of(load_config("small_cpu", flags(settings))), None, World()
    ).method


def views_of(count, width, seed):
    draws = torch.randn(ROWS, 1 + count, width, generator=torch.Generator().manual_seed(seed))
    return draws[:, :1] + 0.7 * draws[:, 1:]


def cosines_of(count, seed):
    return views_of(count, PROTOTYPES, seed).tanh()


def agree(method, outputs, peer):
    """`peer` takes each output as a list of views."""
    ours = {name: value.clone().requires_grad_() for name, value in outputs.items()}
    theirs = {name: value.double().requires_grad_() for name, value in outputs.items()}
    found = sum(method.losses(ours).values())
    expected = peer(**{name: list(value.unbind(1)) for name, value in theirs.items()}).squeeze()
    (found + expected).backward()
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    for name in outputs:
        if theirs[name].grad is None:
            assert ours[name].grad is None
        else:
            assert (ours[name].grad - theirs[name].grad).norm() < 1e-4 * theirs[name].grad.norm()


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("barlow", lightly.BarlowTwinsLoss(load_config("small_cpu").method.alpha)),
        ("vicreg", lightly.VICRegLoss()),
        ("simclr", lightly.NTXentLoss(0.2)),
    ],
)
def test_losses_of_two_embeddings(name, peer):
    agree(build(name), {"embeddings": views_of(2, WIDTH, 0)}, lambda embeddings: peer(*embeddings))


def test_byol():
    def equation_2(predictions, targets):
        pairs = zip(predictions, reversed(targets), strict=True)
        return sum(
            (F.normalize(p) - F.normalize(t.detach())).square().sum(1) for p, t in pairs
        ).mean()

    outputs = {"predictions": views_of(2, WIDTH, 0), "targets": views_of(2, WIDTH, 1)}
    agree(build("byol"), outputs, equation_2)


@pytest.mark.parametrize("stop_gradient", [True, False])
def test_simsiam(stop_gradient):
    def peer(predictions, embeddings):
        targets = [z.detach() if stop_gradient else z for z in reversed(embeddings)]
        return sum(map(lightly.NegativeCosineSimilarity(), predictions, targets)) / 2

    outputs = {"predictions": views_of(2, WIDTH, 0), "embeddings": views_of(2, WIDTH, 1)}
    agree(build("simsiam", stop_gradient=stop_gradient), outputs, peer)


@pytest.mark.parametrize("local", [0, 3])
def test_swav(local):
    method = build("swav", prototypes=PROTOTYPES, local_views=local)
    outputs = {"scores": cosines_of(2 + local, 0)}
    agree(method, outputs, lambda scores: lightly.SwaVLoss()(scores[:2], scores[2:]))


@pytest.mark.parametrize("local", [0, 3])
def test_dino_and_its_centre(local):
    method = build("dino", prototypes=PROTOTYPES, local_views=local)
    peer = lightly.DINOLoss(PROTOTYPES).double()
    for step in range(3):
        outputs = {"scores": cosines_of(2 + local, step), "targets": cosines_of(2, 10 + step)}
        agree(method, outputs, lambda scores, targets: peer([t.detach() for t in targets], scores))
        method.end_step(Update(outputs, torch.tensor(True), torch.Tensor.detach))
        torch.testing.assert_close(method.centre, peer.center.flatten().float())


def test_wmse_on_four_views():
    peer = WMSELoss(WIDTH, track_running_stats=False, w_size=2 * WIDTH, num_samples=4)
    with patch("torch.randperm", torch.arange):
        agree(
            build("wmse"),
            {"embeddings": views_of(4, WIDTH, 0)},
            lambda embeddings: peer(torch.cat(embeddings)),
        )


def test_a_singular_covariance_is_not_finite_and_so_is_skipped():
    assert whiten(torch.ones(2, 8, 3)).isnan().all()


def test_the_teacher_follows_as_lightly_s_does_and_not_on_a_skipped_step():
    torch.manual_seed(0)
    student, peer = nn.Linear(3, 2), nn.Linear(3, 2)
    peer.load_state_dict(student.state_dict())
    teacher = EmaTeacher(student, 0.9)
    assert not list(teacher.parameters())
    for step in range(4):
        nn.init.normal_(student.weight)
        teacher.schedule(step / 4)
        teacher.update_ema(Update({}, torch.tensor(step != 2), torch.Tensor.detach))
        if step != 2:
            update_momentum(student, peer, cosine_schedule(step, 5, 0.9, 1))
        torch.testing.assert_close(teacher.network.weight, peer.weight.detach())


def test_prototypes_learn_only_after_their_frozen_epoch():
    prototypes = build("swav", prototypes=PROTOTYPES).prototypes
    epochs = load_config("small_cpu").train.epochs
    for epoch, learns in [(0.9, False), (1.0, True)]:
        prototypes.schedule(epoch / epochs)
        (gradient,) = torch.autograd.grad(
            prototypes(views_of(2, WIDTH, 0)).sum(), prototypes.weight
        )
        assert gradient.any() == learns


@pytest.mark.parametrize(
    ("name", "peer"),
    [("barlow", lightly.BarlowTwinsLoss(0.02)), ("vicreg", lightly.VICRegLoss())],
)
def test_many_views_meet_in_a_ring_and_each_small_one_meets_a_full_one(name, peer):
    def over_pairs(embeddings):
        pairs = [(0, 1), (1, 2), (2, 0), (0, 3), (1, 4)]
        return sum(peer(embeddings[a], embeddings[b]) for a, b in pairs) / len(pairs)

    method = build(name, views=3, local_views=2)
    agree(method, {"embeddings": views_of(5, WIDTH, 0)}, over_pairs)
