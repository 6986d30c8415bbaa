"""Small data sets, decoded once in a process and then kept in memory."""

import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dcfast_loaders.dataset.split import Split
from dcfast_loaders.dataset.stores import Store
from dcfast_loaders.images.pixel_format import PixelFormat
from dcfast_loaders.images.raster import Pixels
from dcfast_loaders.system.errors import BadImageError
from dcfast_loaders.system.workers import default_workers, parallel_map

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A split is small if it is within both. Tiny ImageNet takes 1.2 GB and labelled STL-10 0.1 GB.
SMALL_IMAGE_PIXELS = 128 * 128
SMALL_SPLIT_BYTES = 2 * 2**30
IMAGES_PER_TASK = 256
# Decoding this many takes long enough to be worth a line in the log.
MANY_IMAGES = 10_000


def mean_pixels(split: Split) -> float:
    """The images' mean area, from every header: a few large ones can outweigh all the rest."""
    store, areas = split.store, split.store.areas
    missing = split.rows[areas[split.rows] < 0].tolist()
    areas[missing] = list(_in_workers(partial(_area, store), missing, default_workers()))
    return float(areas[split.rows].sum() / max(1, len(split)))


def is_small(split: Split) -> bool:
    def fits(area: float) -> bool:
        size = split.format.dtype.itemsize * split.channels * area * len(split)
        return area <= SMALL_IMAGE_PIXELS and size <= SMALL_SPLIT_BYTES

    # A few headers are enough to rule out a large set, which spares reading a million.
    areas = [height * width for height, width in split.probed_extents]
    return fits(sum(areas) / max(1, len(areas))) and fits(mean_pixels(split))


def load(split: Split, indices: NDArray[np.int64], workers: int) -> dict[int, Pixels]:
    """Return the readable images among `indices`, and name the others."""
    store = split.store
    known = store.decoded.setdefault(split.format, {})
    rows = split.rows[indices].tolist()
    missing = [row for row in rows if row not in known]
    if len(missing) >= MANY_IMAGES:
        logger.info("Decoding %s images into memory.", f"{len(missing):,}")
    images = _in_workers(partial(_pixels_or_fault, store, split.format), missing, workers)
    known.update(zip(missing, images, strict=True))
    found = {index: known[row] for index, row in zip(indices.tolist(), rows, strict=True)}
    split.report({index: fault for index, fault in found.items() if isinstance(fault, str)})
    return {index: image for index, image in found.items() if not isinstance(image, str)}


def as_tensor(images: Pixels) -> Tensor:
    """View one image or a stack of them with the channels before the height and width."""
    return torch.from_numpy(images).movedim(-1, -3)


def _in_workers(read: Callable[[int], T], rows: list[int], workers: int) -> Iterator[T]:
    # One worker is no faster than none, and a few images are not worth a fork.
    workers = min(workers, len(rows) // IMAGES_PER_TASK)
    return parallel_map(read, rows, workers if workers > 1 else 0, IMAGES_PER_TASK)


def _area(store: Store, row: int) -> int:
    try:
        return math.prod(store.extent(row))
    except BadImageError:
        return 0


def _pixels_or_fault(store: Store, format: PixelFormat, row: int) -> Pixels | str:
    try:
        return store.pixels(row, format)
    except BadImageError as error:
        return str(error)
