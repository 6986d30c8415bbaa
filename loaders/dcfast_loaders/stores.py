"""Where a split's images are kept."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dcfast_loaders import decode
from dcfast_loaders.decode import Pixels
from dcfast_loaders.errors import BadImageError

# Hashing every file would take as long as an epoch, so a fingerprint reads this many.
FINGERPRINT_FILES = 64


class Names(Sequence[str]):
    """Paths in one buffer. Forked workers would each copy a list of a million strings."""

    def __init__(self, names: Iterable[str], prefix: str = "") -> None:
        self.joined = os.fsencode("\0".join([*names, ""]))
        self._ends = np.flatnonzero(np.frombuffer(self.joined, np.uint8) == 0)
        self._prefix = prefix

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: Any) -> Any:
        row = range(len(self))[index]
        if isinstance(row, range):
            return [self[each] for each in row]
        name = os.fsdecode(self.joined[self._ends[row - 1] + 1 if row else 0 : self._ends[row]])
        return self._prefix + name


class Store(ABC):
    """Numbered images. Reading a bad one raises BadImageError."""

    names: Names

    @abstractmethod
    def pixels(self, row: int) -> Pixels: ...

    @abstractmethod
    def extent(self, row: int) -> tuple[int, int]:
        """The two sides, in either order, found without decoding."""

    @abstractmethod
    def digest(self) -> bytes:
        """A hash of the images and their order, wherever they are kept."""

    def plain_jpeg(self, row: int) -> tuple[bytes, tuple[int, int]] | None:
        """The bytes, height and width of an image that any JPEG decoder may be given."""
        return None


class FileStore(Store):
    """One file for each image."""

    def __init__(self, names: Names) -> None:
        self.names = names

    def encoded(self, row: int) -> bytes:
        return decode.read_file(self.names[row])

    def pixels(self, row: int) -> Pixels:
        return decode.decode(self.encoded(row), self.names[row])

    def extent(self, row: int) -> tuple[int, int]:
        return decode.header_extent(self.encoded(row), self.names[row])

    def plain_jpeg(self, row: int) -> tuple[bytes, tuple[int, int]] | None:
        data = self.encoded(row)
        extent = decode.plain_jpeg_extent(data, self.names[row])
        return (data, extent) if extent else None

    def digest(self) -> bytes:
        digest = hashlib.sha256(self.names.joined)
        for row in spread(len(self.names), FINGERPRINT_FILES):
            with suppress(BadImageError):
                digest.update(self.encoded(row))
        return digest.digest()


class ArrayStore(Store):
    """Images of one size that came decoded, as an array (n, 3, height, width)."""

    def __init__(self, names: Names, images: Pixels) -> None:
        self.names, self.images = names, images

    def pixels(self, row: int) -> Pixels:
        return self.images[row].transpose(1, 2, 0).copy()

    def extent(self, row: int) -> tuple[int, int]:
        return self.images.shape[2], self.images.shape[3]

    def digest(self) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(self.images).data).digest()


class JoinedStore(Store):
    """Several stores, end to end."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self.names = Names(name for store in stores for name in store.names)
        self._stores = stores

    def pixels(self, row: int) -> Pixels:
        store, row = self._find(row)
        return store.pixels(row)

    def extent(self, row: int) -> tuple[int, int]:
        store, row = self._find(row)
        return store.extent(row)

    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(store.digest() for store in self._stores)).digest()

    def _find(self, row: int) -> tuple[Store, int]:
        for store in self._stores:
            if row < len(store.names):
                return store, row
            row -= len(store.names)
        raise IndexError(row)


def spread(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced rows out of `count`."""
    return np.linspace(0, count - 1, min(count, most)).astype(int).tolist()
