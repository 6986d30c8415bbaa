"""The range of a set of deep images, and whether other images fit it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dcfast_loaders.dataset.selection import Selection
from dcfast_loaders.dataset.value_range import (
    ENOUGH_IMAGES,
    Levels,
    black_and_white,
    levels_of,
    with_headroom,
)
from dcfast_loaders.images import scaling
from dcfast_loaders.images.pixel_format import PixelFormat
from dcfast_loaders.images.raster import WORD, Header, Raster
from dcfast_loaders.system.errors import BadImageError, DataError

Range = tuple[tuple[float, float], ...]

# Images are dark if they stay below this share of white. Floats from 0 to 1 then get a range.
DARK = 1 / 8
# The bulk of a new image may pass white by this share of the range.
BULK_MAY_PASS = 1 / 2


class Measured(NamedTuple):
    """One sampled image."""

    name: str
    header: Header
    levels: list[Levels | None]
    """For each channel. None where it holds no data."""
    is_8_bit_copy: bool

    @classmethod
    def of(cls, name: str, raster: Raster, format: PixelFormat) -> "Measured":
        bands = scaling.source_bands(raster.header, format, name)
        found = {band: levels_of(raster.values[..., band]) for band in set(bands)}
        levels = [found[band] for band in bands]
        return cls(name, raster.header, levels, scaling.is_8_bit_copy(raster))

    @property
    def peak(self) -> float:
        return max((levels.bright for levels in self.levels if levels), default=0)

    def in_bits(self, bits: int | None) -> list[Levels | None]:
        gain = scaling.gain(self.header, bits)
        return [levels and levels.times(gain) for levels in self.levels]


def with_chosen_range(split: Selection, format: PixelFormat, chosen: Range) -> PixelFormat:
    if format.revision == 1:
        has_deep = any(file.header.is_deep for file in split.sampled_files)
        return replace(format, range=chosen, range_is_chosen=True, scales_8_bit=not has_deep)
    format = replace(format, range=chosen, range_is_chosen=True)
    if not split.has_deep():
        return replace(format, scales_8_bit=True)
    return _with_depth(format, split, _measure_deep(split, format))


def with_measured_range(split: Selection, format: PixelFormat) -> PixelFormat:
    images, has_8_bit = _measure_deep(split, format), _has_8_bit(split)
    is_new = format.revision > 1
    if all(image.is_8_bit_copy for image in images) and (is_new or has_8_bit):
        return format
    if is_new and has_8_bit:  # These are read as their originals are.
        images = [
            each for each in images if each.header.dtype.kind == "f" or not each.is_8_bit_copy
        ]
    _require_one_unit(images)
    bits = _common_bits(images) if is_new else None
    channels = _by_channel(images, bits)
    if not any(channels):
        return format
    measured = _range_of(channels, format)
    if all(image.header.fractions for image in images) and np.max(measured) > DARK:
        return replace(format, keeps_depth=is_new)
    if not is_new:
        return replace(format, range=measured)
    # Beside 8-bit pictures, deep ones that use their whole scale must be as bright as those.
    full = max(scaling.full_scale(image.header) for image in images)
    black, white = np.min(measured), np.max(measured)
    fills_scale = (
        black >= 0 and white <= full and white - black >= scaling.LEAST_SHARE_OF_TYPE * full
    )
    if has_8_bit and fills_scale:
        measured = ((0.0, full),) * format.channels
    return _with_depth(replace(format, range=measured), split, images)


def require_fit(split: Selection, format: PixelFormat) -> None:
    """Raise RangeError if a sample of these images does not suit the format.

    Reading checks every image, but lets outliers pass. Here, half of the images decide.
    """
    if format.range is None and format.revision == 1:
        return
    files = split.sampled_files
    deep = [file for file in files if file.header.is_deep]
    if deep and format.scales_8_bit:
        for image in _measure_deep(split, format)[:1]:
            raise scaling.misfit(image.name, _extremes([image], None), format.range)
    takes_8_bit = format.has_8_bit or not (format.range and format.keeps_depth)
    if not takes_8_bit and files and 2 * len(deep) <= len(files):
        advice = (
            "That is for deep images, so give the original files. If these were scaled to 8 bits "
            "by that range, give data.range=0,255."
        )
        subject = f"the 8-bit images in {split.path}"
        raise scaling.misfit(subject, [(0, 255)], format.range, advice)
    images = []
    for name, raster in split.rasters(deep):
        with suppress(BadImageError):
            scaling.range_for(raster, format, name)
            if format.seen and scaling.uses_range(raster, format):
                images.append(Measured.of(name, raster, format))
    if not images:
        return
    lost = [image for image in images if _is_lost(image, format)]
    if 2 * len(lost) >= len(images):
        others = f" and others in {split.path}" * (len(lost) > 1)
        raise scaling.misfit(lost[0].name + others, _extremes(lost, format.bits), format.range)
    if _are_all_dimmer(images, format):
        subject = f"the images in {split.path}"
        raise scaling.misfit(subject, _extremes(images, format.bits), format.range)


def _is_lost(image: Measured, format: PixelFormat) -> bool:
    """Whether half of its channels would be mostly white, or wholly black."""
    verdicts = []
    for levels, (black, white) in zip(
        image.in_bits(format.bits), scaling.limits(format), strict=True
    ):
        if levels is None or levels.is_blank:
            continue
        ceiling = white + BULK_MAY_PASS * (white - black)
        # Where black is near 0, an image below it is merely dark.
        floor = 0 if 0 < black < DARK * white else black
        is_black = levels.least < levels.most < floor
        verdicts.append(levels.median > white or levels.high > ceiling or is_black)
    return any(verdicts) and 2 * sum(verdicts) >= len(verdicts)


def _are_all_dimmer(images: list[Measured], format: PixelFormat) -> bool:
    """A few images may be dark. Many that are darker than any measured one have fewer bits."""
    channels = _by_channel(images, format.bits)
    if min(map(len, channels)) < ENOUGH_IMAGES:
        return False
    peaks = np.array([max(levels.bright for levels in own) for own in channels])
    _, dimmest, white = np.array(format.seen).T
    return bool(((peaks > 0) & (peaks < np.minimum(DARK * white, dimmest / 2))).all())


def _measure_deep(split: Selection, format: PixelFormat) -> list[Measured]:
    images = []
    for name, raster in split.rasters(
        [file for file in split.sampled_files if file.header.is_deep]
    ):
        with suppress(BadImageError):
            images.append(Measured.of(name, raster, format))
    return images


def _has_8_bit(split: Selection) -> bool:
    return not all(file.header.is_deep for file in split.sampled_files)


def _with_depth(format: PixelFormat, split: Selection, images: list[Measured]) -> PixelFormat:
    bits = _common_bits(images)
    format = replace(format, keeps_depth=True, bits=bits, has_8_bit=_has_8_bit(split))
    channels = _by_channel(images, bits)
    if not any(channels):
        return format
    seen = []
    for own, (black, white) in zip(channels, _range_of(channels, format), strict=True):
        dimmest = min((levels.bright for levels in own if not levels.is_blank), default=black)
        seen.append((black, dimmest, white))
    return replace(format, seen=tuple(seen))


def _common_bits(images: list[Measured]) -> int | None:
    """The depth to which files that declare theirs are scaled. None leaves them alone."""
    peaks: dict[int, float] = {}
    for image in images:
        # A file that declares nothing shows that it has 16 bits only by using them.
        is_full = image.header.dtype == WORD and image.peak >= 2**14
        if bits := image.header.bits or (16 if is_full else None):
            peaks[bits] = max(peaks.get(bits, 0), image.peak)
    if not peaks:
        return None
    *others, deepest = sorted(peaks)
    # Converters declare 16 bits and keep the values, which then all fit in the others' depth.
    is_nominal = deepest == 16 and others and peaks[16] < 2 ** others[-1]
    return None if is_nominal else deepest


def _by_channel(images: list[Measured], bits: int | None) -> list[list[Levels]]:
    rows = [image.in_bits(bits) for image in images]
    return [[levels for levels in column if levels] for column in zip(*rows, strict=True)]


def _range_of(channels: list[list[Levels]], format: PixelFormat) -> Range:
    pairs = [black_and_white(own) for own in channels]
    if format.revision > 1:
        pairs = [with_headroom(own, *pair) for own, pair in zip(channels, pairs, strict=True)]
    black, white = min(pair[0] for pair in pairs), max(pair[1] for pair in pairs)
    # One range keeps colours true. It is not worth more than half of any band's contrast.
    if format.is_rgb and all(2 * (high - low) >= white - black for low, high in pairs):
        return ((black, white),) * 3
    return tuple(pairs)


def _extremes(images: list[Measured], bits: int | None) -> Sequence[tuple[float, float]]:
    channels = [own for own in _by_channel(images, bits) if own]
    return [(min(each.least for each in own), max(each.most for each in own)) for own in channels]


def _require_one_unit(images: list[Measured]) -> None:
    scales: dict[str, str] = {}
    for image in images:
        top = max((levels.most for levels in image.levels if levels), default=0)
        is_float = image.header.dtype.kind == "f"
        if 0 < top <= 1 if is_float else top > 255:
            scales.setdefault("fractions" if is_float else "counts", image.name)
    if len(scales) > 1:
        raise DataError(
            f"No one range suits {scales['fractions']}, which holds floats from 0 to 1, and "
            f"{scales['counts']}, which holds whole numbers. Save them in the same units."
        )
