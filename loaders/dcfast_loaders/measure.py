"""Find a data set's bands and range of values from a sample of its images."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from dcfast_loaders.errors import BadImageError
from dcfast_loaders.pixel_format import PixelFormat
from dcfast_loaders.stores import spread

if TYPE_CHECKING:
    from dcfast_loaders.split import Split


def measure_format(
    split: "Split",
    *,
    bands: Sequence[int] | None = None,
    range: Sequence[float] | Sequence[Sequence[float]] | None = None,
) -> PixelFormat:
    """`range` is one pair of black and white, or one pair for each band in use."""
    samples = []
    for row in split.rows[spread(len(split), 64)].tolist():
        with suppress(BadImageError):
            if bands or split.store.names[row].lower().endswith((".tif", ".tiff")):
                values = split.store.values(row)
                samples.append(values.reshape(-1, values.shape[2]))
    if not samples or len({sample.shape[1] for sample in samples}) > 1:
        return PixelFormat()
    values = np.concatenate(samples)
    count, deep = values.shape[1], values.dtype != np.uint8
    if not (deep or bands or range or count not in (1, 3)):
        return PixelFormat()
    values = values[:, list(bands)] if bands else values.repeat(3 if count == 1 else 1, 1)
    channels, pairs = values.shape[1], None
    if range is not None:
        pairs = np.broadcast_to(np.array(range, float), (channels, 2)).tolist()
    elif deep:
        pairs = np.nanquantile(values, [0.0001, 0.9999], axis=0).T.tolist()
    return PixelFormat(
        channels, tuple(bands) if bands else None, pairs, count, not bands and count in (1, 3)
    )
