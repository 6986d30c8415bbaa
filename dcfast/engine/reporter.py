"""The one way out of the loop for what it measures: the bar, the log, the file and the loggers."""

import logging
import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from dcfast.artifacts.metrics import append_metrics, rewind_metrics, seconds_spent
from dcfast.engine.plan import Plan
from dcfast.runtime.console import progress_bar
from dcfast.runtime.world import World


@dataclass
class StepResult:
    """What a step measured. It stays on the device until someone looks, since looking waits."""

    step: int
    """Counted from 1."""
    learning_rate: float
    readings: Tensor
    """Each loss term, and then each gradient's squared norm. They are the same on every rank."""
    term_names: Sequence[str]
    weight_names: Sequence[str]

    @cached_property
    def _values(self) -> list[float]:
        return self.readings.tolist()

    @cached_property
    def terms(self) -> dict[str, float]:
        return dict(zip(self.term_names, self._values, strict=False))

    @cached_property
    def fault(self) -> str | None:
        """What was not finite, if the step was skipped."""
        if terms := [name for name, value in self.terms.items() if not math.isfinite(value)]:
            return f"the {' and '.join(name for name in terms if name != 'loss') or 'total'} loss"
        squares = self._values[len(self.term_names) :]
        for name, square in zip(self.weight_names, squares, strict=True):
            if not math.isfinite(square):
                return f"the gradient of {name}"
        return None


def bring_to_host(results: Sequence[StepResult]) -> None:
    """Fetch the readings of many steps with one wait."""
    rows = torch.stack([result.readings for result in results]).cpu()
    for result, row in zip(results, rows, strict=True):
        result.readings = row


log = logging.getLogger(__name__)

Measures = Mapping[str, float] | Future[Mapping[str, float]]
"""A future lets slow arithmetic run beside the next steps. Its row is written when it is done."""


class _PendingRow(NamedTuple):
    result: StepResult
    measures: Sequence[Measures]
    timing: dict[str, float]
    """Empty for a skipped step between two log lines, whose time is no longer known."""


class Reporter:
    def __init__(self, plan: Plan, world: World, first_step: int, steps_per_epoch: int) -> None:
        self._plan, self._writes, self._steps_per_epoch = plan, world.is_main, steps_per_epoch
        self._started = time.monotonic()
        self._last_line = (first_step, self._started)
        self._pending: deque[_PendingRow] = deque()
        self._loss = ""
        self._bar = progress_bar()
        self._task = self._bar.add_task(
            plan.name, total=plan.last_step, completed=first_step, detail=""
        )
        if self._writes:
            rewind_metrics(plan.metrics, first_step)
            self._started -= seconds_spent(plan.metrics)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()
        self.flush()

    def advance(self, step: int) -> None:
        images_per_second = (self._bar.tasks[0].speed or 0) * self._plan.train.batch_size
        detail = f"{self._loss}{images_per_second:,.0f} images/s"
        self._bar.update(self._task, completed=step, detail=detail)

    def record_skip(self, result: StepResult) -> None:
        if self._writes:
            self._pending.append(_PendingRow(result, (), {}))

    def record(self, result: StepResult, measures: Sequence[Measures]) -> None:
        """`result` has been read, so the device has finished it and the clock is fair."""
        if not self._writes:
            return
        (earlier_step, then), now = self._last_line, time.monotonic()
        self._last_line = (result.step, now)
        images = (result.step - earlier_step) * self._plan.train.batch_size
        timing = {"images_per_second": images / (now - then), "seconds": now - self._started}
        self._pending.append(_PendingRow(result, measures, timing))

    def flush(self, *, wait: bool = True) -> None:
        """Write the rows in order: all of them, or without `wait` those that are ready."""
        while self._pending:
            result, measures, timing = self._pending[0]
            if not wait and any(isinstance(m, Future) and not m.done() for m in measures):
                return
            self._pending.popleft()
            values = dict(result.terms)
            for part in measures:
                values |= part.result() if isinstance(part, Future) else part
            self._write(result, values, timing)

    def _write(
        self, result: StepResult, values: dict[str, float], timing: dict[str, float]
    ) -> None:
        plan, step = self._plan, result.step
        metrics = {
            "epoch": round(step / self._steps_per_epoch, 4),
            "lr": result.learning_rate,
            **values,
            **{name: round(value, 3) for name, value in timing.items()},
        }
        skipped: dict[str, Any] = {"skipped": True} if result.fault else {}
        append_metrics(plan.metrics, {"step": step, **metrics, **skipped})
        for logger in plan.loggers:
            logger(plan.name, step, dict(metrics))
        if not timing:
            return
        speed = timing["images_per_second"]
        self._loss = f"loss {values['loss']:.4g}  "
        log.info(
            "%s %d/%d  %s  %s images/s  %s left",
            plan.name,
            step,
            plan.total_steps,
            "  ".join(f"{name} {value:.4g}" for name, value in values.items()),
            f"{speed:.0f}" if speed >= 10 else f"{speed:.1f}",
            timedelta(seconds=round((plan.last_step - step) * plan.train.batch_size / speed)),
        )
