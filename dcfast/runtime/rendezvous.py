"""Ranks meeting through a folder, which opens no port and survives a killed job's leftovers."""

import hashlib
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from dcfast.errors import UserError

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


def meet(folder: Path, rank: int, size: int) -> dist.FileStore:
    """A store that all the ranks share.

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
