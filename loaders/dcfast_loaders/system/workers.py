"""Forked worker processes that never outlive the trainer and never die before it."""

import ctypes
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from itertools import chain
from multiprocessing.connection import Connection
from multiprocessing.context import ForkProcess
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

T = TypeVar("T")

PARENT_POLL_SECONDS = 0.1
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# How long a trainer that must stop waits for a worker. Launchers allow it 30 s in all.
PATIENCE_SECONDS = 5.0
PR_SET_PDEATHSIG = 1


class StuckWorkerError(DataError):
    """`release_stuck_workers` ended the worker that was being waited for."""


class Worker(ForkProcess):
    """A process, and what the trainer knows of its wait for it."""

    awaited_since: float | None = None
    is_given_up = False

    def release_if_stuck(self) -> None:
        process, since = psutil.Process(self.pid), self.awaited_since
        if process.status() == psutil.STATUS_STOPPED:
            logger.warning("Loader worker %d is stuck: it was suspended. Waking it.", self.pid)
            if since is not None and self.awaited_since == since:
                self.awaited_since = time.monotonic()
            process.resume()
        elif since and time.monotonic() - since > PATIENCE_SECONDS and not self.is_given_up:
            seconds = time.monotonic() - since
            logger.warning("Loader worker %d is stuck: no answer in %.0f s.", self.pid, seconds)
            self.is_given_up = True
            process.kill()


def live_workers() -> list[Worker]:
    return [child for child in multiprocessing.active_children() if isinstance(child, Worker)]


def release_stuck_workers() -> None:
    """Keep workers from holding up a trainer that has been told to stop. Call it from a thread.

    A suspended worker is woken, so that its step can end on every rank. One that hangs is killed.
    """
    for worker in live_workers():
        with suppress(psutil.NoSuchProcess):
            worker.release_if_stuck()


def default_workers() -> int:
    """This rank's share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(32, (cores or 1) // ranks_on_node()))


def ranks_on_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


class Workers:
    """Runs `work` on rounds of tasks, one for each worker. With no workers it runs in `collect`.

    torch's DataLoader would not do: its workers die on a SIGTERM to the process group, just as
    the trainer needs them to finish its step, and each holds whole batches in /dev/shm.
    """

    def __init__(self, work: Callable[..., Any], count: int) -> None:
        self.width = max(1, count)
        self._work = work
        self._rounds: list[Sequence[tuple]] = []
        self._pipes: list[Connection] = []
        self._processes: list[Worker] = []
        # This runs on collection too, and at exit before multiprocessing waits for its children.
        self.close = Finalize(self, _kill, (self._processes, self._pipes), exitpriority=10)
        from_main = threading.current_thread() is threading.main_thread()
        # The children inherit this mask and keep it, so these signals never reach them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            for _ in range(count):
                ours, theirs = multiprocessing.Pipe()
                process = Worker(target=_serve, args=(work, theirs, os.getpid(), from_main))
                process.start()
                theirs.close()
                self._pipes.append(ours)
                self._processes.append(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @property
    def pending(self) -> int:
        return len(self._rounds)

    def submit(self, tasks: Sequence[tuple]) -> None:
        """Start a round of `width` tasks, each a tuple of arguments."""
        self._rounds.append(tasks)
        for pipe, task in zip(self._pipes, tasks, strict=False):
            with suppress(BrokenPipeError):  # `collect` says what became of the worker.
                pipe.send(task)

    def collect(self) -> list[Any]:
        """Wait for the results of the oldest round."""
        tasks = self._rounds.pop(0)
        if not self._pipes:
            return [self._work(*task) for task in tasks]
        results = [self._receive(worker) for worker in range(self.width)]
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def kill(self) -> None:
        """End the processes, and so any other thread's wait for them. `close` must follow."""
        for process in self._processes:
            process.kill()

    def _receive(self, worker: int) -> Any:
        process = self._processes[worker]
        process.awaited_since = time.monotonic()
        try:
            return self._pipes[worker].recv()
        except (EOFError, OSError):  # A plain OSError is an end in the middle of a result.
            if process.is_given_up:
                raise StuckWorkerError(
                    f"Loader worker {process.pid} was stuck, and was ended."
                ) from None
            process.join()
            raise DataError(
                f"A loader's worker ended with status {process.exitcode}. "
                "If memory ran out (status -9), use fewer workers or a smaller batch."
            ) from None
        finally:
            process.awaited_since = None


def parallel_map(
    function: Callable[[int], T], items: list[int], workers: int, per_task: int
) -> Generator[T, None, None]:
    """Yield `function` of each item in order, with at most two rounds in memory."""
    pool = Workers(lambda part: [function(item) for item in part], workers)
    try:
        for start in range(0, len(items), per_task * pool.width):
            starts = range(start, start + per_task * pool.width, per_task)
            pool.submit([(items[first : first + per_task],) for first in starts])
            if pool.pending > 1:
                yield from chain.from_iterable(pool.collect())
        if pool.pending:
            yield from chain.from_iterable(pool.collect())
    finally:
        pool.close()


def _kill(processes: list[Worker], pipes: list[Connection]) -> None:
    for process in processes:
        process.kill()
    for process, pipe in zip(processes, pipes, strict=True):
        process.join()
        pipe.close()


def _serve(work: Callable[..., Any], pipe: Connection, parent: int, from_main: bool) -> None:
    # A suspended worker cannot watch its parent. Linux can, but it watches the forking thread.
    if from_main and sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    gc.freeze()  # The parent's garbage may hold GPU memory, which a child must not free.
    torch.set_num_threads(1)
    _drop_inherited_files()
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            task = pipe.recv()
            try:
                result = work(*task)
            except Exception as error:
                result = error
            pipe.send(result)


def _drop_inherited_files() -> None:
    """A lock on a file lasts for as long as any process holds its descriptor."""
    null = os.open(os.devnull, os.O_RDWR)
    for entry in list(Path("/dev/fd").iterdir()):
        if int(entry.name) > 2 and (entry.is_file() or entry.is_dir()):
            os.dup2(null, int(entry.name))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(0)
