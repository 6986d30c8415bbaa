"""An image's values as its file holds them, and how a format turns them into 8-bit channels."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.images.pixel_format import PixelFormat
from dcfast_loaders.system.errors import BadImageError

Pixels = NDArray[Any]
"""An image as (height, width, channels), of its format's `dtype`."""

MAX_PIXELS = 128_000_000
TOO_MANY_PIXELS = f"it has more than the limit of {MAX_PIXELS:,} pixels"
MAX_DECODED_BYTES = 2**32
# No instrument gives such a value. NetCDF fills with 1e20 or 1e37, and GIS tools with -3.4e38.
HUGE = 1e19
# Scaling this many values at a time keeps the floats in the cache, and a large scene in memory.
BLOCK_VALUES = 2**17
BYTE = np.dtype(np.uint8)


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

    def __str__(self) -> str:
        kind = {"u": "", "i": " signed", "f": " float"}[self.dtype.kind]
        what = ("RGB" if self.rgb else "gray") if self.is_picture else f"with {self.bands} bands"
        if self.extra and self.extra != "pages":
            what += " with alpha" if self.extra == "alpha" else " with one more band"
        return f"{8 * self.dtype.itemsize}-bit{kind} {what}" + f" ({self.note})" * bool(self.note)


class Raster(NamedTuple):
    header: Header
    values: NDArray[Any]
    """Upright, as (height, width, bands). Where there is no data they are NaN, and so floats."""

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Raster":
        """From an array (height, width, bands), in which three bands are RGB."""
        height, width, bands = values.shape
        return cls(Header(height, width, bands, values.dtype, bands == 3), values)

    @property
    def opaque(self) -> float:
        """The alpha of a pixel that hides what is behind it."""
        return 1.0 if self.header.dtype.kind == "f" else float(np.iinfo(self.header.dtype).max)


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


def source_bands(header: Header, format: PixelFormat, name: str) -> list[int]:
    """The band of this file that each channel shows."""
    wanted = format.file_bands
    if wanted is None and format.takes_pictures:
        if header.is_picture and not header.rgb:
            return [0, 0, 0]
        if header.is_picture or header.bands == 3:
            return [0, 1, 2]
        problem = "gray or RGB is expected"
    elif wanted is None and format.bands:
        if header.bands == 1 and max(format.bands) < 3:  # Gray is its own red, green and blue.
            return [0] * format.channels
        if max(format.bands) < header.bands:
            return list(format.bands)
        problem = f"band {max(format.bands)} is asked for, counting from 0"
    elif header.bands == (wanted := wanted or format.channels):
        return list(format.bands or range(wanted))
    else:
        problem = f"the other images have {wanted}"
    raise BadImageError(f"Cannot read {name}: it has {count_bands(header.bands)}, but {problem}.")


def count_bands(count: int) -> str:
    return f"{count} band{'s' * (count != 1)}"


def to_pixels(raster: Raster, format: PixelFormat, name: str) -> Pixels:
    """Choose the format's bands, and scale them to 8 bits. Where there is no data, it is black."""
    header, values = raster
    bands = source_bands(header, format, name)
    spans = _spans(raster, format, name)
    # Gray that is repeated to three channels is scaled only once.
    used = 1 if len(set(zip(bands, spans, strict=True))) == 1 else len(bands)
    black, white = np.array(spans[:used]).T
    is_clear = format.takes_pictures and header.extra in ("alpha", "alpha or band")
    pixels = np.empty((*values.shape[:2], format.channels), format.dtype)
    full = 1 if format.keeps_depth else 255
    step = max(1, BLOCK_VALUES // (used * values.shape[1]))
    for top in range(0, len(values), step):
        block = values[top : top + step]
        levels = as_floats(block if bands == [*range(block.shape[2])] else block[..., bands[:used]])
        levels -= black.astype(levels.dtype)
        if format.keeps_depth:  # A quotient is rounded once, so 257 / 65535 is exactly 1 / 255.
            levels /= (white - black).astype(levels.dtype)
        else:
            levels *= (255 / (white - black)).astype(levels.dtype)
        np.fmin(np.fmax(levels, 0, out=levels), full, out=levels)  # Unlike clip, it drops NaN.
        if is_clear:
            alpha = np.nan_to_num(block[..., -1:] / raster.opaque).clip(0, 1)
            levels = full - (full - levels) * alpha
        pixels[top : top + step] = levels if format.keeps_depth else np.rint(levels, out=levels)
    return pixels


def from_bytes(picture: NDArray[np.uint8], format: PixelFormat) -> Pixels:
    """An ordinary picture's pixels in the format's type."""
    return picture / np.float32(255) if format.keeps_depth else picture


def _spans(raster: Raster, format: PixelFormat, name: str) -> tuple[tuple[float, float], ...]:
    """Black and white for each channel of this image."""
    header = raster.header
    if format.range and (header.is_deep or format.scales_8_bit):
        return format.range
    if not header.is_deep:
        return ((0.0, 255.0),) * format.channels
    white = 1.0 if header.dtype.kind == "f" else 65535.0
    if (raster.values < 0).any() or (raster.values > white).any():
        raise BadImageError(f"Cannot read {name}: {outside(white)}.")
    return ((0.0, white),) * format.channels


def outside(white: float) -> str:
    return f"its values leave the range from 0 to {white:g}; give their own as data.range"
