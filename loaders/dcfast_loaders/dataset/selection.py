"""Some rows of a store, and the samples of them that are looked at in place of all."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from dcfast_loaders.dataset.stores import Rows, Store, spread
from dcfast_loaders.dataset.value_range import ENOUGH_IMAGES
from dcfast_loaders.images.raster import Header, Raster
from dcfast_loaders.system.errors import BadImageError, MissingExtraError

T = TypeVar("T")

PROBED_IMAGES = 64
# Each kind of file that can be deep has a sample of its own, so a few among JPEGs are found.
DEEP_ENDINGS = (
    *((b"png",), (b"tif", b"iff"), (b"dcm", b"com")),
    *((b"pgm", b"ppm", b"pnm"), (b"npy",)),
)
JPEG_ENDINGS = (b"jpg", b"peg")
HEADERS_OF_DEEP_KINDS = 1024
OTHER_HEADERS = 256
# Decoding ends at whichever limit comes first. The second takes a few seconds.
MOST_IMAGES = 256
MOST_VALUES = 2**27


class SampledFile(NamedTuple):
    row: int
    header: Header
    weight: float
    """How many of the images it stands for."""


class Selection:
    """Images in a fixed order, before it is known how to read them."""

    def __init__(self, path: Path, store: Store, rows: Rows) -> None:
        self.path = path
        self.store = store
        self.rows = rows
        """Each sample's number in the store."""

    def __len__(self) -> int:
        return len(self.rows)

    def probe(self, ask: Callable[[int], T]) -> Iterator[T]:
        """Put a question about a row of the store to a few readable samples, evenly spaced."""
        for index in spread(len(self), PROBED_IMAGES):
            with suppress(BadImageError):
                yield ask(int(self.rows[index]))

    @cached_property
    def probed_extents(self) -> list[tuple[int, int]]:
        return list(self.probe(self.store.extent))

    @cached_property
    def probed_jpegs(self) -> list[bool]:
        """Whether each probed image is a plain JPEG."""
        return [bool(jpeg) for jpeg in self.probe(self.store.plain_jpeg)]

    @cached_property
    def sampled_files(self) -> list[SampledFile]:
        """The headers of a random sample. The same images in the same order give the same one."""
        # Even steps could fall in with a pattern in the names. RandomState's draws never change.
        rows = self.rows[np.random.RandomState(0).permutation(len(self))]
        endings, kinds = self.store.names.endings()[rows], np.zeros(len(rows), np.int8)
        for kind, own in enumerate(DEEP_ENDINGS, 1):
            kinds[np.isin(endings, own)] = kind
        weights: dict[int, float] = {}
        for kind in np.flatnonzero(np.bincount(kinds)).tolist():
            places = np.flatnonzero(kinds == kind)
            chosen = places[: HEADERS_OF_DEEP_KINDS if kind else OTHER_HEADERS].tolist()
            weights |= dict.fromkeys(chosen, len(places) / len(chosen))
        files, unreadable = [], 0.0
        for place, weight in sorted(weights.items()):
            row = int(rows[place])
            try:
                files.append(SampledFile(row, self.store.header(row), weight))
            except MissingExtraError:
                unreadable += weight
                if self.is_many(unreadable):
                    raise
            except BadImageError:
                pass
        return files

    def rasters(
        self, files: list[SampledFile], most: int = MOST_IMAGES
    ) -> Iterator[tuple[str, Raster]]:
        """The names and values of the first readable `files`."""
        values = 0
        for count, file in enumerate(files[:most]):
            if values > MOST_VALUES and count >= ENOUGH_IMAGES:
                return
            with suppress(BadImageError):
                raster = self.store.raster(file.row)
                values += raster.values.size
                yield self.store.names[file.row], raster

    def has_deep(self) -> bool:
        """Whether any image is deep. Where the sample holds none, all but JPEGs are opened."""
        if any(file.header.is_deep for file in self.sampled_files):
            return True
        rows = self.rows[~np.isin(self.store.names.endings()[self.rows], JPEG_ENDINGS)]
        for row in np.setdiff1d(rows, [file.row for file in self.sampled_files]).tolist():
            with suppress(BadImageError):
                if self.store.header(row).is_deep:
                    return True
        return False

    def is_many(self, count: float) -> bool:
        """Whether so many files are no strays, which could be left out as bad images are."""
        return count > min(max(10, len(self) // 100), len(self) // 4, 1000)
