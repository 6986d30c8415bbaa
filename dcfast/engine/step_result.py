"""What a step measured. It stays on the device until someone looks, since looking waits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass
class StepResult:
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
