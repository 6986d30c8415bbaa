"""Profiling a few steps: a trace, and the share of the time that each part takes."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch.profiler import profile, record_function

log = logging.getLogger(__name__)

# Where parts overlap, as a collective does inside a backward pass, the later one here counts.
PARTS = ("other", "data", "augmentation", "networks", "losses", "optimiser", "communication")
COLLECTIVES = ("c10d::", "gloo:", "nccl")
WARM_UP_STEPS, PROFILED_STEPS = 5, 20

_profiling = ContextVar("profiling", default=False)


@contextmanager
def region(part: str) -> Iterator[None]:
    with record_function(part):
        yield
        # Otherwise the GPU's work would be counted in whichever part next waits for it.
        if _profiling.get() and torch.cuda.is_available():
            torch.cuda.synchronize()


class Profiler:
    """Records some of the next `steps` steps into `trace`, or nothing where that is None."""

    def __init__(self, trace: Path | None, steps: int) -> None:
        self._trace = trace if steps else None
        self._first = min(WARM_UP_STEPS, steps // 2)
        self._count = min(PROFILED_STEPS, steps - self._first)
        self._steps_done = 0
        self._recorder = profile(acc_events=True) if self._trace else None

    def __enter__(self) -> Self:
        self._switch()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._recorder and _profiling.get():
            _profiling.set(False)
            self._recorder.stop()

    def step(self) -> None:
        self._steps_done += 1
        self._switch()

    def _switch(self) -> None:
        if self._recorder and self._steps_done == self._first:
            self._recorder.start()
            _profiling.set(True)
        elif self._recorder and self._steps_done == self._first + self._count:
            self.__exit__()
            self._recorder.export_chrome_trace(str(self._trace))
            self._report(time_by_part(self._recorder.events()))

    def _report(self, microseconds: dict[str, float]) -> None:
        total = sum(microseconds.values())
        log.info("Where the time goes, over %d steps:", self._count)
        for part in (*PARTS[1:], PARTS[0]):
            spent = microseconds[part]
            log.info(
                "  %-14s %9.2f ms a step %5.1f%%",
                part,
                spent / self._count / 1e3,
                100 * spent / total,
            )
        log.info("The trace is %s. Perfetto opens it, and so does chrome://tracing.", self._trace)


def time_by_part(events: Iterable[Any]) -> dict[str, float]:
    """Give each moment to exactly one part, so that the parts add up to the time that passed."""
    spans = sorted(
        (PARTS.index(part), event.time_range.start, event.time_range.end)
        for event in events
        if (part := "communication" if event.name.startswith(COLLECTIVES) else event.name) in PARTS
    )
    edges = np.unique([span[1:] for span in spans])
    owners = np.zeros(len(edges) - 1, int)
    for owner, *ends in spans:
        owners[slice(*np.searchsorted(edges, ends))] = owner
    return dict(zip(PARTS, np.bincount(owners, np.diff(edges), len(PARTS)).tolist(), strict=True))
