"""Packed data: FFCV files and a manifest, written losslessly and all or nothing.

Every loader but DALI's reads a pack, and only FFCV's needs FFCV.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from pydantic import BaseModel, PositiveInt

from dcfast_loaders import beton
from dcfast_loaders.decode import Pixels, decode, is_clutter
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
from dcfast_loaders.pixel_format import PixelFormat
from dcfast_loaders.split import Dataset, Split
from dcfast_loaders.stores import Names, Rows, Store
from dcfast_loaders.workers import default_workers, parallel_map

MANIFEST = "dcfast-pack.json"
FORMAT_VERSION = 1

STAGING = ".dcfast-partial"
IMAGES_PER_TASK = 8


class PackedSplit(BaseModel):
    """Describes train.beton or val.beton."""

    count: PositiveInt
    checksum: str
    fingerprint: str
    """The format 1 fingerprint of the split it was packed from."""
    names: list[str]
    faults: dict[int, str]
    """Why each bad image could not be read."""
    converted: dict[int, tuple[str, str]] = {}
    """For each image that is not stored as its file's bytes: its hash here, and the file's.

    So a run can resume on a pack of its data, and an image that changes in the pack is noticed.
    """


class Manifest(BaseModel):
    """The file that makes a folder a pack. Later releases must go on reading version 1."""

    format: str = "dcfast-pack"
    format_version: int
    made_by: str
    classes: list[str]
    train: PackedSplit
    val: PackedSplit | None = None


class PackStore(Store):
    def __init__(self, file: beton.Beton, described: PackedSplit) -> None:
        self.file, self.names = file, Names(described.names)
        self._faults, self._digest = described.faults, bytes.fromhex(described.fingerprint)
        # Arrays, which forked workers share, where they would each copy a dictionary.
        self._converted = np.zeros((len(self.names), 2), HASH)
        pairs = as_hashes(bytes.fromhex("".join(pair)) for pair in described.converted.values())
        self._converted[list(described.converted)] = pairs.reshape(-1, 2)

    def pixels(self, row: int, format: PixelFormat) -> Pixels:
        image = self._read(row)
        if image.mode == beton.JPEG:
            return decode(image.data, f"{self.names[row]} in {self.file.path}", format)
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
    return (folder / MANIFEST).exists() or (folder / "train.beton").exists()


def open_pack(folder: Path) -> Dataset:
    path = folder / MANIFEST
    if not path.is_file():
        raise DataError(f"{folder} has no {MANIFEST}. Write it with `dcfast pack`.")
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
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


def pack(
    dataset: Dataset,
    out: Path,
    *,
    workers: int | None = None,
    advance: Callable[[], None] = lambda: None,
) -> None:
    """Write FFCV files to the new or empty folder `out`, calling `advance` after each image."""
    for split in filter(None, (dataset.train, dataset.val)):
        if split.format != PixelFormat():
            raise DataError(
                f"A pack holds only 8-bit RGB, and {split.path} is read as {split.format}. "
                "Train on the files themselves."
            )
    workers = default_workers() if workers is None else workers
    try:
        with _staged(out) as staging:
            splits = {
                name: _write_split(split, staging / f"{name}.beton", workers, advance)
                for name, split in (("train", dataset.train), ("val", dataset.val))
                if split
            }
            described = Manifest(
                format_version=FORMAT_VERSION,
                made_by=f"dcfast {version('dcfast')}",
                classes=list(dataset.classes),
                train=splits["train"],
                val=splits.get("val"),
            )
            with (staging / MANIFEST).open("w") as file:
                json.dump(described.model_dump(), file)
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise DataError(f"Cannot write {out}: {error.strerror}. Nothing was kept.") from error


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """Yield a hidden folder whose files move into `out` once they are all whole."""
    created, staging = not out.exists(), out / STAGING
    out.mkdir(parents=True, exist_ok=True)
    lock = os.open(out, os.O_RDONLY)
    try:
        _lock(lock, out)
        if not all(is_clutter(entry.name) for entry in out.iterdir()):
            raise DataError(f"{out} is not empty. Choose a new folder, or empty this one.")
        shutil.rmtree(staging, ignore_errors=True)  # Left by a process that was killed.
        try:
            staging.mkdir()
            yield staging
            for file in sorted(staging.iterdir(), key=lambda file: file.name == MANIFEST):
                file.rename(out / file.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            if created and not any(out.iterdir()):
                out.rmdir()
    finally:
        os.close(lock)


def _lock(descriptor: int, out: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise DataError(f"Another `dcfast pack` is writing to {out}.") from None
    except OSError:
        pass  # Some cluster file systems have no locks, and packing does not otherwise need one.


def _write_split(
    split: Split, path: Path, workers: int, advance: Callable[[], None]
) -> PackedSplit:
    faults, converted, sources = {}, {}, split.hashes

    def images(results: Iterator[beton.PackedImage | str]) -> Iterator[beton.PackedImage]:
        for index, image in enumerate(results):
            if isinstance(image, str):
                faults[index] = image
                split.report({index: image})
            stored = beton.BAD if isinstance(image, str) else image
            if stored.mode != beton.JPEG:
                converted[index] = (content_hash(stored.data).hex(), sources[index].tobytes().hex())
            yield stored
            advance()

    labels = np.full(len(split), -1) if split.labels is None else split.labels
    results = parallel_map(partial(_encode, split), split.rows.tolist(), workers, IMAGES_PER_TASK)
    with closing(results):
        beton.write(path, images(results), labels)
    return PackedSplit(
        count=len(split),
        checksum=beton.Beton(path, len(split)).checksum(),
        fingerprint=split.format_1_fingerprint,
        names=list(split.names),
        faults=faults,
        converted=converted,
    )


def _encode(split: Split, row: int) -> beton.PackedImage | str:
    """Keep a plain JPEG's own bytes and any other image's pixels, or say why it is bad."""
    try:
        pixels, plain = split.store.pixels(row, split.format), split.store.plain_jpeg(row)
    except BadImageError as error:
        return str(error)
    height, width, _ = pixels.shape
    if max(height, width) > beton.MAX_SIDE:
        return f"Cannot pack {split.store.names[row]}: a side is over {beton.MAX_SIDE:,} pixels."
    if plain:
        return beton.PackedImage(beton.JPEG, height, width, plain[0])
    return beton.PackedImage(beton.RAW, height, width, pixels.tobytes())
