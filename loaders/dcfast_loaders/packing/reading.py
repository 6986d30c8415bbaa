"""Open a packed folder. Every loader but DALI's reads it, and only FFCV's needs FFCV."""

import json
from pathlib import Path

import numpy as np

from dcfast_loaders.decode import Pixels, decode
from dcfast_loaders.errors import BadImageError, DataError
from dcfast_loaders.hashing import (
    HASH,
    UNCACHED,
    Hashes,
    as_hashes,
    cached_hashes,
    content_hash,
    file_key,
)
from dcfast_loaders.packing import beton, manifest
from dcfast_loaders.packing.manifest import Manifest, PackedSplit
from dcfast_loaders.split import Dataset, Split
from dcfast_loaders.stores import Names, Rows, Store


class PackStore(Store):
    def __init__(self, file: beton.Beton, described: PackedSplit) -> None:
        self.file, self.names = file, Names(described.names)
        self._faults, self._digest = described.faults, bytes.fromhex(described.fingerprint)
        # Arrays, which forked workers share, where they would each copy a dictionary.
        self._converted = np.zeros((len(self.names), 2), HASH)
        pairs = as_hashes(bytes.fromhex("".join(pair)) for pair in described.converted.values())
        self._converted[list(described.converted)] = pairs.reshape(-1, 2)

    def pixels(self, row: int) -> Pixels:
        image = self._read(row)
        if image.mode == beton.JPEG:
            return decode(image.data, f"{self.names[row]} in {self.file.path}")
        return np.frombuffer(image.data, np.uint8).reshape(image.height, image.width, 3).copy()

    def extent(self, row: int) -> tuple[int, int]:
        if row in self._faults:
            raise BadImageError(self._faults[row])
        return tuple(self.file.extents(row).tolist())

    def format_1_digest(self) -> bytes:
        return self._digest

    def plain_jpeg(self, row: int) -> tuple[bytes, tuple[int, int]] | None:
        image = self._read(row)
        return (image.data, image[1:3]) if image.mode == beton.JPEG else None

    def _hash(self, rows: Rows) -> Hashes:
        key = file_key(f"{self.file.path.parent}/", self.file.path.name)
        keys = np.full(len(rows), key, np.uint64)
        if key != UNCACHED:
            keys += rows.astype(np.uint64)
        stored = cached_hashes(
            self.file.path, keys, lambda position: content_hash(self.file.read(rows[position]).data)
        )
        as_packed, source = self._converted[rows].T
        return np.where(stored == as_packed, source, stored)

    def _read(self, row: int) -> beton.PackedImage:
        if row in self._faults:
            raise BadImageError(self._faults[row])
        return self.file.read(row)


def is_pack(folder: Path) -> bool:
    return (folder / manifest.NAME).exists() or (folder / "train.beton").exists()


def open_pack(folder: Path) -> Dataset:
    path = folder / manifest.NAME
    if not path.is_file():
        raise DataError(f"{folder} has no {manifest.NAME}. Write it with `dcfast pack`.")
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > manifest.VERSION:
            raise DataError(f"{folder} was packed by {stored['made_by']}. Upgrade dcfast.")
        pack = Manifest.model_validate(stored)
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path) from error
    train = _open_split(folder / "train.beton", pack.train, len(pack.classes))
    val = _open_split(folder / "val.beton", pack.val, len(pack.classes)) if pack.val else None
    return Dataset(train, val, tuple(pack.classes))


def _open_split(path: Path, described: PackedSplit, classes: int) -> Split:
    try:
        file = beton.Beton(path, described.count)
        store = PackStore(file, described)
    except (ValueError, IndexError) as error:
        raise _damaged(path) from error
    if (
        file.checksum() != described.checksum
        or len(store.names) != described.count
        or file.labels.max() >= classes
    ):
        raise _damaged(path)
    return Split(path, store, np.ascontiguousarray(file.labels) if file.labels.max() >= 0 else None)


def _damaged(path: Path) -> DataError:
    return DataError(f"{path} is damaged or incomplete. Copy it again, or run `dcfast pack` anew.")
