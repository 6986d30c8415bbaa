"""An FFCV decoder that takes our crop boxes, and cuts every view from one decode.

It resizes as Pillow does. FFCV's own resize averages areas, which gives other views.
"""

from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_int, c_uint64, c_void_p
from dataclasses import replace
from typing import Any

import numba
import numpy as np
from ffcv.libffcv import lib
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.pipeline.operation import Operation
from numpy.typing import NDArray

from dcfast_kernels.augment.params import FILTER_SUPPORT
from dcfast_loaders.beton import JPEG
from dcfast_loaders.views import ViewSpec

# FFCV's own `imdecode` asks for the fast inverse DCT, which puts photographs a level from every
# other loader's. So this calls the TurboJPEG that FFCV is linked to, and gets the accurate one.
_tj_open = CFUNCTYPE(c_void_p)(("tjInitDecompress", lib))
_tj_close = CFUNCTYPE(c_int, c_void_p)(("tjDestroy", lib))
_tj_decode = CFUNCTYPE(c_int, c_void_p, c_void_p, c_uint64, c_void_p, *[c_int] * 5)(
    ("tjDecompress2", lib)
)
_TJ_RGB = 0

_jit = numba.njit(nogil=True, fastmath=True, error_model="numpy")


class BoxDecoder(Operation):
    """FFCV hands a decoder its slice of the order untouched, so the boxes travel in the order.

    A row of it is a sample's number and four numbers for each view. A row of the output is each
    view's crop in turn, and a last byte that is 1 if the image could be decoded.
    """

    def __init__(self, views: Sequence[ViewSpec]) -> None:
        super().__init__()
        self._sizes = np.array([view.size for view in views])
        self._supports = np.array([FILTER_SUPPORT[view.interpolation] for view in views])

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, AllocationQuery]:
        shape, dtype = (int(3 * (self._sizes**2).sum()) + 1,), np.dtype(np.uint8)
        return replace(previous_state, shape=shape, dtype=dtype), AllocationQuery(shape, dtype)

    def generate_code(self) -> Callable[..., NDArray]:
        read, sizes, supports = self.memory_read, self._sizes, self._supports

        def decode(order: NDArray, out: NDArray, metadata: NDArray, storage: tuple) -> NDArray:
            for row in numba.prange(len(order)):
                field = metadata[order[row, 0]]
                data = read(field["data_ptr"], storage)
                out[row, -1] = _crop_views(data, field, order[row], sizes, supports, out[row])
            return out

        decode.is_parallel = True  # type: ignore[attr-defined]
        return decode


@numba.njit(nogil=True)
def _crop_views(
    data: NDArray, field: Any, order: NDArray, sizes: NDArray, supports: NDArray, out: NDArray
) -> bool:
    height, width = np.int64(field["height"]), np.int64(field["width"])
    is_jpeg = field["mode"] == JPEG
    if height * width == 0 or not (is_jpeg or len(data) == height * width * 3):
        return False
    pixels = np.empty(height * width * 3, np.uint8) if is_jpeg else data
    if is_jpeg and not _decode_jpeg(data, pixels, height, width):
        return False
    image, start = pixels.reshape(height, width, 3), 0
    for view, size in enumerate(sizes):
        crop = out[start : start + size * size * 3]
        resize(image, order[1 + 4 * view :], supports[view], crop.reshape(size, size, 3))
        start += len(crop)
    return True


@numba.njit(nogil=True)
def _decode_jpeg(data: NDArray, pixels: NDArray, height: np.int64, width: np.int64) -> bool:
    handle = _tj_open()
    status = _tj_decode(
        handle, data.ctypes.data, len(data), pixels.ctypes.data, width, 0, height, _TJ_RGB, 0
    )
    _tj_close(handle)
    return status == 0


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
            weight = np.float32(_filter(abs(tap + 0.5 - centre) / spread, support))
            line = lines[tap]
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
