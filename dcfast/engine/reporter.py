"""Telling the user how a stage is going: the bar, the log lines and the metrics file."""

import logging
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self

from dcfast.artifacts.metrics import append_metrics, rewind_metrics, seconds_spent
from dcfast.engine.plan import Plan
from dcfast.engine.step_result import StepResult
from dcfast.runtime.console import progress_bar
from dcfast.runtime.world import World

log = logging.getLogger(__name__)


class Reporter:
    def __init__(self, plan: Plan, world: World, first_step: int, steps_per_epoch: int) -> None:
        self._plan, self._writes, self._steps_per_epoch = plan, world.is_main, steps_per_epoch
        self._started = time.monotonic()
        self._last_line = (first_step, self._started)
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

    def advance(self, step: int) -> None:
        images_per_second = (self._bar.tasks[0].speed or 0) * self._plan.train.batch_size
        detail = f"{self._loss}{images_per_second:,.0f} images/s"
        self._bar.update(self._task, completed=step, detail=detail)

    def record_skip(self, result: StepResult) -> None:
        """For a skipped step between two log lines, whose time is no longer known."""
        if self._writes:
            append_metrics(self._plan.metrics, self._row(result))

    def record(self, result: StepResult, measures: Mapping[str, float]) -> None:
        if not self._writes:
            return
        # Reading the terms waits for the device, so it comes before the clock is read.
        step, shown = result.step, {**result.terms, **measures}
        (earlier_step, then), now = self._last_line, time.monotonic()
        self._last_line = (step, now)
        self._loss = f"loss {shown['loss']:.4g}  "
        speed = (step - earlier_step) / (now - then)
        timing = {
            "images_per_second": round(speed * self._plan.train.batch_size, 1),
            "seconds": round(now - self._started, 3),
        }
        append_metrics(self._plan.metrics, {**self._row(result), **measures, **timing})
        log.info(
            "%s %d/%d  %s  %s images/s  %s left",
            self._plan.name,
            step,
            self._plan.total_steps,
            "  ".join(f"{name} {value:.4g}" for name, value in shown.items()),
            f"{rate:.0f}" if (rate := timing["images_per_second"]) >= 10 else rate,
            timedelta(seconds=round((self._plan.last_step - step) / speed)),
        )

    def _row(self, result: StepResult) -> dict[str, Any]:
        return {
            "step": result.step,
            "epoch": round(result.step / self._steps_per_epoch, 4),
            "lr": result.rate,
            **result.terms,
            **({"skipped": True} if result.fault else {}),
        }
