"""Pillow's antialiased resize in Numba. FFCV's own averages areas, which gives other views."""

import numba
import numpy as np
from numpy.typing import NDArray

_jit = numba.njit(nogil=True, fastmath=True, error_model="numpy")


@_jit
def resize(image: NDArray, box: NDArray, support: int, out: NDArray) -> None:
    """Resize a box of `image` (h, w, 3) into `out`. `support` is 2 for bicubic, 1 for bilinear."""
    top, left, height, width = box[0], box[1], box[2], box[3]
    size = len(out)
    # Only a pass down the columns runs on vector units, so the box is turned for the first pass.
    turned = np.empty((width, height * 3), np.uint8)
    _turn(image.reshape(len(image), -1), top, left, turned)
    narrow = np.empty((size, height * 3), np.uint8)
    _resize_columns(turned, support, narrow)
    upright = np.empty((height, size * 3), np.uint8)
    _turn(narrow, 0, 0, upright)
    _resize_columns(upright, support, out.reshape(size, -1))


@_jit
def _turn(lines: NDArray, top: int, left: int, out: NDArray) -> None:
    """Transpose the pixels of `lines` from (top, left) on. Unsigned indices skip a sign test."""
    for x in range(out.shape[0]):
        column, line = np.uint64(3 * (left + x)), out[x]
        for y in range(out.shape[1] // 3):
            row, place = np.uint64(top + y), np.uint64(3 * y)
            for channel in range(np.uint64(3)):
                line[place + channel] = lines[row, column + channel]


@_jit
def _resize_columns(lines: NDArray, support: int, out: NDArray) -> None:
    scale = len(lines) / len(out)
    spread = max(scale, 1.0)
    sums = np.zeros(lines.shape[1], np.float32)
    for y in range(len(out)):
        centre, total = (y + 0.5) * scale, np.float32(0)
        first = max(int(centre - support * spread + 0.5), 0)
        for tap in range(first, min(int(centre + support * spread + 0.5), len(lines))):
            weight, line = (
                np.float32(_filter(abs(tap + 0.5 - centre) / spread, support)),
                lines[tap],
            )
            total += weight
            for x in range(len(sums)):
                sums[x] += weight * np.float32(line[x])
        line = out[y]
        for x in range(len(sums)):
            line[x] = min(max(np.int32(sums[x] / total + np.float32(0.5)), 0), 255)
            sums[x] = 0


@_jit
def _filter(distance: float, support: int) -> float:
    if distance >= support:
        return 0.0
    if support == 1:
        return 1 - distance
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
