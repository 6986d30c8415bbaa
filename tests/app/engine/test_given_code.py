"""A user's optimiser and transform, against a loop written by hand."""

import inspect
import subprocess
import sys
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import timm.optim
import torch
from torch import nn
from torchvision.transforms import v2

from dcfast.engine import speed
from dcfast.engine.loop import train
from dcfast.engine.plan import describe_callable, learning_rate
from dcfast.errors import UserError
from dcfast.runtime.world import World
from dcfast_kernels import whitening_loss
from support.ranks import run_ranks
from support.runs import largest_gap, this_world
from support.toy import ToyBatches, ToyTask, toy_network, toy_plan, toy_views

ROWS, STEPS, DECAY = 32, 6, 0.01


class Awkward(torch.optim.Optimizer):
    """It takes norms, adds noise, and keeps each kind of state in each place, all made late."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.calls, self.weights = 0, [p for group in self.param_groups for p in group["params"]]

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["drift"] = group.get("drift", np.float32(1)) * np.float32(0.9)
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(name="late", count=torch.tensor(2**40), norms=deque(maxlen=2))
                    state["rows"] = [torch.zeros(len(weight), dtype=torch.float64)]
                state["count"] += 1
                state["norms"].append(weight.grad.norm().item())
                state["rows"][0] += weight.grad.view(len(weight), -1).double().square().sum(1)
                size = group["drift"] * (state["count"].item() % 3 + self.calls)
                size /= sum(state["norms"]) + state["rows"][0].sum().sqrt().item()
                noise = torch.randn_like(weight) / 100
                weight -= group["lr"] * (float(size) * weight.grad + noise)
        assert state["name"] == "late"
        assert all(weight in self.state for weight in self.weights)


class Aliased(torch.optim.Optimizer):
    """It works through other names for its groups, its weights and its one flat buffer."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        weights = [p for group in self.param_groups for p in group["params"]]
        self.first, self.values = self.param_groups[:1], [weight.data for weight in weights]
        self.flat = torch.zeros(sum(weight.numel() for weight in weights))
        parts = self.flat.split([weight.numel() for weight in weights])
        for weight, part in zip(weights, parts, strict=True):
            self.state[weight]["speed"] = part.view_as(weight)

    def step(self):
        self.flat *= 0.5
        for (weight, state), value in zip(self.state.items(), self.values, strict=True):
            value -= self.first[0]["lr"] * state["speed"].add_(weight.grad)


def lookahead(groups, lr):
    return timm.optim.Lookahead(torch.optim.Adam(groups, lr=lr), k=2)


OPTIMIZERS = {
    "rmsprop": partial(torch.optim.RMSprop, momentum=0.5),
    "adafactor": torch.optim.Adafactor,
    "lamb": timm.optim.Lamb,
    "nadam": torch.optim.NAdam,
    "lookahead": lookahead,
    "awkward": Awkward,
    "aliased": Aliased,
}


def run(folder, make=None, *, until=STEPS, stage=0, poisoned=(), transform=None, **settings):
    world = this_world()
    settings = {"lr": 0.1, "weight_decay": DECAY, **settings}
    plan = toy_plan(folder, STEPS, stage=stage, train={"batch_size": ROWS}, **settings)
    plan = replace(plan, make_optimizer=make, transform=transform, stop_after_steps=until)
    with train(ToyTask(world), ToyBatches(ROWS, world, poisoned), plan, world) as trainer:
        return trainer.weights("network.")


def by_hand(folder, make, decay=DECAY, skipped=()):
    network, plan = toy_network(), toy_plan(folder, STEPS, train={"batch_size": ROWS}, lr=0.1)
    groups = [
        {"params": [p for p in network.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(2, decay), (1, 0.0)]
    ]
    optimizer = make(groups, lr=learning_rate(plan, 0))
    for step in (step for step in range(STEPS) if step + 1 not in skipped):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(plan, step)
        optimizer.zero_grad()
        whitening_loss(*map(network, toy_views(step, ROWS))).backward()
        optimizer.step()
    return network.state_dict()


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"awkward"}))
def test_an_optimiser_follows_the_schedule_and_misses_a_step_that_is_not_finite(tmp_path, name):
    found = run(tmp_path, OPTIMIZERS[name], poisoned=[1, 4])
    assert largest_gap(found, by_hand(tmp_path, OPTIMIZERS[name], skipped=[1, 4])) < 1e-6
    assert largest_gap(found, by_hand(tmp_path, OPTIMIZERS[name])) > 1e-3


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimiser_resumes_on_the_same_bits(tmp_path, name):
    for until in (1, 2, 3, STEPS):  # The first checkpoint comes before there is any state.
        parts = run(tmp_path / "parts", OPTIMIZERS[name], until=until, poisoned=[1])
    assert largest_gap(parts, run(tmp_path / "whole", OPTIMIZERS[name], poisoned=[1])) == 0


def on_ranks(folder):
    return {
        name: run(folder / name, make, until=4, stage=2 + n % 2, poisoned=[2])
        for n, (name, make) in enumerate(OPTIMIZERS.items())
    }


def test_zero_never_slices_it_and_it_resumes_on_another_rank_count(tmp_path):
    for name, make in OPTIMIZERS.items():
        run(tmp_path / name, make, until=1)
    first, second = run_ranks(on_ranks, 2, tmp_path)
    for name, make in OPTIMIZERS.items():
        assert largest_gap(first[name], second[name]) == 0
        alone = run(tmp_path / f"{name}-alone", make, poisoned=[2])
        assert largest_gap(run(tmp_path / name, make), alone) < 1e-4, name


def test_a_decay_and_a_rate_that_the_maker_was_given_are_kept(tmp_path):
    expected = by_hand(tmp_path, torch.optim.SGD, decay=0.5)
    peak = 0.1 * ROWS / 256
    makers = [
        partial(torch.optim.SGD, weight_decay=0.5, lr=peak),
        lambda groups, lr: torch.optim.SGD(groups, lr=peak, weight_decay=0.5),
    ]
    for number, make in enumerate(makers):
        assert largest_gap(run(tmp_path / str(number), make, lr=7.0), expected) < 1e-5


class EncoderAndHead(ToyTask):
    def __init__(self):
        super().__init__(World())
        self.encoder = nn.Linear(7, 7)

    def forward(self, *views):
        return super().forward(*map(self.encoder, views))


def test_the_encoder_has_its_own_rate_as_under_the_built_in_optimiser(tmp_path):
    def weights(name, make):
        plan = toy_plan(tmp_path / name, 3, name="sgd", encoder_lr_scale=0.1, weight_decay=0.1)
        plan = replace(plan, make_optimizer=make)
        return train(EncoderAndHead(), ToyBatches(256, World()), plan, World()).weights()

    given = weights("given", partial(torch.optim.SGD, momentum=0.9))
    assert largest_gap(given, weights("built in", None)) < 1e-5
    with pytest.raises(UserError, match="in one group"):
        weights("joined", lambda gs, lr: torch.optim.SGD([p for g in gs for p in g["params"]], lr))


class KeepsAnObject(torch.optim.SGD):
    def step(self):
        self.state["helper"] = SimpleNamespace()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (torch.optim.LBFGS, "failed when it was called with parameter groups and lr"),
        (lambda groups, lr: None, "returned a NoneType"),
        (torch.optim.SparseAdam, "SparseAdam failed in its step"),
        (KeepsAnObject, "keeps a SimpleNamespace in its state"),
    ],
)
def test_an_optimiser_that_cannot_work_is_refused_by_the_first_step(tmp_path, make, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, make)
    assert not any(path.stat().st_size for path in tmp_path.iterdir())


def test_no_graph_holds_a_given_optimiser(tmp_path):
    plan = replace(toy_plan(tmp_path, 1), static_shapes=True)
    given = replace(plan, make_optimizer=torch.optim.RMSprop)
    with patch.object(speed, "_no_graph", return_value=None):
        assert speed.choose_speed(plan, World()).graphed
        assert not speed.choose_speed(given, World()).graphed
        required = given.engine.model_copy(update={"cuda_graph": True})
        with pytest.raises(UserError, match="your own optimiser"):
            speed.choose_speed(replace(given, engine=required), World())


def test_a_random_transform_changes_every_view_and_resumes_on_the_same_bits(tmp_path):
    noises = []

    def noisy(views):
        noises.append(torch.randn_like(views))
        return views + noises[-1]

    whole = run(tmp_path / "whole", transform=noisy)
    assert len({noise[0, 0].item() for noise in noises}) == 2 * STEPS
    for until in (2, STEPS):
        torch.manual_seed(until)
        parts = run(tmp_path / "parts", transform=noisy, until=until)
    plain = run(tmp_path / "plain")
    assert largest_gap(whole, parts) == 0
    assert largest_gap(whole, plain) > 1e-3
    assert largest_gap(run(tmp_path / "same", transform=torch.Tensor.double), plain) == 0


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda views: None, "returned a NoneType"),
        (lambda views: (views, views), "returned a tuple"),
        (lambda views: views[:1], r"of shape \(1, 7\).*\(32, 7\)"),
        (lambda views: views.byte(), "torch.uint8"),
        (lambda views: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_transform_is_one_clear_error(tmp_path, transform, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, transform=transform)


def descriptions(strength):
    from functools import partial
    from pathlib import Path

    import torch

    from dcfast.engine.callables import describe_callable

    class Noise:
        def __init__(self, strength):
            self.strength, self.calls = strength, id(self)

    class Hidden:
        def __init__(self, strength):
            self._strength = strength

    odd = {"file": Path.cwd(), "text": str(Path.cwd()), "thing": object(), "set": set("abcdef")}
    made = [
        partial(torch.optim.RMSprop, alpha=strength),
        partial(print, torch.full((2,), strength), **odd),
        torch.nn.Sequential(torch.nn.Dropout2d(strength)),
        Noise(strength),
        Hidden(strength),
        lambda images: images * strength,
        lambda images, share=strength: images * share,
    ]
    return [describe_callable(each) for each in made]


def test_a_description_tells_arguments_apart_and_holds_no_address_or_path(tmp_path):
    program = f"{inspect.getsource(descriptions)}print(descriptions(0.5))"
    here = descriptions(0.5)
    there = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert there.strip() == str(here)
    assert here[0] == "RMSprop(alpha=0.5)"
    assert not set(here) & set(descriptions(0.25))
    assert str(Path.cwd()) not in there
    erasing = [describe_callable(v2.Compose([v2.RandomErasing(p)])) for p in (0.1, 0.2)]
    assert erasing[0] != erasing[1]
    assert describe_callable(lambda x: x + 1) != describe_callable(lambda x: x + 2)
