"""What a run chooses on one GPU."""

from dataclasses import replace

import pytest
import torch

from dcfast.config import load_config
from dcfast.engine import speed
from dcfast.errors import UserError
from dcfast.runtime.world import World
from support.runs import endless_plan

ONE_GPU = World(device=torch.device("cuda", 0))


def summary(monkeypatch, obstacle, *words, world=ONE_GPU):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(speed, "triton_obstacle", lambda device: obstacle)
    return speed.choose_speed(endless_plan(load_config("r18_in1k", words)), world).summary


def test_the_imagenet_recipe_on_one_gpu_is_compiled_and_graphed(monkeypatch):
    assert summary(monkeypatch, None) == "bf16, compiled, in a CUDA graph"
    assert "no CUDA graph" in summary(monkeypatch, None, world=replace(ONE_GPU, size=2))


def test_the_compiler_follows_the_probe(monkeypatch):
    assert summary(monkeypatch, "no gcc") == "bf16, not compiled (no gcc), in a CUDA graph"
    with pytest.raises(UserError, match="but no gcc"):
        summary(monkeypatch, "no gcc", "--engine.compile")
