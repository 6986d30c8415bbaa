"""Pack a data set, losslessly and all or nothing."""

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

from dcfast_loaders.decode import is_clutter
from dcfast_loaders.errors import BadImageError, DataError
from dcfast_loaders.hashing import content_hash
from dcfast_loaders.packing import beton, manifest
from dcfast_loaders.packing.manifest import Manifest, PackedSplit
from dcfast_loaders.split import Dataset, Split
from dcfast_loaders.workers import default_workers, parallel_map

STAGING = ".dcfast-partial"
IMAGES_PER_TASK = 8


def pack(
    dataset: Dataset,
    out: Path,
    *,
    workers: int | None = None,
    advance: Callable[[], None] = lambda: None,
) -> None:
    """Write FFCV files to the new or empty folder `out`, calling `advance` after each image."""
    workers = default_workers() if workers is None else workers
    try:
        with _staged(out) as staging:
            splits = {
                name: _write_split(split, staging / f"{name}.beton", workers, advance)
                for name, split in (("train", dataset.train), ("val", dataset.val))
                if split
            }
            described = Manifest(
                format_version=manifest.VERSION,
                made_by=f"dcfast {version('dcfast')}",
                classes=list(dataset.classes),
                train=splits["train"],
                val=splits.get("val"),
            )
            with (staging / manifest.NAME).open("w") as file:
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
            for file in sorted(staging.iterdir(), key=lambda file: file.name == manifest.NAME):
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
        pixels, plain = split.store.pixels(row), split.store.plain_jpeg(row)
    except BadImageError as error:
        return str(error)
    height, width, _ = pixels.shape
    if max(height, width) > beton.MAX_SIDE:
        return f"Cannot pack {split.store.names[row]}: a side is over {beton.MAX_SIDE:,} pixels."
    if plain:
        return beton.PackedImage(beton.JPEG, height, width, plain[0])
    return beton.PackedImage(beton.RAW, height, width, pixels.tobytes())
