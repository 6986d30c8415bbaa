"""How a format turns an image's own values into pixels, and when it refuses to."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.images.pixel_format import PixelFormat, in_words
from dcfast_loaders.images.raster import (
    FILLS,
    Header,
    Pixels,
    Raster,
    as_floats,
    require_memory,
)
from dcfast_loaders.system.errors import BadImageError, DataError

Pairs = NDArray[np.float64]
"""A row of black and white for each channel."""

# Scaling this many values at a time keeps the floats in the cache, and a large scene in memory.
BLOCK_VALUES = 2**17
# Every image is checked as it is read, on about this many of its pixels.
CHECKED_PIXELS = 2**11
# An image that spans less of its type than this may be in any units, such as 12 bits in 16.
LEAST_SHARE_OF_TYPE = 1 / 4
# One image among many may be an outlier, so it must be far out to be refused. These are the
# lengths of the range by which a quarter, or a hundredth, of its pixels may pass white.
QUARTER_MAY_PASS, HUNDREDTH_MAY_PASS = 1, 8
# Where every measured image was brighter than this, floats from 0 to 1 are in other units.
ABOVE_FRACTIONS = 8


class RangeError(DataError):
    """An image would become black or white. It is no bad image: the range is at fault."""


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
    """Choose the format's bands, and scale them. Where there is no data, it is black."""
    header, values = raster
    bands = source_bands(header, format, name)
    pairs = range_for(raster, format, name)
    # Gray that is repeated to three channels is scaled only once.
    used = 1 if len(set(bands)) == 1 and (pairs == pairs[0]).all() else len(bands)
    black, white = pairs[:used].T
    is_clear = format.takes_pictures and header.extra in ("alpha", "alpha or band")
    shape, full = (*values.shape[:2], format.channels), 1 if format.keeps_depth else 255
    require_memory(math.prod(shape) * format.dtype.itemsize)
    pixels = np.empty(shape, format.dtype)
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


def range_for(raster: Raster, format: PixelFormat, name: str) -> Pairs:
    """The image's own values that become black and white. Raises RangeError if it does not fit."""
    header = raster.header
    if not uses_range(raster, format):
        white = _whole_white(raster, format, name) if header.is_deep else 255.0
        return np.tile([0.0, white], (format.channels, 1))
    if format.seen and not format.range_is_chosen:
        _require_near(raster, format, name)
    return np.array(format.range) / gain(header, format.bits)


def uses_range(raster: Raster, format: PixelFormat) -> bool:
    """Otherwise the image is read by the whole scale of its type, as 8-bit pictures are."""
    if format.range is None:
        return False
    if not raster.header.is_deep:
        return format.scales_8_bit
    if format.has_8_bit and raster.header.dtype.kind != "f":
        return not is_8_bit_copy(raster)
    return True


def gain(header: Header, bits: int | None) -> float:
    """What brings the values of a file that declares its depth to a depth of `bits`."""
    return (2**bits - 1) / (2**header.bits - 1) if bits and header.bits else 1.0


def full_scale(header: Header) -> float:
    """White, in a deep picture that uses all of its type or of its declared depth."""
    return 1.0 if header.dtype.kind == "f" else 2.0 ** (header.bits or 16) - 1


def is_8_bit_copy(raster: Raster) -> bool:
    """Whether it holds only the 256 levels of a picture, spread over its full scale."""

    def holds_only_those(values: NDArray[Any]) -> bool:
        levels = as_floats(values) * (255 / full_scale(raster.header))
        nearest = levels.round().clip(0, 255)
        return bool((np.abs(levels - nearest) <= 1e-3 * np.minimum(nearest, 1)).all())

    values = raster.values
    blocks = np.array_split(values, min(len(values), 1 + values.size // BLOCK_VALUES))
    return all(map(holds_only_those, [_thinned(values), *blocks]))


def limits(format: PixelFormat) -> Pairs:
    """What the images are known to span. A chosen window may be only a part of that."""
    black, white = np.array(format.range).T
    seen_black, _, seen_white = np.array(format.seen).T
    return np.stack([np.minimum(black, seen_black), np.maximum(white, seen_white)], 1)


def misfit(subject: str, own: Any, expected: Any, advice: str = "") -> RangeError:
    """The one message for values that do not fit. Both ranges have a pair for each channel."""
    advice = advice or (
        "Save the images in the same units, or give the values that are black and white in them as "
        "data.range."
    )
    return RangeError(
        f"The values of {subject} run from {in_words(own)}, which does not fit the range in use: "
        f"{in_words(expected)}. {advice}"
    )


def _whole_white(raster: Raster, format: PixelFormat, name: str) -> float:
    header, values = raster
    least, most = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
    if format.revision == 1:
        white = 1.0 if header.dtype.kind == "f" else 65535.0
        if least < 0 or most > white:
            raise BadImageError(f"Cannot read {name}: {outside(white)}.")
        return white
    white = full_scale(header)
    if header.fractions or math.isnan(least):
        return white
    if least >= 0 and most <= white:
        colours = values[..., : header.colours] if header.is_picture else values
        span = np.fmax.reduce(colours, None) - np.fmin.reduce(colours, None)
        if span >= LEAST_SHARE_OF_TYPE * white or is_8_bit_copy(raster):
            return white
    raise misfit(name, [(least, most)], [(0, 1 if format.keeps_depth else 255)])


def outside(white: float) -> str:
    return f"its values leave the range from 0 to {white:g}; give their own as data.range"


def _require_near(raster: Raster, format: PixelFormat, name: str) -> None:
    """Refuse an image that is far outside the range in half of its channels."""
    bands = source_bands(raster.header, format, name)
    sample = as_floats(_thinned(raster.values)[..., bands]).reshape(-1, len(bands))
    black, white = limits(format).T
    length, scale = white - black, gain(raster.header, format.bits)
    peak = scale * sample.max()
    if (
        peak > 1
        and (scale * sample.min() >= black - length).all()
        and (peak <= white + length).all()
    ):
        return  # Most images are plainly near, and need no sorting.
    sample[np.isin(sample, FILLS)] = np.nan
    ordered = np.sort(sample.T * scale)  # NaN comes last.
    last = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=1) - 1, 0)
    places = np.outer(last, [0, 0.75, 0.99, 1]).astype(int)
    least, quarter, hundredth, most = np.take_along_axis(ordered, places, 1).T
    is_out = quarter > white + QUARTER_MAY_PASS * length
    is_out |= hundredth > white + HUNDREDTH_MAY_PASS * length
    is_out |= (most < black - length) & (least < most)  # A flat image is a blank.
    if raster.header.dtype.kind == "f":
        are_fractions = (least >= 0) & (most <= 1) & (ordered % 1 > 0).any(1)
        is_out |= are_fractions & (np.array(format.seen)[:, 1] > ABOVE_FRACTIONS)
    if 2 * np.count_nonzero(is_out) >= len(bands):
        raise misfit(name, zip(least, most, strict=True), format.range)


def _thinned(values: NDArray[Any]) -> NDArray[Any]:
    # An odd step cannot fall in with a sensor's mosaic.
    step = math.isqrt(values.shape[0] * values.shape[1] // CHECKED_PIXELS) | 1
    return values[::step, ::step]
