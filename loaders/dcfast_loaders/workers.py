"""Forked worker processes that never outlive the trainer and never die before it."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from itertools import chain
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, TypeVar

import torch

from dcfast_loaders.errors import DataError

T = TypeVar("T")

PARENT_POLL_SECONDS = 0.1


def default_workers() -> int:
    """This rank's share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    return max(1, min(32, (cores or 1) // ranks))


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
        self._processes: list[BaseProcess] = []
        # This runs on collection too, and at exit before multiprocessing waits for its children.
        self.close = Finalize(self, _kill, (self._processes, self._pipes), exitpriority=10)
        context = multiprocessing.get_context("fork")
        # The children inherit this mask and keep it, so these signals never reach them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            for _ in range(count):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(work, theirs, os.getpid()))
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

    def _receive(self, worker: int) -> Any:
        try:
            return self._pipes[worker].recv()
        except (EOFError, ConnectionError):
            self._processes[worker].join()
            raise DataError(
                f"A loader's worker ended with status {self._processes[worker].exitcode}. "
                "If memory ran out (status -9), use fewer workers or a smaller batch."
            ) from None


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


def _kill(processes: list[BaseProcess], pipes: list[Connection]) -> None:
    for process in processes:
        process.kill()
    for process, pipe in zip(processes, pipes, strict=True):
        process.join()
        pipe.close()


def _serve(work: Callable[..., Any], pipe: Connection, parent: int) -> None:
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
