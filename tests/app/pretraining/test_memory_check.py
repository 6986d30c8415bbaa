"""A run that cannot fit is refused at once, and one that can is not."""

import gc

import psutil
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from dcfast.config.parts import Feeding, Networks, Stepping
from dcfast.engine.trainer import Trainer
from dcfast.methods import METHODS
from dcfast.pretraining import memory
from dcfast.runtime.world import World
from dcfast_kernels import ColoringTarget
from dcfast_loaders.system.memory import Allowance
from support.runs import assert_refused, endless_plan, task_and_batch, tiny_config, train_tiny


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        ({"method.width": 65536}, ["Pre-training", "method.width (65536)"]),
        ({"coloring.width": 65536}, ["coloring.width (65536)"]),
        ({"coloring.width": 65536, "coloring.layers": 1}, ["The target stage", "E itself"]),
        ({"data.image_size": 2048, "train.batch_size": 64}, ["data.image_size 2048"]),
    ],
    ids=["method.width", "coloring.width", "E", "data.image_size"],
)
def test_a_run_too_large_is_refused_before_anything_is_written(
    images, tmp_path, monkeypatch, settings, phrases
):
    monkeypatch.setattr("dcfast_loaders.system.memory._cgroups", lambda: [Allowance(16 * 10**9, 0)])
    monkeypatch.setattr(psutil, "swap_memory", lambda: type("Swap", (), {"total": 0}))
    assert_refused(
        train_tiny(images, tmp_path / "run", settings, fails=True), "GB of memory", *phrases
    )
    assert not (tmp_path / "run").exists()


def real_peak(config):
    """The most bytes that torch's allocator held while the networks were built and stepped."""
    gc.collect()  # Or freeing an earlier test's tensors would count against the total.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        target = (
            ColoringTarget(torch.eye(config.coloring.width)) if config.coloring.weight else None
        )
        task, batch = task_and_batch(config, target, World(), config.data.image_size)
        Trainer(task, endless_plan(config), World(), None).train_step(batch)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in events]).cumsum(0).max().item()


@pytest.mark.parametrize(
    ("settings", "least_share"),
    [
        ({}, 0.7),
        ({"train.precision": "bf16"}, 0.5),
        ({"train.micro_batch_size": 8}, 0.5),
        ({"train.activation_checkpointing": True}, 0.3),
        *[({"method.name": name}, 0.6) for name in METHODS if name != "barlow"],
        ({"model.backbone": "test_vit", "model.stem": "standard", "train.batch_size": 4}, 0.6),
    ],
    ids=str,
)
def test_the_estimate_is_under_a_real_step_s_peak_and_near_it(
    images, tmp_path, settings, least_share
):
    config = tiny_config(images, tmp_path, {"data.image_size": 128, "method.width": 8} | settings)
    needed = memory.pretraining_memory(
        *(part.of(config) for part in (Networks, Feeding, Stepping)), World()
    )
    estimate, peak = needed.weights + max(needed.gradients, needed.activations), real_peak(config)
    assert least_share * peak < estimate <= peak
