"""An image's values as its file holds them."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.system.memory import free_memory

Pixels = NDArray[Any]
"""An image as (height, width, channels), of its format's `dtype`."""

MAX_PIXELS = 128_000_000
TOO_MANY_PIXELS = f"it has more than the limit of {MAX_PIXELS:,} pixels"
MAX_DECODED_BYTES = 2**32
# No instrument gives such a value. NetCDF fills with 1e20 or 1e37, and GIS tools with -3.4e38.
HUGE = 1e19
# Programs write these for "no data" without saying so.
FILLS = (-999, -9999, -32767, -32768, -99999, -999999, -(2**31), 32767, 65535, 2**31 - 1, 2**32 - 1)
GDAL_NODATA = 42113
"""The TIFF tag that holds a file's own fill."""
# Asking the system for its free memory takes too long to do for smaller arrays.
MANY_BYTES = 2**28
BYTE, WORD = np.dtype(np.uint8), np.dtype(np.uint16)


@dataclass(frozen=True)
class Header:
    """What a file says about its image. One that is too large is refused here, before decoding."""

    height: int
    width: int
    bands: int = 3
    dtype: np.dtype[Any] = BYTE
    rgb: bool = True
    """Whether the first three bands are red, green and blue."""
    extra: Literal["alpha", "alpha or band", "padding or band", "pages"] | None = None
    """What follows the gray or RGB bands. Only the data set as a whole settles an "or"."""
    note: str = ""
    """Whatever else a person should know about how the file is read."""
    fractions: bool = False
    """Whether it is an array of floats from 0 to 1, which is how programs hold pictures."""
    bits: int | None = None
    """The depth that a deep file declares, where its values are shares of that and no units."""
    unread: str = ""
    """What else the file holds, such as "6 scenes", of which only the first is read."""
    is_plain: bool = True
    """False for an 8-bit TIFF whose image is not simply its first page, as Pillow would take it."""

    def __post_init__(self) -> None:
        if self.height * self.width > MAX_PIXELS:
            raise ValueError(TOO_MANY_PIXELS)
        if not self.height * self.width * self.bands:
            raise ValueError("it has no pixels")
        if self.dtype.kind not in "uif":
            raise ValueError(f"its values are of the type {self.dtype}, and not real numbers")

    @property
    def is_deep(self) -> bool:
        return self.dtype != BYTE

    @property
    def is_picture(self) -> bool:
        """Whether it can be read as gray or RGB."""
        return self.bands == self.colours or self.extra is not None

    @property
    def colours(self) -> int:
        return 3 if self.rgb else 1

    def check_size(self, planes: int = 1) -> None:
        size = planes * self.height * self.width * self.bands * self.dtype.itemsize
        if size > MAX_DECODED_BYTES:
            raise ValueError(f"decoded, it takes over the limit of {MAX_DECODED_BYTES:,} bytes")
        require_memory(2 * size)  # A decoder holds its own output while it fills the array.

    def __str__(self) -> str:
        kind = {"u": "", "i": " signed", "f": " float"}[self.dtype.kind]
        what = ("RGB" if self.rgb else "gray") if self.is_picture else f"with {self.bands} bands"
        if self.extra and self.extra != "pages":
            what += " with alpha" if self.extra == "alpha" else " with one more band"
        notes = [self.note, self.unread and f"the first of {self.unread}"]
        if any(notes):
            what += f" ({', '.join(filter(None, notes))})"
        return f"{self.bits or 8 * self.dtype.itemsize}-bit{kind} {what}"


class Raster(NamedTuple):
    header: Header
    values: NDArray[Any]
    """Upright, as (height, width, bands). Where there is no data they are NaN, and so floats."""

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Raster":
        """From an array (height, width, bands), in which three bands are RGB."""
        height, width, bands = values.shape
        header = Header(height, width, bands, values.dtype, bands == 3)
        if (
            values.dtype.kind == "f"
            and header.is_picture
            and values.min() >= 0
            and values.max() <= 1
        ):
            header = replace(header, fractions=True)
        return cls(header, values)

    @property
    def opaque(self) -> float:
        """The alpha of a pixel that hides what is behind it."""
        return 1.0 if self.header.dtype.kind == "f" else float(np.iinfo(self.header.dtype).max)


def require_memory(size: int) -> None:
    """Under a container's limit an allocation succeeds, and the process is killed later."""
    if size > MANY_BYTES and size > free_memory():
        raise MemoryError


def as_floats(values: NDArray[Any]) -> NDArray[np.floating[Any]]:
    """A copy in the smaller float type that holds the values exactly, with NaN for no data."""
    floats = values.astype(np.result_type(values.dtype.newbyteorder("="), np.float32), "C")
    if values.dtype.kind == "f":
        floats[np.abs(floats) > HUGE] = np.nan
    return floats


def without(values: NDArray[Any], missing: NDArray[np.bool_]) -> NDArray[Any]:
    """The values, with NaN where they are missing."""
    if missing.any():
        values = as_floats(values)
        values[missing] = np.nan
    return values


def upright(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Turn an image as an EXIF or TIFF orientation says."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    down = -1 if orientation in (3, 4, 7, 8) else 1
    return values[::down, :: -1 if orientation in (2, 3, 6, 7) else 1]
