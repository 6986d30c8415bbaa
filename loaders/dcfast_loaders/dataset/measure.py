"""Find a data set's bands and range of values from a sample of its images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dcfast_loaders.dataset import depth
from dcfast_loaders.dataset.selection import SampledFile, Selection
from dcfast_loaders.images.pixel_format import MAX_CHANNELS, ORDINARY, PixelFormat
from dcfast_loaders.images.raster import Header, Raster
from dcfast_loaders.images.scaling import count_bands
from dcfast_loaders.system.errors import DataError

ALPHA_IMAGES = 16
PICTURE = 0
"""Stands for the band count of a gray or RGB file, since those may be mixed."""


def measure_format(
    split: Selection,
    *,
    bands: Sequence[int] | None = None,
    range: Sequence[float] | Sequence[Sequence[float]] | None = None,
    file_bands: int | None = None,
    revision: int = ORDINARY.revision,
) -> PixelFormat:
    """The format that suits a split. The same images in the same order give the same one.

    `bands` counts from 0. `range` is one pair of black and white, or one for each band in use.
    `file_bands` and `revision` are an encoder's. The first settles that the last of so many bands
    is no transparency.
    """
    if not (files := split.sampled_files):
        return PixelFormat(revision=revision)  # Reading will name each of them.
    format = _find_bands(split, files, tuple(bands) if bands else None, file_bands)
    format = replace(format, revision=revision)
    if range is not None and len(range):
        return depth.with_chosen_range(split, format, _given(range, format.channels))
    return depth.with_measured_range(split, format)


def _find_bands(
    split: Selection, files: list[SampledFile], bands: tuple[int, ...] | None, known: int | None
) -> PixelFormat:
    unsure = [file for file in files if file.header.extra in ("alpha or band", "padding or band")]
    votes = [_extra_is_band(raster) for _, raster in split.rasters(unsure, ALPHA_IMAGES)]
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
    is_mixed = split.is_many(counts.total() - agreeing)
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
    split: Selection, bands: tuple[int, ...], headers: list[Header], file_bands: int | None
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
