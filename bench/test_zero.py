"""A `small_cpu` step on gloo ranks, and the bytes that a rank holds, by stage, width and ranks."""

import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
import torch

from dcfast.config import load_config
from dcfast.config.parts import Networks
from dcfast.engine.trainer import Trainer
from dcfast.pretraining.task import PretrainTask
from dcfast_kernels import ColoringTarget
from support.ranks import run_ranks
from support.runs import endless_plan, flags, this_world

ROUNDS = 3
PATIENCE_SECONDS = 600
DEFAULT = {(4096, 4, 0), (4096, 4, 3), (512, 2, 0), (512, 2, 3)}
LAYOUTS = [
    pytest.param(*layout, marks=[] if layout in DEFAULT else pytest.mark.full)
    for layout in [(w, r, s) for w in (512, 4096) for r in (1, 2, 4) for s in range(4)]
]


def storages(tensors):
    """Bytes by address, so that views of one buffer count once."""
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}


def held_bytes(task, optimizer, shards, constants):
    """Every live tensor after the backward pass, by what it is for."""
    gc.collect()
    weights = list(task.parameters())
    parameters = storages([*weights, *(p.ds_tensor for p in weights if hasattr(p, "ds_tensor"))])
    slots = [slot for state in optimizer.state.values() for slot in state.values()]
    state = storages([*slots, *(shard.holder for shard in shards)])
    live = [
        found for found in gc.get_objects() if type(found) in (torch.Tensor, torch.nn.Parameter)
    ]
    everything = storages([*live, *(p.grad for p in weights if p.grad is not None)])
    known = parameters | state | storages(constants)
    return {
        "parameters": sum(parameters.values()),
        # What is left is gradients, and DeepSpeed's buffers for reducing them.
        "gradients": sum(size for address, size in everything.items() if address not in known),
        "optimiser": sum(size for address, size in state.items() if address not in parameters),
    }


def serve_steps(width, stage, turn, reports):
    world = this_world()
    settings = {"method.width": width, "coloring.width": width, "optimizer.name": "lars"}
    settings["engine.zero_stage"] = stage
    config = load_config("small_cpu", flags(settings))
    torch.manual_seed(0)
    target = ColoringTarget.from_factors(*torch.randn(2, width, 16) / 8)
    task = PretrainTask(Networks.of(config), target, world)
    plan = endless_plan(config)
    views = torch.randn(2, config.train.batch_size, 32, 32, 3)[:, world.rank :: world.size]
    batch = SimpleNamespace(views=list(views.clone().movedim(-1, -3)))
    with Trainer(task, plan, world, None) as trainer, pytest.MonkeyPatch.context() as patch:
        step = trainer.backend.step

        def count_and_step():
            constants = [views, *batch.views, *target.operands]
            reports.put(
                held_bytes(task, trainer.optimizer.inner, trainer.backend.shards, constants)
            )
            step()

        trainer.train_step(batch)
        patch.setattr(trainer.backend, "step", count_and_step)
        trainer.train_step(batch)
        patch.undo()
        for _ in range(ROUNDS):
            turn.wait()
            trainer.train_step(batch)
            turn.wait()


@pytest.mark.parametrize(("width", "ranks", "stage"), LAYOUTS)
def test_zero_step(measure, width, ranks, stage):
    context = multiprocessing.get_context("forkserver")
    turn, reports = context.Barrier(ranks + 1, timeout=PATIENCE_SECONDS), context.Queue()

    def step():
        turn.wait()
        turn.wait()

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run_ranks, serve_steps, ranks, width, stage, turn, reports)
        held = [reports.get(timeout=PATIENCE_SECONDS) for _ in range(ranks)]
        fullest = max(held, key=lambda parts: sum(parts.values()))
        while turn.n_waiting < ranks and not job.done():
            wait([job], timeout=0.05)
        parts = " + ".join(f"{size / 2**20:.1f} {name}" for name, size in fullest.items())
        measure(
            step,
            subject=f"step, heads {width} wide, {ranks} CPU rank(s)",
            implementation=f"ZeRO-{stage}",
            items=load_config("small_cpu").train.batch_size,
            unit="images",
            peer=stage == 0,
            seconds=0,
            min_rounds=ROUNDS,
            warm_up=False,
            memory=False,
            note=f"a rank holds {sum(fullest.values()) / 2**20:.1f} MiB: {parts}",
        )
        job.result()
