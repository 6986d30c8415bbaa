"""An FFCV decoder that takes our crop boxes, and cuts every view from one decode."""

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
from dcfast_loaders.backends.numba_resize import resize
from dcfast_loaders.packing.beton import JPEG
from dcfast_loaders.views import ViewSpec

# FFCV's own `imdecode` asks for the fast inverse DCT, which puts photographs a level from every
# other loader's. So this calls the TurboJPEG that FFCV is linked to, and gets the accurate one.
_tj_open = CFUNCTYPE(c_void_p)(("tjInitDecompress", lib))
_tj_close = CFUNCTYPE(c_int, c_void_p)(("tjDestroy", lib))
_tj_decode = CFUNCTYPE(c_int, c_void_p, c_void_p, c_uint64, c_void_p, *[c_int] * 5)(
    ("tjDecompress2", lib)
)
_TJ_RGB = 0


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
                out[row, -1] = _crop_views(
                    read(field["data_ptr"], storage),
                    field["mode"] == JPEG,
                    field["height"],
                    field["width"],
                    order[row],
                    sizes,
                    supports,
                    out[row],
                )
            return out

        decode.is_parallel = True  # type: ignore[attr-defined]
        return decode


@numba.njit(nogil=True)
def _crop_views(
    data: NDArray,
    is_jpeg: bool,
    height: int,
    width: int,
    order: NDArray,
    sizes: NDArray,
    supports: NDArray,
    out: NDArray,
) -> bool:
    height, width = np.int64(height), np.int64(width)  # type: ignore[assignment]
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
def _decode_jpeg(data: NDArray, pixels: NDArray, height: int, width: int) -> bool:
    handle = _tj_open()
    status = _tj_decode(
        handle, data.ctypes.data, len(data), pixels.ctypes.data, width, 0, height, _TJ_RGB, 0
    )
    _tj_close(handle)
    return status == 0
