"""Run a function on several real gloo ranks, over loopback."""

import gc
import multiprocessing
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks fork from a server that has done the slow imports once.
# DeepSpeed loads its Muon module, and all of torch's compiler with it, whenever ZeRO starts.
multiprocessing.set_forkserver_preload(
    [
        *("deepspeed", "deepspeed.runtime.zero.muon.muon_optimizer", "torchvision", "timm"),
        *("dcfast.cli", "dcfast.pretraining.run", "dcfast.evaluation.evaluate", "pytest"),
    ]
)


def run_ranks(function, world_size, *args):
    """Return `function(*args)` from each rank, in rank order. `function` must be module-level."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank_main,
            (world_size, Path(folder), function, args),
            nprocs=world_size,
            start_method="forkserver",
        )
        return [torch.load(Path(folder, f"{rank}.pt")) for rank in range(world_size)]


def _rank_main(rank, world_size, folder, function, args):
    gc.freeze()  # Or each DeepSpeed engine ends with half a second of going through the imports.
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        GLOO_SOCKET_IFNAME="lo",
    )
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=world_size,
        timeout=timedelta(minutes=5),
    )
    torch.save(function(*args), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
