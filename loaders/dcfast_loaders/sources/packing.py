"""Packed data: FFCV files and a manifest, written all or nothing.

Every loader reads a pack, and only FFCV's needs FFCV.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from dcfast_kernels import __version__
from dcfast_kernels.augment import resized_crop
from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import Names, Rows, Store
from dcfast_loaders.images.decode import decode, is_clutter
from dcfast_loaders.images.pixel_format import PixelFormat
from dcfast_loaders.images.raster import Pixels, Raster
from dcfast_loaders.images.reduction import Reduction
from dcfast_loaders.images.scaling import is_8_bit_copy, to_pixels
from dcfast_loaders.sources import beton
from dcfast_loaders.system.errors import BadImageError, DataError
from dcfast_loaders.system.files import atomic_write, locked
from dcfast_loaders.system.hashing import (
    HASH,
    UNCACHED,
    Hashes,
    as_hashes,
    cached_hashes,
    content_hash,
    file_key,
)
from dcfast_loaders.system.workers import default_workers, parallel_map

logger = logging.getLogger(__name__)

MANIFEST = "dcfast-pack.json"
FORMAT_VERSION = 1

STAGING, LOCK = ".dcfast-partial", ".dcfast-lock"
IMAGES_PER_TASK = 8
# With the colour at full resolution. Higher qualities mostly add to the time that decoding takes.
JPEG_QUALITY = 90
MAX_JPEG_SIDE = 65_500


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
    max_side: PositiveInt | None = None
    """The side that images were shrunk to, if any were. Those have hashes of their own."""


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
        self.max_side = described.max_side
        self._faults, self._digest = described.faults, bytes.fromhex(described.fingerprint)
        # Arrays, which forked workers share, where they would each copy a dictionary.
        self._converted = np.zeros((len(self.names), 2), HASH)
        pairs = as_hashes(bytes.fromhex("".join(pair)) for pair in described.converted.values())
        self._converted[list(described.converted)] = pairs.reshape(-1, 2)

    def pixels(self, row: int, format: PixelFormat) -> Pixels:
        image = self._read(row)
        if image.mode == beton.JPEG:
            return decode(image.data, self._name(row), format)
        pixels = np.frombuffer(image.data, np.uint8).reshape(image.height, image.width, 3).copy()
        if format.keeps_pictures:
            return pixels
        return to_pixels(Raster.of(pixels), format, self._name(row))

    def reduced(self, row: int, format: PixelFormat, reduction: Reduction) -> Pixels:
        if jpeg := self.plain_jpeg(row):
            return reduction.decode(jpeg[0], self._name(row), format)
        return super().reduced(row, format, reduction)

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

    def _name(self, row: int) -> str:
        return f"{self.names[row]} in {self.file.path}"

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
    if side := pack.train.max_side or (pack.val and pack.val.max_side):
        logger.info("The images in %s were shrunk to sides of at most %d pixels.", folder, side)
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
    max_side: int | None = None,
    workers: int | None = None,
    advance: Callable[[], None] = lambda: None,
) -> None:
    """Write FFCV files to the new or empty folder `out`, calling `advance` after each image.

    Nothing is lost, unless images are longer than `max_side`. Those are shrunk to it, as JPEGs.
    """
    if max_side is not None and not 1 <= max_side <= MAX_JPEG_SIDE:
        raise DataError(f"The longest side must be from 1 to {MAX_JPEG_SIDE:,}, not {max_side}.")
    for split in filter(None, (dataset.train, dataset.val)):
        if not split.format.is_ordinary:
            raise _not_ordinary(f"{split.path} is read as {split.format}")
    workers = default_workers() if workers is None else workers
    try:
        with _staged(out) as staging:
            splits = {
                name: _write_split(split, staging / f"{name}.beton", max_side, workers, advance)
                for name, split in (("train", dataset.train), ("val", dataset.val))
                if split
            }
            described = Manifest(
                format_version=FORMAT_VERSION,
                made_by=f"dcfast {__version__}",
                classes=list(dataset.classes),
                train=splits["train"],
                val=splits.get("val"),
            )
            with atomic_write(staging / MANIFEST) as file:
                file.write(json.dumps(described.model_dump()).encode())
    except OSError as error:
        raise DataError(f"Cannot write {out}: {error.strerror}. Nothing was kept.") from error


def _not_ordinary(found: str) -> DataError:
    return DataError(
        f"A pack holds only 8-bit RGB, and {found}. Train on the files themselves. "
        "`dcfast data` counts the images of each depth."
    )


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """Yield a hidden folder whose files move into `out` once they are all whole."""
    created, staging = not out.exists(), out / STAGING
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(out / LOCK, wait=False))
        except TimeoutError:
            raise DataError(f"Another `dcfast pack` is writing to {out}.") from None
        try:
            if not all(is_clutter(entry.name) for entry in out.iterdir()):
                raise DataError(f"{out} is not empty. Choose a new folder, or empty this one.")
            shutil.rmtree(staging, ignore_errors=True)  # Left by a process that was killed.
            staging.mkdir()
            yield staging
            for file in sorted(staging.iterdir(), key=lambda file: file.name == MANIFEST):
                file.rename(out / file.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            (out / LOCK).unlink(missing_ok=True)
            if created and not any(out.iterdir()):
                out.rmdir()


class Encoded(NamedTuple):
    image: beton.PackedImage
    is_shrunk: bool = False


def _write_split(
    split: Split, path: Path, max_side: int | None, workers: int, advance: Callable[[], None]
) -> PackedSplit:
    faults, converted, shrunk, sources = {}, {}, [], split.hashes

    def images(results: Iterator[Encoded | str]) -> Iterator[beton.PackedImage]:
        for index, result in enumerate(results):
            if isinstance(result, str):
                faults[index] = result
                split.report({index: result})
            stored, is_shrunk = Encoded(beton.BAD) if isinstance(result, str) else result
            if is_shrunk:
                shrunk.append(index)
            elif stored.mode != beton.JPEG:
                converted[index] = (content_hash(stored.data).hex(), sources[index].tobytes().hex())
            yield stored
            advance()

    labels = np.full(len(split), -1) if split.labels is None else split.labels
    encode = partial(_encode, split, max_side)
    with closing(
        parallel_map(encode, list(range(len(split))), workers, IMAGES_PER_TASK)
    ) as results:
        beton.write(path, images(results), labels)
    fingerprint = split.format_1_fingerprint
    if shrunk:  # These are other images, on which no run of the originals may resume.
        fingerprint = hashlib.sha256(f"{fingerprint} {max_side}".encode()).hexdigest()
    earlier_side = split.store.max_side if isinstance(split.store, PackStore) else None
    return PackedSplit(
        count=len(split),
        checksum=beton.Beton(path, len(split)).checksum(),
        fingerprint=fingerprint,
        names=list(split.names),
        faults=faults,
        converted=converted,
        max_side=max_side if shrunk else earlier_side,
    )


def _encode(split: Split, max_side: int | None, index: int) -> Encoded | str:
    """Unless it is shrunk, keep a plain JPEG's own bytes and any other image's pixels.

    For a bad image, say why it is bad.
    """
    row = int(split.rows[index])
    try:
        # What is reduced still has twice `max_side` along its longer side.
        image = split.read(index, Reduction(area=4 * max_side**2) if max_side else None)
        plain = split.store.plain_jpeg(row)
        # Deep images may be too few for the sample that the format is measured on to hold one.
        is_deep = not plain and split.store.header(row).is_deep
        if is_deep and not is_8_bit_copy(split.store.raster(row)):
            raise _not_ordinary(f"{split.names[index]} has more bits")
    except BadImageError as error:
        return str(error)
    _, height, width = image.shape
    if max_side and max(height, width) > max_side:
        return Encoded(_shrink(image, max_side), is_shrunk=True)
    if max(height, width) > beton.MAX_SIDE:
        return f"Cannot pack {split.names[index]}: a side is over {beton.MAX_SIDE:,} pixels."
    if plain:
        return Encoded(beton.PackedImage(beton.JPEG, height, width, plain[0]))
    pixels = image.permute(1, 2, 0).numpy().tobytes()
    return Encoded(beton.PackedImage(beton.RAW, height, width, pixels))


def _shrink(image: Tensor, max_side: int) -> beton.PackedImage:
    sides = image.shape[1:]
    height, width = (max(1, round(side * max_side / max(sides))) for side in sides)
    small = resized_crop(image, (0, 0, *sides), (height, width), "bicubic")
    picture = Image.fromarray(small.permute(1, 2, 0).numpy())
    picture.save(file := BytesIO(), "JPEG", quality=JPEG_QUALITY, subsampling="4:4:4")
    return beton.PackedImage(beton.JPEG, height, width, file.getvalue())
