"""Random numbers as pure functions of their keys, so that there is no state to save or share."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

# The first key after the seed and epoch, which keeps the uses of one sample's index apart.
ORDER, REPLACEMENT, CROP, EFFECTS = range(4)

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(state: NDArray[np.uint64], key: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Output number `key` of the SplitMix64 generator that starts from `state`."""
    bits = state + (key + np.uint64(1)) * _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def uniform(keys: tuple[int, ...], indices: ArrayLike, count: int) -> NDArray[np.float64]:
    """Return `count` rows of draws from [0, 1), with a column for each index."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = _mix(state, np.array([key % 2**64], np.uint64))
    state = _mix(state, np.asarray(indices).astype(np.uint64))
    bits = _mix(state, np.arange(count, dtype=np.uint64)[:, None])
    return (bits >> np.uint64(11)) * 2.0**-53
