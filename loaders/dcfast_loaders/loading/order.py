"""Which samples each step holds.

Random numbers as pure functions of their keys, so that there is no state to save or share.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dcfast_loaders.system.errors import BadImageError, DataError

# The first key after the seed and epoch, which keeps the uses of one sample's index apart.
ORDER, REPLACEMENT, CROP, EFFECTS = range(4)

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(state: NDArray[np.uint64], key: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Output number `key` of the SplitMix64 generator that starts from `state`."""
    bits = state + (key + np.uint64(1)) * _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@lru_cache(maxsize=256)
def _start(keys: tuple[int, ...]) -> NDArray[np.uint64]:
    """An epoch asks for the same few states at every step."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = _mix(state, np.array([key % 2**64], np.uint64))
    return state


def uniform(keys: tuple[int, ...], indices: ArrayLike, count: int) -> NDArray[np.float64]:
    """Return `count` rows of draws from [0, 1), with a column for each index."""
    state = _mix(_start(keys), np.asarray(indices).astype(np.uint64))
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
