"""What a step measured. It stays on the device until someone looks, since looking waits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


@dataclass(frozen=True)
class StepResult:
    step: int
    """Counted from 1."""
    rate: float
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
