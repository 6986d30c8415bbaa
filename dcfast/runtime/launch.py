"""Joining the job that a launcher started, or being a job of one."""

import hashlib
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dcfast.errors import UserError
from dcfast.runtime.signals import Interrupted
from dcfast.runtime.watchdog import Watchdog
from dcfast.runtime.world import World
from dcfast_kernels import Backend, whitening_loss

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
    watchdog = Watchdog(rank, size) if size > 1 else None
    try:
        yield world
    except BaseException as error:
        if watchdog and not isinstance(error, Interrupted):
            watchdog.fail(error)
        raise
    finally:
        if watchdog:
            watchdog.close()
        dist.destroy_process_group()


def join_by_flags(flags: Mapping[str, Any]) -> AbstractContextManager[World]:
    """For a command whose other settings can be worked out only once it knows its world."""
    folder, stage = flags.get("engine.rendezvous"), flags.get("engine.zero_stage", 0)
    return join_world(rendezvous=Path(folder) if folder else None, zero_stage=stage)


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
        store = file_store_rendezvous(rendezvous or node_folder(), world.rank, world.size)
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


PATIENCE_SECONDS = 600


def node_folder() -> Path:
    """A private folder that the ranks of this command, and no others, arrive at."""
    words = [word for word in sys.argv if not word.startswith(("--local_rank", "--local-rank"))]
    job = repr((Path.cwd(), words, os.environ.get("MASTER_PORT"), os.environ.get("SLURM_JOB_ID")))
    parent = Path(tempfile.gettempdir(), f"dcfast-{os.getuid()}")
    parent.mkdir(mode=0o700, exist_ok=True)
    if parent.lstat().st_uid != os.getuid():
        raise UserError(f"{parent} belongs to another user. Set TMPDIR to a folder of your own.")
    return parent / hashlib.sha256(job.encode()).hexdigest()[:16]


def file_store_rendezvous(folder: Path, rank: int, size: int) -> dist.FileStore:
    """A store that all the ranks share through a folder, which opens no port.

    A store left by a killed job holds dead addresses, so rank 0 always makes a new one. The
    others learn its name by asking under a name of their own, which only a live rank 0 answers.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if rank > 0:
        question = folder / f"{uuid.uuid4().hex}.question"
        answer = question.with_suffix(".answer")
        question.touch()
        _wait(answer.is_symlink, f"Rank 0 did not arrive at {folder}")
        store = dist.FileStore(str(folder / answer.readlink()), size)
        answer.unlink()
        store.set(f"arrived/{rank}", "")
        return store

    name = f"{uuid.uuid4().hex}.store"
    store = dist.FileStore(str(folder / name), size)

    def answer_until_all_are_here() -> bool:
        for question in folder.glob("*.question"):
            question.unlink()
            # A link appears whole or not at all, on network file systems too.
            question.with_suffix(".answer").symlink_to(name)
        return store.check([f"arrived/{other}" for other in range(1, size)])

    _wait(answer_until_all_are_here, f"Not all {size} ranks arrived at {folder}")
    return store


def _wait(done: Callable[[], bool], failure: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not done():
        if time.monotonic() > deadline:
            raise UserError(f"{failure} within {PATIENCE_SECONDS} seconds.")
        time.sleep(0.05)


def require_kernels(backend: Backend, device: torch.device) -> None:
    """Find out, before a run starts, whether the chosen kernels can run here."""
    try:
        whitening_loss(torch.eye(2, device=device), backend=backend)
    except Exception as error:  # A compiler, a linker and a driver each fail in their own way.
        raise UserError(
            f"engine.kernels is '{backend}', which cannot run: {str(error).rstrip('.')}. "
            "--engine.kernels torch needs nothing more."
        ) from error
