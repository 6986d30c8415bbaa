"""An FFCV decoder that lays whole images of any sizes end to end, and reduces the large ones."""

from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_uint64, c_void_p
from dataclasses import replace
from typing import Any

import numba
import numpy as np
from ffcv.libffcv import lib
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.pipeline.operation import Operation
from numpy.typing import NDArray

from dcfast_loaders.sources.beton import JPEG

# FFCV's own `imdecode` asks for the fast inverse DCT, which puts photographs a level from every
# other loader's. So this calls the TurboJPEG that FFCV is linked to, and gets the accurate one.
_tj_open = CFUNCTYPE(c_void_p)(("tjInitDecompress", lib))
_tj_close = CFUNCTYPE(c_int, c_void_p)(("tjDestroy", lib))
_tj_decode = CFUNCTYPE(c_int, c_void_p, c_void_p, c_uint64, c_void_p, *[c_int] * 5)(
    ("tjDecompress2", lib)
)
_TJ_RGB = 0


class WholeImageDecoder(Operation):
    """FFCV hands a decoder the batch's indices untouched, so whole orders travel in their place.

    An order is a sample's number, the factor that reduces it, its height and width after that, and
    where it starts in the output. Its last number is set to 1 if the image could be decoded.
    """

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, AllocationQuery]:
        shape, dtype = (1,), np.dtype(np.uint8)  # The loader brings a buffer for each batch.
        return replace(previous_state, shape=shape, dtype=dtype), AllocationQuery(shape, dtype)

    def generate_code(self) -> Callable[..., NDArray]:
        read = self.memory_read

        def decode(orders: NDArray, out: NDArray, metadata: NDArray, storage: tuple) -> NDArray:
            for row in numba.prange(len(orders)):
                field = metadata[orders[row, 0]]
                data = read(field["data_ptr"], storage)
                orders[row, 5] = _decode(data, field, orders[row], out)
            return out

        decode.is_parallel = True  # type: ignore[attr-defined]
        return decode


@numba.njit(nogil=True)
def _decode(data: NDArray, field: Any, order: NDArray, out: NDArray) -> bool:
    factor, height, width, start = order[1], order[2], order[3], order[4]
    pixels = out[start : start + height * width * 3]
    if len(pixels) == 0:
        return False
    if field["mode"] == JPEG:
        handle = _tj_open()  # Given smaller sides, TurboJPEG decodes at the scale that fits them.
        status = _tj_decode(
            handle, data.ctypes.data, len(data), pixels.ctypes.data, width, 0, height, _TJ_RGB, 0
        )
        _tj_close(handle)
        return status == 0
    stored_height, stored_width = np.int64(field["height"]), np.int64(field["width"])
    if len(data) != stored_height * stored_width * 3:
        return False
    if factor == 1:
        for place in range(len(pixels)):
            pixels[place] = data[place]
    else:
        image = data.reshape(stored_height, stored_width, 3)
        _block_means(image, factor, pixels.reshape(height, width, 3))
    return True


@numba.njit(nogil=True)
def _block_means(image: NDArray, factor: int, out: NDArray) -> None:
    """As `Reduction.apply`. The last blocks may be partial."""
    for y in range(out.shape[0]):
        rows = range(y * factor, min((y + 1) * factor, image.shape[0]))
        for x in range(out.shape[1]):
            columns = range(x * factor, min((x + 1) * factor, image.shape[1]))
            count = len(rows) * len(columns)
            for channel in range(3):
                total = count // 2
                for row in rows:
                    for column in columns:
                        total += image[row, column, channel]
                out[y, x, channel] = total // count
