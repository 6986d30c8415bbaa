"""Keeping the sides of a split apart: joining further images, and finding those on both."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import JoinedStore
from dcfast_loaders.sources.files import report_left_out
from dcfast_loaders.system.errors import DataError
from dcfast_loaders.system.hashing import UNREADABLE

logger = logging.getLogger(__name__)


def join_unlabelled(data: Dataset, others: Sequence[Split]) -> Dataset:
    """Add images to pre-training alone, except those that the data set already has.

    Images are compared by content, so no link to a validation image gets in, and no copy of one.
    """
    splits = [data.train]
    for other in others:
        seen = np.concatenate([split.hashes for split in splits])
        other = without(other, np.isin(other.hashes, seen), "they already pre-train", logging.INFO)
        if data.val:
            other = without(other, _among(other, data.val), "they are validation images")
        splits.append(other)
    if not any(splits[1:]):
        return data
    store = JoinedStore([split.store for split in splits])
    rows = np.concatenate([s.rows + start for s, start in zip(splits, store.starts, strict=True)])
    labels = data.train.labels
    if labels is not None:
        labels = np.pad(labels, (0, len(rows) - len(labels)), constant_values=-1)
    return replace(data, train=Split(data.train.path, store, labels, rows, data.train.given_format))


def check_overlap(data: Dataset) -> None:
    """Refuse a file that links put on both sides of the split, and count mere copies."""
    train, val = data.train, data.val
    hashes = train.hashes
    if not val or not (shared := np.isin(val.hashes, hashes) & (val.hashes != UNREADABLE)).any():
        return
    copies = val.subset(np.flatnonzero(shared))
    originals = train.subset(np.flatnonzero(np.isin(hashes, copies.hashes)))
    files = {os.path.realpath(name): name for name in originals.names}
    for name in copies.names:
        if twin := files.get(os.path.realpath(name)):
            raise DataError(
                f"{twin} and {name} are one file, which lies on both sides of the split. "
                "Remove it from one."
            )
    logger.warning(
        "The training images include exact copies of %s of the %s validation images, such as %s.",
        *(f"{len(copies):,}", f"{len(val):,}", copies.names[0]),
    )


def _among(split: Split, val: Split) -> NDArray[np.bool_]:
    found = np.isin(split.hashes, val.hashes)
    if not val.store.holds_files:
        # The earliest packs kept no hash of a file that they converted, but they kept its path.
        paths = set(map(os.path.abspath, val.names))
        found |= np.array([path in paths for path in map(os.path.abspath, split.names)], bool)
    return found


def without(
    split: Split, dropped: NDArray[np.bool_], reason: str, level: int = logging.WARNING
) -> Split:
    if not dropped.any():
        return split
    report_left_out(int(dropped.sum()), split.names[dropped.argmax()], reason, level)
    return split.subset(np.flatnonzero(~dropped))
