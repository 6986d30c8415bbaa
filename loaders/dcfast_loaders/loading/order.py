"""Which samples each step holds.

Random numbers as pure functions of their keys, so that there is no state to save or share.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dcfast_loaders.system.errors import BadImageError, DataError

# The first key after the seed and epoch, which keeps the uses of one sample's index apart.
ORDER, REPLACEMENT, CROP, EFFECTS = range(4)

_GOLDEN, _64_BITS = 0x9E3779B97F4A7C15, 2**64 - 1


def _mix(state: Any, key: Any) -> Any:
    """Output number `key` of the SplitMix64 generator that starts from `state`.

    They are uint64 arrays, or Python's integers, which are faster for a single number.
    """
    bits = state + (key + 1) * _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits &= _64_BITS
        bits ^= bits >> shift
        bits *= factor
    bits &= _64_BITS
    return bits ^ (bits >> 31)


def uniform(keys: tuple[int, ...], indices: ArrayLike, count: int) -> NDArray[np.float64]:
    """Return `count` rows of draws from [0, 1), with a column for each index."""
    start = reduce(_mix, map(int, keys), 0)
    state = _mix(start, np.atleast_1d(indices).astype(np.uint64))
    bits = _mix(state, np.arange(count, dtype=np.uint64)[:, None])
    return (bits >> np.uint64(11)) * 2.0**-53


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
