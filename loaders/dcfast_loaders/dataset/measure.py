"""Find a data set's bands and range of values from a sample of its images."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dcfast_loaders.dataset.value_range import ENOUGH_IMAGES, Levels, black_and_white, levels_of
from dcfast_loaders.images.pixel_format import MAX_CHANNELS, ORDINARY, PixelFormat
from dcfast_loaders.images.raster import Header, Raster, count_bands, source_bands
from dcfast_loaders.system.errors import BadImageError, DataError, MissingExtraError

if TYPE_CHECKING:
    from dcfast_loaders.dataset.split import Split

# Each kind of file that can be deep has a sample of its own, so a few among JPEGs are found.
DEEP_ENDINGS = ((b"png",), (b"tif", b"iff"), (b"dcm", b"com"), (b"pgm", b"ppm", b"pnm"))
HEADERS_OF_DEEP_KINDS = 1024
OTHER_HEADERS = 256
# Decoding ends at whichever limit comes first. The second takes a few seconds.
MOST_IMAGES = 256
MOST_VALUES = 2**27
ALPHA_IMAGES = 16
# Floats from 0 to 1 in a program's arrays keep that range unless they are all darker than this.
DIMMEST_PICTURE = 1 / 8
PICTURE = 0
"""Stands for the band count of a gray or RGB file, since those may be mixed."""


class SampledFile(NamedTuple):
    row: int
    header: Header
    weight: float
    """How many of the split's images it stands for."""


def measure_format(
    split: "Split",
    *,
    bands: Sequence[int] | None = None,
    range: Sequence[float] | Sequence[Sequence[float]] | None = None,
    file_bands: int | None = None,
) -> PixelFormat:
    """The format that suits a split. The same images in the same order give the same one.

    `bands` counts from 0. `range` is one pair of black and white, or one for each band in use.
    `file_bands` is an encoder's. It settles that the last of so many bands is no transparency.
    """
    if not (files := _sample_headers(split)):
        return ORDINARY  # Reading will name each of them.
    format = _find_bands(split, files, tuple(bands) if bands else None, file_bands)
    deep = [file for file in files if file.header.is_deep]
    if range is not None and len(range):
        return replace(format, range=_given(range, format.channels), scales_8_bit=not deep)
    measured = _measure_range(split, deep, format)
    are_pictures = all(file.header.fractions for file in deep)
    if measured and are_pictures and np.max(measured) > DIMMEST_PICTURE:
        return format
    return replace(format, range=measured)


def _sample_headers(split: "Split") -> list[SampledFile]:
    # Even steps could fall in with a pattern in the names. RandomState's draws never change.
    rows = split.rows[np.random.RandomState(0).permutation(len(split))]
    endings, kinds = split.store.names.endings()[rows], np.zeros(len(rows), np.int8)
    for kind, own in enumerate(DEEP_ENDINGS, 1):
        kinds[np.isin(endings, own)] = kind
    weights: dict[int, float] = {}
    for kind in np.flatnonzero(np.bincount(kinds)).tolist():
        places = np.flatnonzero(kinds == kind)
        chosen = places[: HEADERS_OF_DEEP_KINDS if kind else OTHER_HEADERS].tolist()
        weights |= dict.fromkeys(chosen, len(places) / len(chosen))
    files, unreadable = [], 0.0
    for place, weight in sorted(weights.items()):
        try:
            files.append(SampledFile(row := int(rows[place]), split.store.header(row), weight))
        except MissingExtraError:
            if _is_many(unreadable := unreadable + weight, len(split)):
                raise
        except BadImageError:
            pass
    return files


def _is_many(count: float, total: int) -> bool:
    """Whether so many files are no strays, which could be left out as bad images are."""
    return count > min(max(10, total // 100), total // 4, 1000)


def _rasters(split: "Split", files: list[SampledFile], most: int) -> Iterator[tuple[str, Raster]]:
    values = 0
    for count, file in enumerate(files[:most]):
        if values > MOST_VALUES and count >= ENOUGH_IMAGES:
            return
        with suppress(BadImageError):
            raster = split.store.raster(file.row)
            values += raster.values.size
            yield split.store.names[file.row], raster


def _find_bands(
    split: "Split", files: list[SampledFile], bands: tuple[int, ...] | None, known: int | None
) -> PixelFormat:
    unsure = [file for file in files if file.header.extra in ("alpha or band", "padding or band")]
    votes = [_extra_is_band(raster) for _, raster in _rasters(split, unsure, ALPHA_IMAGES)]
    of_bands = {file.row for file in unsure} if sum(votes) > 0 else set()
    of_bands |= {file.row for file in unsure if file.header.bands == known}
    counts, examples = Counter[int](), dict[int, SampledFile]()
    for file in files:
        is_picture = file.header.is_picture and file.row not in of_bands
        count = PICTURE if is_picture else file.header.bands
        counts[count] += file.weight  # type: ignore[assignment]
        examples.setdefault(count, file)
    if 0 < counts[3] <= counts[PICTURE]:  # Not every writer marks three bands as RGB.
        counts[PICTURE] += counts.pop(3)
    (count, agreeing), *others = counts.most_common()
    is_mixed = _is_many(counts.total() - agreeing, len(split))
    if bands:
        headers = [file.header for file in files] if count == PICTURE or is_mixed else []
        file_bands = None if headers else count
        return _chosen(split, bands, headers or [examples[count].header], file_bands)
    if is_mixed:
        first, second = (
            f"{split.store.names[examples[own].row]} "
            + (f"has {count_bands(own)}" if own else "is gray or RGB")
            for own in (count, others[0][0])
        )
        raise DataError(
            f"The images in {split.path} differ in their bands: {first}, and {second}. "
            "Keep one kind, or name the bands that all have in data.bands."
        )
    if count > MAX_CHANNELS:
        raise DataError(
            f"The images in {split.path} have {count} bands, and at most {MAX_CHANNELS} can be "
            f"used. Name those in data.bands, counting from 0."
        )
    return ORDINARY if count == PICTURE else PixelFormat(count, file_bands=count, rgb=False)


def _extra_is_band(raster: Raster) -> int:
    """1 if the last band looks like a measurement, -1 if like transparency, or else 0."""
    values = np.nan_to_num(raster.values)
    if not values.any():  # A tile outside the scene says nothing.
        return 0
    last = values[..., -1]
    if (last == last.flat[0]).all():
        return -1 if last.flat[0] or not raster.header.is_deep else 0
    if raster.header.extra == "padding or band":
        return 1
    # A cut-out is opaque or clear, except along its edges.
    opaque = np.count_nonzero(last == raster.opaque)
    return -1 if 2 * opaque > np.count_nonzero(last) else 1


def _chosen(
    split: "Split", bands: tuple[int, ...], headers: list[Header], file_bands: int | None
) -> PixelFormat:
    most = max(header.bands for header in headers)
    if len(bands) > MAX_CHANNELS:
        raise DataError(f"data.bands names {len(bands)} bands, but the limit is {MAX_CHANNELS}.")
    if wrong := [band for band in bands if not 0 <= band < most]:
        raise DataError(
            f"data.bands names band {wrong[0]}, but the images in {split.path} have "
            f"{count_bands(most)}, counted from 0."
        )
    in_colour = bands == (0, 1, 2) and all(header.rgb or header.bands == 1 for header in headers)
    is_gray = len(bands) == 3 and len(set(bands)) == 1
    return PixelFormat(len(bands), bands, file_bands=file_bands, rgb=in_colour or is_gray)


def _given(given: Sequence[Any], channels: int) -> tuple[tuple[float, float], ...]:
    try:
        pairs = np.broadcast_to(np.array(given, float).reshape(-1, 2), (channels, 2))
    except (ValueError, TypeError):
        raise DataError(
            "data.range must be one pair of black and white, or one pair for each of the "
            f"{channels} channels in use."
        ) from None
    if not (np.isfinite(pairs).all() and (pairs[:, 0] < pairs[:, 1]).all()):
        raise DataError("In data.range, each black must be a finite number below its white.")
    return tuple(map(tuple, pairs.tolist()))


def _measure_range(
    split: "Split", files: list[SampledFile], format: PixelFormat
) -> tuple[tuple[float, float], ...] | None:
    channels: list[list[Levels]] = [[] for _ in range(format.channels)]
    scales: dict[str, str] = {}
    for name, raster in _rasters(split, files, MOST_IMAGES):
        with suppress(BadImageError):
            bands = source_bands(raster.header, format, name)
            found = {band: levels_of(raster.values[..., band]) for band in set(bands)}
            for own, band in zip(channels, bands, strict=True):
                own.extend(filter(None, [found[band]]))
            top = max((levels.most for levels in found.values() if levels), default=0)
            is_float = raster.header.dtype.kind == "f"
            if 0 < top <= 1 if is_float else top > 255:
                scales.setdefault("fractions" if is_float else "counts", name)
    if len(scales) > 1:
        raise DataError(
            f"No one range suits {scales['fractions']}, which holds floats from 0 to 1, and "
            f"{scales['counts']}, which holds whole numbers. Save them in the same units."
        )
    if not any(channels):
        return None
    pairs = [black_and_white(own) for own in channels]
    black, white = min(pair[0] for pair in pairs), max(pair[1] for pair in pairs)
    # One range keeps colours true. It is not worth more than one bit of any band.
    if format.is_rgb and all(2 * (high - low) >= white - black for low, high in pairs):
        return ((black, white),) * 3
    return tuple(pairs)
