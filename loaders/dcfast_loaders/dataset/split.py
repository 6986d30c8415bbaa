"""A data set and its splits."""

import hashlib
import logging
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from dcfast_loaders.dataset.depth import require_fit
from dcfast_loaders.dataset.measure import measure_format
from dcfast_loaders.dataset.selection import Selection
from dcfast_loaders.dataset.stores import Names, Store
from dcfast_loaders.images.pixel_format import PixelFormat
from dcfast_loaders.images.raster import Pixels
from dcfast_loaders.images.reduction import Reduction
from dcfast_loaders.system.errors import DataError
from dcfast_loaders.system.hashing import Hashes

logger = logging.getLogger(__name__)


@dataclass
class _SharedFormat:
    """The format of a split, its subsets and its validation split, measured at its first use."""

    images: Selection
    given: PixelFormat | None

    @cached_property
    def value(self) -> PixelFormat:
        return self.given or measure_format(self.images)


class Split(Selection):
    """Images in a fixed order. A label of -1 means none, and `labels` is None if all have none."""

    def __init__(
        self,
        path: Path,
        store: Store,
        labels: ArrayLike | None = None,
        rows: NDArray[np.int64] | None = None,
        format: PixelFormat | None = None,
    ) -> None:
        super().__init__(path, store, np.arange(len(store.names)) if rows is None else rows)
        self.labels = None if labels is None else np.asarray(labels, np.int64)
        self._named: set[int] = set()
        self._format = _SharedFormat(Selection(path, store, self.rows), format)

    @property
    def format(self) -> PixelFormat:
        """How files become pixels. Unless one was given, it is measured on the training images."""
        return self._format.value

    @property
    def given_format(self) -> PixelFormat | None:
        """The format, unless it is left to be measured."""
        return self._format.given

    @property
    def channels(self) -> int:
        return self.format.channels

    def with_format(self, format: PixelFormat) -> "Split":
        """The same samples, read in this format."""
        split = copy(self)
        split._format = replace(self._format, given=format)
        return split

    @cached_property
    def names(self) -> Names:
        """Each sample's path."""
        if self._is_whole():
            return self.store.names
        return Names(self.store.names[row] for row in self.rows.tolist())

    @property
    def hashes(self) -> Hashes:
        """A hash of each sample's content."""
        return self.store.hashes(self.rows)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any sample's content and with their order, but not with where they lie."""
        return hashlib.sha256(self.hashes.tobytes()).hexdigest()

    @cached_property
    def format_1_fingerprint(self) -> str:
        """What files of format 1 hold in its place. It covers the names and only 64 images."""
        digest = self.store.format_1_digest()
        if self._is_whole():
            return digest.hex()
        return hashlib.sha256(digest + self.rows.astype("<i8").tobytes()).hexdigest()

    def subset(self, indices: ArrayLike) -> "Split":
        """The samples at these positions, in this order."""
        chosen = np.asarray(indices)
        chosen = chosen if chosen.size else chosen.astype(np.int64)
        labels = None if self.labels is None else self.labels[chosen]
        subset = Split(self.path, self.store, labels, self.rows[chosen])
        subset._named, subset._format = self._named, self._format
        return subset

    def sample(self, most: int) -> "Split":
        """At most so many samples, in their order. They are drawn at random, but always alike."""
        return self.subset(np.sort(np.random.RandomState(0).permutation(len(self))[:most]))

    def read(self, index: int, reduction: Reduction | None = None) -> torch.Tensor:
        """One sample as an upright tensor (channels, height, width) of the format's `dtype`."""
        return torch.from_numpy(self.pixels(index, reduction)).permute(2, 0, 1)

    def pixels(self, index: int, reduction: Reduction | None = None) -> Pixels:
        """The same as an array (height, width, channels)."""
        store, row, format = self.store, int(self.rows[index]), self.format
        return store.reduced(row, format, reduction) if reduction else store.pixels(row, format)

    def check_fit(self) -> None:
        """Raise a DataError that names both ranges, unless a sample of the images fits the format.

        Reading refuses any one image that is far out. This is stricter, and is for new images.
        """
        require_fit(self, self.format)

    def report(self, faults: Mapping[int, str]) -> None:
        """Name each bad sample once, and stop when there are too many to be accidents."""
        total = len(self.store.names)
        limit = min(max(10, total // 100), total // 2, 1000)
        for index, message in faults.items():
            if (row := int(self.rows[index])) not in self._named:
                self._named.add(row)
                logger.warning("%s It is left out.", message)
            if len(self._named) > limit:
                raise DataError(
                    f"Too many of the {total:,} images in {self.path} are bad: the limit is "
                    f"{limit:,}. Repair or remove them. {message}"
                )

    def _is_whole(self) -> bool:
        return np.array_equal(self.rows, np.arange(len(self.store.names)))


@dataclass(frozen=True)
class Dataset:
    """`classes` names the labels, and is empty where there are none."""

    train: Split
    val: Split | None
    classes: tuple[str, ...]

    def __post_init__(self) -> None:
        # Brightness means the same on both sides only if both have the training images' range.
        if self.val is not None and self.val.given_format is None:
            self.val._format = self.train._format

    def with_format(self, format: PixelFormat) -> "Dataset":
        """The same samples, read in this format."""
        val = None if self.val is None else self.val.with_format(format)
        return replace(self, train=self.train.with_format(format), val=val)

    @cached_property
    def labelled(self) -> Split | None:
        """The training images that have a label. The others' is -1, and they only pre-train."""
        labels = self.train.labels
        if labels is None or (labels < 0).all():
            return None
        return self.train if labels.min() >= 0 else self.train.subset(np.flatnonzero(labels >= 0))
