"""Which cards a study's runs take, and what a lone GPU does under a launcher."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from dcfast.config import load_config
from dcfast.engine import speed
from dcfast.errors import UserError
from dcfast.runtime.world import World
from dcfast.study import jobs
from support.runs import endless_plan

ONE_GPU = World(device=torch.device("cuda", 0))


@pytest.fixture
def started(monkeypatch):
    """Each process that would start, as its cards and its words."""
    found = []

    def start(words, env, **options):
        found.append((env["CUDA_VISIBLE_DEVICES"], " ".join(words)))
        return SimpleNamespace(poll=lambda: 0)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7,2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(jobs.subprocess, "Popen", start)
    return found


@pytest.mark.parametrize(
    ("at_once", "ranks", "cards"), [(4, 1, ["5", "7", "2", "5"]), (1, 2, ["5,7"] * 4)]
)
def test_a_study_keeps_to_the_visible_cards(started, tmp_path, at_once, ranks, cards):
    list(jobs.run_jobs([jobs.Job("run", [["train"]], tmp_path / "log")] * 4, at_once, ranks))
    assert [own for own, _ in started] == cards
    assert not any("--num_gpus" in words for _, words in started)


def test_more_ranks_than_visible_cards_are_refused(started):
    with pytest.raises(UserError, match="only 3 GPUs"):
        list(jobs.run_jobs([], 1, 4))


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
