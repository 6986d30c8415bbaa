"""Small data sets, decoded once in a process and then kept in memory."""

import logging
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dcfast_loaders.decode import Pixels
from dcfast_loaders.errors import BadImageError
from dcfast_loaders.split import Split
from dcfast_loaders.stores import Store
from dcfast_loaders.workers import parallel_map

logger = logging.getLogger(__name__)

# A split is small if it is within both. Tiny ImageNet takes 1.2 GB and labelled STL-10 0.1 GB.
SMALL_IMAGE_PIXELS = 128 * 128
SMALL_SPLIT_BYTES = 2 * 2**30
IMAGES_PER_TASK = 256
# Decoding this many takes long enough to be worth a line in the log.
MANY_IMAGES = 10_000

_decoded: WeakKeyDictionary[Store, dict[int, Pixels | str]] = WeakKeyDictionary()


def mean_pixels(split: Split) -> float:
    """Estimate an image's area from a few headers."""
    areas = [height * width for height, width in split.probe(split.store.extent)]
    return float(np.mean(areas)) if areas else 0.0


def is_small(split: Split) -> bool:
    area = mean_pixels(split)
    return area <= SMALL_IMAGE_PIXELS and 3 * area * len(split) <= SMALL_SPLIT_BYTES


def load(split: Split, indices: NDArray[np.int64], workers: int) -> dict[int, Pixels]:
    """Return the readable images among `indices`, and name the others."""
    store = split.store
    known = _decoded.setdefault(store, {})
    rows = split.rows[indices].tolist()
    missing = [row for row in rows if row not in known]
    if len(missing) >= MANY_IMAGES:
        logger.info("Decoding %s images into memory.", f"{len(missing):,}")
    # One worker is no faster than none, and a few images are not worth a fork.
    workers = min(workers, len(missing) // IMAGES_PER_TASK)
    read = partial(_pixels_or_fault, store)
    images = parallel_map(read, missing, workers if workers > 1 else 0, IMAGES_PER_TASK)
    known.update(zip(missing, images, strict=True))
    found = {index: known[row] for index, row in zip(indices.tolist(), rows, strict=True)}
    split.report({index: fault for index, fault in found.items() if isinstance(fault, str)})
    return {index: image for index, image in found.items() if not isinstance(image, str)}


def as_tensor(images: Pixels) -> Tensor:
    """View one image or a stack of them with the channels before the height and width."""
    return torch.from_numpy(images).movedim(-1, -3)


def _pixels_or_fault(store: Store, row: int) -> Pixels | str:
    try:
        return store.pixels(row)
    except BadImageError as error:
        return str(error)
