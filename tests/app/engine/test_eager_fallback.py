"""An encoder that no graph can hold, or that the compiler fails on, still trains by default."""

import json
import logging
import random
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from torch import nn

import dcfast
from dcfast.config import load_config
from dcfast.engine import speed
from dcfast.engine.capture import GraphedStep, capture_obstacles
from dcfast.engine.trainer import Trainer
from dcfast.errors import UserError
from dcfast.runtime.world import World
from support.needs import needs_gpu
from support.runs import TINY, endless_plan, flags, largest_gap, task_and_batch

# The meta device stands in for a GPU: it is not the CPU, and needs no driver.
USES_OF_THE_HOST = {
    "copies from the CPU": [
        lambda x: x + torch.arange(3.0).to(x.device),
        lambda x: x.copy_(torch.ones(3)),
        lambda x: x[torch.tensor([2, 0])],
    ],
    "from a tensor on the CPU": [lambda x: x * torch.ones(())],
    "draws random numbers on the CPU": [lambda x: x * float(torch.rand(()))],
    "Python's or NumPy's": [lambda x: x * random.random(), lambda x: x * np.random.rand()],
}


@pytest.mark.parametrize(
    ("reason", "forward"),
    [(reason, forward) for reason, forwards in USES_OF_THE_HOST.items() for forward in forwards],
)
def test_what_a_graph_refuses_or_freezes_is_named(reason, forward):
    with capture_obstacles() as obstacles:
        forward(torch.ones(3, device="meta"))
    assert len(obstacles) == 1
    assert reason in obstacles[0]


def obstacles_of(name):
    network = timm.create_model(name, num_classes=0, drop_rate=0.1).to("meta")
    images = torch.ones(2, 3, 64, 64, device="meta")
    with capture_obstacles() as obstacles:
        network(images).sum().backward()
    return obstacles


def test_edgenext_s_copy_is_traced_to_its_file_and_a_resnet_has_none():
    (obstacle,) = obstacles_of("edgenext_xx_small")
    assert obstacle.endswith("of edgenext.py copies from the CPU")
    assert obstacles_of("resnet18") == obstacles_of("test_convnext") == []


@pytest.fixture
def no_streams(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)


@pytest.mark.usefixtures("no_streams")
def test_such_a_step_is_taken_once_each_time_and_never_captured(caplog):
    taken = []

    def step(inputs):
        taken.append(random.random())
        return inputs[0] + 1

    graphed = GraphedStep(step, optimizer=None, required=False)
    with caplog.at_level(logging.INFO, "dcfast"):
        results = [graphed([torch.tensor(number)]) for number in range(6)]
    assert (results, len(taken)) == ([1, 2, 3, 4, 5, 6], 6)
    assert caplog.text.count("No CUDA graph after all, because the networks draw") == 1

    required = GraphedStep(step, optimizer=None, required=True)
    required([torch.tensor(0)])
    with pytest.raises(UserError, match=r"engine\.cuda_graph is true, but the networks draw"):
        required([torch.tensor(0)])


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.first, self.second, self.scale = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), scale

    def forward(self, images):
        return self.second(self.first(images * self.scale(images))).mean((2, 3))


ON_A_CARD = {
    "item": (lambda x: 1 / (1 + x.abs().max().item()), "reads a tensor's value"),
    "mask": (lambda x: x[x > 0].mean(), "reads a tensor's value"),
    "list": (lambda x: x.abs().flatten()[:1].tolist()[0], "copies from the GPU"),
    "constant": (lambda x: torch.tensor([0.5], device=x.device), "copies from the CPU"),
    "plain": (lambda x: 0.5, "replay its graph"),
    "resnet18": (None, "replay its graph"),
    "edgenext_xx_small": (None, "of edgenext.py copies from the CPU"),
}


@needs_gpu
@pytest.mark.parametrize("name", ON_A_CARD)
def test_any_encoder_trains_on_a_card_with_default_settings(images, tmp_path, caplog, name):
    scale, logged = ON_A_CARD[name]
    settings = TINY | {"target.kind": "identity", "eval.knn": False, "model.stem": "standard"}
    settings |= {"train.batch_size": 4, "run.stop_after_steps": 6}
    settings |= {} if scale else {"model.backbone": name}
    model = Scaled(scale) if scale else None
    with caplog.at_level(logging.INFO, "dcfast"):
        dcfast.pretrain(images, tmp_path, recipe="small_cpu", model=model, settings=settings)
    assert json.loads((tmp_path / "summary.json").read_text())["step"] == 6
    assert logged in caplog.text


def weights_after_two_steps(**settings):
    small = {"train.batch_size": 4, "method.width": 4, "coloring.weight": 0}
    config = load_config("small_cpu", flags(small | settings))
    torch.manual_seed(0)
    task, batch = task_and_batch(config, None, World())
    with Trainer(task, endless_plan(config), World(), None) as trainer:
        for _ in range(2):
            trainer.train_step(SimpleNamespace(views=batch.views))
        return trainer.weights()


@pytest.mark.parametrize("failing", ["forward", "backward"])
def test_a_compiler_that_fails_leaves_the_eager_result(monkeypatch, caplog, failing):
    """By the backward pass, BatchNorm has already counted the batch once."""
    from torch._dynamo.backends.common import aot_autograd

    def fail(graph, inputs):
        raise NotImplementedError("no kernel for this")

    compilers = {"fw_compiler": lambda graph, _: graph.forward, "bw_compiler": fail}
    backend = fail if failing == "forward" else aot_autograd(**compilers)
    eager = weights_after_two_steps()
    monkeypatch.setattr(speed, "_compiling_loses", lambda *_: None)
    monkeypatch.setattr(
        "dcfast.engine.trainer.compile_networks", lambda t: t.compile(backend=backend)
    )
    with caplog.at_level(logging.INFO, "dcfast"):
        assert largest_gap(weights_after_two_steps(), eager) == 0
    assert caplog.text.count("Not compiled after all") == 1
    if failing == "forward":
        with pytest.raises(UserError, match=r"engine\.compile is true, but the compiler failed"):
            weights_after_two_steps(**{"engine.compile": True})
