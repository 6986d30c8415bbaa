"""Which samples each step holds."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.errors import BadImageError, DataError
from dcfast_loaders.randomness import ORDER, REPLACEMENT, uniform

T = TypeVar("T")

# A run stops long before half its images are bad, so this many misses in a row are no accident.
MAX_REPLACEMENTS = 64


def epoch_order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """A shuffle of the whole split."""
    return uniform((seed, epoch, ORDER), np.arange(count), 1)[0].argsort(kind="stable")


def read_or_replace(
    read: Callable[[int], T], index: int, count: int, seed: int, epoch: int, faults: dict[int, str]
) -> tuple[int, T]:
    """Read a sample or, if it is bad, the stand-in that every rank and loader would pick.

    Returns the index that was read and the result. Bad samples are added to `faults`.
    """
    candidate = index
    for attempt in range(MAX_REPLACEMENTS):
        try:
            return candidate, read(candidate)
        except BadImageError as error:
            faults[candidate] = str(error)
        candidate = int(uniform((seed, epoch, REPLACEMENT, attempt), [index], 1)[0, 0] * count)
    raise DataError(f"{MAX_REPLACEMENTS} images in a row cannot be read. {faults[index]}")
