"""Joining the job that a launcher started, or being a job of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dcfast.errors import UserError
from dcfast.runtime.lifeline import Lifeline
from dcfast.runtime.rendezvous import meet, node_folder
from dcfast.runtime.signals import Interrupted
from dcfast.runtime.world import World

# Long enough for rank 0 to list a million files on slow storage while the others wait.
COLLECTIVE_TIMEOUT = timedelta(hours=1)


@contextmanager
def join_world(*, rendezvous: Path | None = None, zero_stage: int = 0) -> Iterator[World]:
    """This process's place in its job.

    A process group is started only where DeepSpeed will run the steps.
    """
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    rank, size = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if launched else (0, 1)
    world = World(rank, size, _select_device())
    if not uses_deepspeed(world, zero_stage):
        yield world
        return

    _start_group(world, rendezvous)
    if world.device.type == "cuda":
        hosts: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        world = replace(world, host_group=hosts)
    lifeline = Lifeline(rank, size) if size > 1 else None
    try:
        yield world
    except BaseException as error:
        if lifeline and not isinstance(error, Interrupted):
            lifeline.fail(error)
        raise
    finally:
        if lifeline:
            lifeline.close()
        dist.destroy_process_group()


def uses_deepspeed(world: World, zero_stage: int) -> bool:
    """One rank has nothing to shard, and on a GPU the engine would cost it the CUDA graph."""
    return world.size > 1 or (zero_stage > 0 and world.device.type != "cuda")


def _select_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"This node has {torch.cuda.device_count()} GPUs but more ranks. Start one for each."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _start_group(world: World, rendezvous: Path | None) -> None:
    # DeepSpeed reads this when it is imported, and would otherwise look for a device by itself.
    os.environ["DS_ACCELERATOR"] = world.device.type
    # torchrun sets the first name, and DeepSpeed's launcher the second.
    on_node = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // on_node))
    if on_node >= world.size:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

    # torch's default store listens on every interface, so it is left to jobs of several nodes.
    store: dist.Store | None = None
    if world.size == 1:
        store = dist.HashStore()
    elif rendezvous or on_node >= world.size:
        store = meet(rendezvous or node_folder(), world.rank, world.size)
    if store is not None:
        # Each new NCCL group connects through it, and a slow rank may keep the others waiting.
        store.set_timeout(COLLECTIVE_TIMEOUT)
    on_gpu = world.device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        device_id=world.device if on_gpu else None,
        store=store,
        rank=world.rank,
        world_size=world.size,
        timeout=COLLECTIVE_TIMEOUT,
    )
