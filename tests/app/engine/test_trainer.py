"""The engine's steps against the same steps written out in plain PyTorch."""

import math
from types import SimpleNamespace

import pytest
import torch

from dcfast.artifacts.metrics import read_metrics
from dcfast.config import load_config
from dcfast.config.parts import Networks
from dcfast.engine.loop import train
from dcfast.engine.plan import learning_rate
from dcfast.engine.trainer import Trainer
from dcfast.errors import UserError
from dcfast.pretraining.task import PretrainTask
from dcfast.runtime.world import World
from dcfast_kernels import reference
from support.ranks import run_ranks
from support.runs import endless_plan, flags, largest_gap, this_world
from support.toy import ToyBatches, ToyTask, toy_network, toy_plan, toy_views

ROWS = 256
LARS = {"name": "lars", "lr": 1.0, "eta": 0.02, "weight_decay": 0.01, "clip": False}


class PlainLars(torch.optim.SGD):
    """You, Gitman and Ginsburg's rule on whole tensors, with apex's clipping."""

    def __init__(self, parameters, settings):
        super().__init__(parameters, momentum=0.9)
        self.settings = settings

    @torch.no_grad()
    def step(self):
        eta, decay = self.settings["eta"], self.settings["weight_decay"]
        (group,) = self.param_groups
        for weight in (p for p in group["params"] if p.ndim > 1):
            trust = eta * weight.norm() / (weight.grad.norm() + decay * weight.norm())
            if self.settings["clip"]:
                trust = min(trust / group["lr"], 1)
            weight.grad = trust * (weight.grad + decay * weight)
        super().step()


def by_hand(settings, steps, *, micro_batch=ROWS, left_out=()):
    network = toy_network().double()
    if settings["name"] == "lars":
        optimizer = PlainLars(network.parameters(), settings)
    else:
        groups = [
            {"params": [p for p in network.parameters() if p.ndim == dims], "weight_decay": decay}
            for dims, decay in [(2, settings["weight_decay"]), (1, 0)]
        ]
        sgd = settings["name"] == "sgd"
        optimizer = torch.optim.SGD(groups, momentum=0.9) if sgd else torch.optim.AdamW(groups)
    for step in range(steps):
        if step + 1 in left_out:
            continue
        for group in optimizer.param_groups:
            group["lr"] = settings["lr"] * (1 + math.cos(math.pi * step / steps)) / 2
        parts = zip(
            *(view.double().split(micro_batch) for view in toy_views(step, ROWS)), strict=True
        )
        first, second = zip(*[(network(a), network(b)) for a, b in parts], strict=True)
        optimizer.zero_grad()
        reference.whitening_loss(torch.cat(first), torch.cat(second)).backward()
        optimizer.step()
    return network.state_dict()


def by_engine(folder, settings, steps, stage=0, train_settings=None, poisoned=()):
    world = this_world()
    if stage == 3:
        pytest.MonkeyPatch().setattr("dcfast.engine.zero.PERSISTENT_VALUES", 0)
    plan = toy_plan(folder / str(stage), steps, stage=stage, train=train_settings, **settings)
    with train(ToyTask(world), ToyBatches(ROWS, world, poisoned), plan, world) as trainer:
        return trainer.weights("network.")


def in_every_stage(folder, settings, steps, train_settings=None, poisoned=()):
    return [by_engine(folder, settings, steps, s, train_settings, poisoned) for s in range(4)]


@pytest.mark.parametrize(
    "settings",
    [
        LARS,
        LARS | {"clip": True},
        {"name": "sgd", "lr": 0.1, "weight_decay": 0.01},
        {"name": "adamw", "lr": 0.01, "weight_decay": 0.1},
    ],
    ids=["lars", "clipped lars", "sgd", "adamw"],
)
def test_optimisers_follow_their_formulas(tmp_path, settings):
    assert largest_gap(by_engine(tmp_path, settings, 5), by_hand(settings, 5)) < 1e-4


@pytest.mark.parametrize("ranks", [1, 3])
def test_lars_is_plain_lars_in_every_stage(tmp_path, ranks):
    expected = by_hand(LARS, 5)
    for rank in run_ranks(in_every_stage, ranks, tmp_path, LARS, 5):
        for weights in rank:
            assert largest_gap(weights, expected) < 1e-4


def test_micro_batches_give_one_loss_and_update_statistics_once(tmp_path):
    expected = by_hand(LARS, 3, micro_batch=64)
    micro = {"micro_batch_size": 64}
    alone = by_engine(tmp_path / "alone", LARS, 3, train_settings=micro)
    for weights in [alone, *run_ranks(in_every_stage, 2, tmp_path, LARS, 3, micro)[0]]:
        assert largest_gap(weights, expected) < 1e-4
    assert largest_gap(alone, by_hand(LARS, 3)) > 1e-3


def test_a_nan_on_one_rank_is_skipped_by_all(tmp_path):
    expected = by_hand(LARS, 7, left_out=[5])
    alone = by_engine(tmp_path / "alone", LARS, 7, poisoned=[5])
    first, second = run_ranks(in_every_stage, 2, tmp_path, LARS, 7, None, [5])
    for weights in [alone, *first, *second]:
        assert largest_gap(weights, expected) < 1e-4
    for stage in range(4):
        plan = toy_plan(tmp_path / str(stage), 7)
        assert all(t.isfinite().all() for t in plan.checkpoints.load(7).tensors.values())
        assert [row["step"] for row in read_metrics(plan.metrics) if row.get("skipped")] == [5]


def test_a_gradient_that_is_not_finite_is_skipped_though_the_loss_is(tmp_path, caplog):
    task = ToyTask(World())
    task.network[3].weight.register_hook(lambda gradient: gradient * torch.inf)
    with train(task, ToyBatches(ROWS, World()), toy_plan(tmp_path, 2, **LARS), World()) as trainer:
        assert largest_gap(trainer.weights("network."), toy_network().state_dict()) == 0
    assert "the gradient of network.3.weight is not finite" in caplog.text


def test_repeated_nans_stop_the_run_and_name_the_term(tmp_path):
    with pytest.raises(UserError, match=r"10 steps in a row .* the whitening loss"):
        by_engine(tmp_path, LARS, 30, poisoned=range(5, 30))


def test_bf16_keeps_fp32_weights_and_stays_close(tmp_path):
    weights = by_engine(tmp_path, LARS, 2, train_settings={"precision": "bf16"})
    assert weights["0.weight"].dtype == torch.float32
    assert 1e-6 < (weights["0.weight"] - by_hand(LARS, 2)["0.weight"]).abs().max() < 1e-2


def test_the_rate_follows_the_batch_and_the_warm_up_shrinks_to_fit(tmp_path):
    plan = toy_plan(tmp_path, 8, train={"batch_size": 1024}, lr=0.25)
    plan = type(plan)(**{**vars(plan), "warmup_steps": 1000})
    rates = [learning_rate(plan, step) for step in range(8)]
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.853553, 0.5, 0.146447], abs=1e-6)


@pytest.mark.parametrize(("batch_size", "published"), [(256, 0.8), (2048, 1.6)])
def test_the_imagenet_recipe_peaks_at_the_published_rates(batch_size, published):
    plan = endless_plan(load_config("r50_in1k", ["--train.batch_size", str(batch_size)]))
    assert learning_rate(plan, plan.warmup_steps) == pytest.approx(published, rel=1e-3)


@pytest.mark.parametrize("optimizer", ["adamw", "lars"])
def test_weight_decay_spares_what_timm_exempts(optimizer):
    settings = {"model.backbone": "test_vit", "method.width": 8, "train.batch_size": 4}
    settings |= {"optimizer.name": optimizer, "optimizer.lr": 1}
    views, ends = list(torch.randn(2, 4, 3, 32, 32)), []
    for decay in (0, 0.5):
        config = load_config("small_cpu", flags(settings | {"optimizer.weight_decay": decay}))
        with Trainer(
            PretrainTask(Networks.of(config), None, World()), endless_plan(config), World(), None
        ) as it:
            it.train_step(SimpleNamespace(views=views))
            ends.append(it.weights("encoder."))
    decayed = {name for name, weight in ends[0].items() if not torch.equal(weight, ends[1][name])}
    matrices = {name for name, weight in ends[0].items() if weight.ndim > 1}
    assert matrices - decayed == {"pos_embed", "cls_token"}
    assert decayed <= matrices
