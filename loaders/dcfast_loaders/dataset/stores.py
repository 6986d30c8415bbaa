"""Where a split's images are kept."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.images import decode
from dcfast_loaders.images.pixel_format import ORDINARY, PixelFormat
from dcfast_loaders.images.raster import Header, Pixels, Raster
from dcfast_loaders.images.reduction import Reduction
from dcfast_loaders.images.scaling import to_pixels
from dcfast_loaders.system.errors import BadImageError
from dcfast_loaders.system.hashing import (
    HASH,
    UNREADABLE,
    Hashes,
    as_hashes,
    cached_hashes,
    content_hash,
    file_key,
)

Rows = NDArray[np.int64]

FORMAT_1_FILES = 64


class Names(Sequence[str]):
    """Paths in one buffer. Forked workers would each copy a list of a million strings."""

    def __init__(self, names: Iterable[str], prefix: str = "") -> None:
        self.joined = os.fsencode("\0".join([*names, ""]))
        self._ends = np.flatnonzero(np.frombuffer(self.joined, np.uint8) == 0)
        self.prefix = prefix

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: Any) -> Any:
        row = range(len(self._ends))[index]
        if isinstance(row, range):
            return [self[each] for each in row]
        start = self._ends.item(row - 1) + 1 if row else 0
        return self.prefix + os.fsdecode(self.joined[start : self._ends.item(row)])

    def __iter__(self) -> Iterator[str]:
        return map(self.prefix.__add__, self.relative())

    def endings(self) -> NDArray[np.bytes_]:
        """Each name's last three characters, in lower case."""
        letters = np.frombuffer(b"\0\0\0" + self.joined, np.uint8)
        return (np.stack([letters[self._ends + n] for n in range(3)], 1) | 0x20).view("S3")[:, 0]

    def relative(self) -> list[str]:
        """The names without their prefix."""
        return os.fsdecode(self.joined).split("\0")[:-1]


class Store(ABC):
    """Numbered images. Reading a bad one raises BadImageError."""

    names: Names
    holds_files = False
    """Whether each name is a file that another library could open."""

    @abstractmethod
    def pixels(self, row: int, format: PixelFormat) -> Pixels: ...

    def reduced(self, row: int, format: PixelFormat, reduction: Reduction) -> Pixels:
        """The pixels, at a smaller scale if the image is large."""
        return reduction.apply(self.pixels(row, format))

    @abstractmethod
    def extent(self, row: int) -> tuple[int, int]:
        """The two sides, in either order, found without decoding."""

    def header(self, row: int) -> Header:
        """How the image is stored, found without decoding."""
        return Header(*self.extent(row))

    def raster(self, row: int) -> Raster:
        """The image's own values, which a format is measured on."""
        return Raster.of(self.pixels(row, ORDINARY))

    def plain_jpeg(self, row: int) -> tuple[bytes, tuple[int, int]] | None:
        """The bytes, height and width of an image that any JPEG decoder may be given."""
        return None

    def hashes(self, rows: Rows) -> Hashes:
        """A hash of each image, wherever it is kept. A process finds each only once."""
        hashes, done = self._known_hashes
        if len(missing := np.unique(rows[~done[rows]])):
            hashes[missing], done[missing] = self._hash(missing), True
        return hashes[rows]

    @abstractmethod
    def format_1_digest(self) -> bytes:
        """What files of format 1 know these images by."""

    @abstractmethod
    def _hash(self, rows: Rows) -> Hashes: ...

    @cached_property
    def areas(self) -> NDArray[np.int64]:
        """Each image's area, or -1 until its header has been read."""
        return np.full(len(self.names), -1)

    @cached_property
    def decoded(self) -> dict[PixelFormat, dict[int, Pixels | str]]:
        """The images that are kept in memory, by row, or why each is bad."""
        return {}

    @cached_property
    def _known_hashes(self) -> tuple[Hashes, NDArray[np.bool_]]:
        return np.zeros(len(self.names), HASH), np.zeros(len(self.names), bool)


class FileStore(Store):
    """One file for each image."""

    holds_files = True

    def __init__(self, names: Names) -> None:
        self.names = names

    def encoded(self, row: int) -> bytes:
        return decode.read_file(self.names[row])

    def pixels(self, row: int, format: PixelFormat) -> Pixels:
        return decode.decode(self.encoded(row), self.names[row], format)

    def reduced(self, row: int, format: PixelFormat, reduction: Reduction) -> Pixels:
        return reduction.decode(self.encoded(row), self.names[row], format)

    def extent(self, row: int) -> tuple[int, int]:
        header = self.header(row)
        return header.height, header.width

    def header(self, row: int) -> Header:
        name = self.names[row]
        with decode.open_file(name) if self.holds_files else BytesIO(self.encoded(row)) as file:
            return decode.read_header(file, name)

    def raster(self, row: int) -> Raster:
        return decode.read_raster(self.encoded(row), self.names[row])

    def plain_jpeg(self, row: int) -> tuple[bytes, tuple[int, int]] | None:
        data = self.encoded(row)
        extent = decode.plain_jpeg_extent(data, self.names[row])
        return (data, extent) if extent else None

    def format_1_digest(self) -> bytes:
        digest = hashlib.sha256(self.names.joined)
        for row in spread(len(self.names), FORMAT_1_FILES):
            with suppress(BadImageError):
                digest.update(self.encoded(row))
        return digest.digest()

    def _hash(self, rows: Rows) -> Hashes:
        def compute(position: int) -> bytes:
            try:
                return content_hash(self.encoded(rows[position]))
            except BadImageError:
                return UNREADABLE.tobytes()

        prefix, names = self.names.prefix, np.array(self.names.relative(), object)[rows]
        keys = np.fromiter((file_key(prefix, name) for name in names), np.uint64, len(rows))
        return cached_hashes(Path(prefix or Path(names[0]).parent), keys, compute)


class ArrayStore(Store):
    """Images of one size that came decoded, as an array (n, 3, height, width)."""

    def __init__(self, names: Names, images: Pixels) -> None:
        self.names, self.images = names, images

    def pixels(self, row: int, format: PixelFormat) -> Pixels:
        image = self.images[row].transpose(1, 2, 0)
        if format.is_ordinary:
            return image.copy()
        return to_pixels(Raster.of(image), format, self.names[row])

    def extent(self, row: int) -> tuple[int, int]:
        return self.images.shape[2], self.images.shape[3]

    def format_1_digest(self) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(self.images).data).digest()

    def _hash(self, rows: Rows) -> Hashes:
        return as_hashes(content_hash(self.images[row].tobytes()) for row in rows)


class JoinedStore(Store):
    """Several stores, end to end."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self.names = Names(chain.from_iterable(store.names for store in stores))
        self.holds_files = all(store.holds_files for store in stores)
        self.starts = np.cumsum([0, *(len(store.names) for store in stores[:-1])])
        """The row of each store's first image."""
        self._stores = stores

    def pixels(self, row: int, format: PixelFormat) -> Pixels:
        store, row = self._find(row)
        return store.pixels(row, format)

    def reduced(self, row: int, format: PixelFormat, reduction: Reduction) -> Pixels:
        store, row = self._find(row)
        return store.reduced(row, format, reduction)

    def raster(self, row: int) -> Raster:
        store, row = self._find(row)
        return store.raster(row)

    def extent(self, row: int) -> tuple[int, int]:
        store, row = self._find(row)
        return store.extent(row)

    def header(self, row: int) -> Header:
        store, row = self._find(row)
        return store.header(row)

    def plain_jpeg(self, row: int) -> tuple[bytes, tuple[int, int]] | None:
        store, row = self._find(row)
        return store.plain_jpeg(row)

    def format_1_digest(self) -> bytes:
        return hashlib.sha256(b"".join(store.format_1_digest() for store in self._stores)).digest()

    def _hash(self, rows: Rows) -> Hashes:
        hashes, owners = np.zeros(len(rows), HASH), self.starts.searchsorted(rows, "right") - 1
        for owner, store in enumerate(self._stores):
            hashes[owners == owner] = store.hashes(rows[owners == owner] - self.starts[owner])
        return hashes

    def _find(self, row: int) -> tuple[Store, int]:
        owner = int(self.starts.searchsorted(row, "right")) - 1
        return self._stores[owner], int(row - self.starts[owner])


def spread(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced rows out of `count`."""
    return np.linspace(0, count - 1, min(count, most)).astype(int).tolist()
