"""Telling the user how a stage is going: the bar, the log lines and the metrics file."""

import logging
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Self

from dcfast.artifacts.metrics import append_metrics, rewind_metrics
from dcfast.engine.learner import StepResult
from dcfast.engine.plan import Plan
from dcfast.runtime.console import progress_bar
from dcfast.runtime.world import World

log = logging.getLogger(__name__)


class Reporter:
    def __init__(self, plan: Plan, world: World, first_step: int, steps_per_epoch: int) -> None:
        self._plan, self._writes, self._steps_per_epoch = plan, world.is_main, steps_per_epoch
        self._last_line = (first_step, time.monotonic())
        self._bar = progress_bar()
        self._task = self._bar.add_task(
            plan.name, total=plan.last_step, completed=first_step, detail=""
        )
        if self._writes:
            rewind_metrics(plan.metrics, first_step)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()

    def is_due(self, step: int) -> bool:
        return step % self._plan.log_every == 0 or step in (1, self._plan.total_steps)

    def advance(self, step: int, result: StepResult) -> None:
        images_per_second = (self._bar.tasks[0].speed or 0) * self._plan.train.batch_size
        detail = f"loss {result.terms['loss']:.4g}  {images_per_second:,.0f} images/s"
        self._bar.update(self._task, completed=step, detail=detail)

    def record(self, step: int, result: StepResult, measures: Mapping[str, float]) -> None:
        if not self._writes:
            return
        (earlier_step, then), now = self._last_line, time.monotonic()
        self._last_line = (step, now)
        speed = (step - earlier_step) / (now - then)
        row = {
            "step": step,
            "epoch": round(step / self._steps_per_epoch, 4),
            "lr": result.rate,
            **result.terms,
            **measures,
            "images_per_second": round(speed * self._plan.train.batch_size, 1),
            **({"skipped": True} if result.fault else {}),
        }
        append_metrics(self._plan.metrics, row)
        log.info(
            "%s %d/%d  %s  %.0f images/s  %s left",
            self._plan.name,
            step,
            self._plan.total_steps,
            "  ".join(f"{name} {value:.4g}" for name, value in (result.terms | measures).items()),
            row["images_per_second"],
            timedelta(seconds=round((self._plan.last_step - step) / speed)),
        )
