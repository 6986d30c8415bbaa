"""Open data as people keep it."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse, islice
from pathlib import Path

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import FileStore, JoinedStore, Names
from dcfast_loaders.images.decode import is_clutter, read_start
from dcfast_loaders.images.dicom import is_dicom
from dcfast_loaders.sources.cifar import open_cifar
from dcfast_loaders.sources.classes import keep_classes
from dcfast_loaders.sources.file_list import listed_images, read_list
from dcfast_loaders.sources.files import report_left_out
from dcfast_loaders.sources.folders import folder_images, images_folder, read_folder
from dcfast_loaders.sources.listing import list_folder
from dcfast_loaders.sources.packing import is_pack, open_pack
from dcfast_loaders.sources.samples import Reading
from dcfast_loaders.sources.shard_files import is_columnar, is_shard
from dcfast_loaders.sources.shards import (
    read_shards,
    shard_images,
    shards_of_file,
    shards_of_folder,
)
from dcfast_loaders.sources.splits import join_unlabelled
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".jsonl", ".json", "")
ARCHIVE_SUFFIXES = (".gz", ".tgz", ".tar")


def open_dataset(
    root: Path,
    *,
    classes: Path | None = None,
    unlabelled: Sequence[Path] = (),
    label_column: str | None = None,
    revision: int | None = None,
) -> Dataset:
    """Open a folder in any known layout, a file list, shards, or a CIFAR archive.

    `classes` is a file that lists the classes to keep. The training images of each root in
    `unlabelled` join the training split, with the label -1. `label_column` names a table's column
    of labels. A `revision` of 1 or 2 lists the samples as an earlier release did.
    """
    reading = Reading(label_column=label_column, revision=revision)
    dataset, others = _read(root, reading), []
    if classes is not None:
        with _opening(classes) as classes:
            dataset = keep_classes(dataset, classes)
    for other in unlabelled:
        further = _read(other, Reading(labels=False, revision=revision))
        others.append(further.train)
        if further.val:
            report_left_out(len(further.val), further.val.names[0], f"{other} holds them out")
    return join_unlabelled(dataset, others)


def open_images(path: Path) -> Split:
    """Every image under a folder, in a list or in one file, with no labels."""
    with _opening(path) as path:
        if path.is_file() and (
            path.name.lower().endswith(Reading().suffixes) or is_dicom(read_start(path))
        ):
            return Split(path, FileStore(Names([path.name], f"{path.parent}/")))
        if _is_list(path):
            shards = shards_of_file(path)
            return shard_images(shards) if shards else listed_images(path)
        if bundle := _open_bundle(path):
            return Split(path, JoinedStore([s.store for s in (bundle.train, bundle.val) if s]))
        if shards := shards_of_file(path):
            return shard_images(shards)
        if shards := shards_of_folder(path, listing := list_folder(path)):
            return shard_images(shards)
        return folder_images(listing)


def open_files(path: Path, files: Iterable[str], prefix: str = "") -> Split:
    """Exactly these image files, each after `prefix`. Messages call the split `path`."""
    return Split(path, FileStore(Names(files, prefix)))


def _read(root: Path, reading: Reading) -> Dataset:
    with _opening(root) as root:
        if _is_list(root):
            shards = shards_of_file(root)
            return read_shards(shards, reading) if shards else read_list(root, reading)
        # Step into the only folder, which is what unpacking an archive leaves.
        names = filterfalse(is_clutter, os.listdir(root) if root.is_dir() else ())  # noqa: PTH208
        if len(first := list(islice(names, 2))) == 1 and (root / first[0]).is_dir():
            root /= first[0]
        if bundle := _open_bundle(root):
            if reading.label_column:
                logger.warning("%s has no columns, so data.label_column is not used.", root)
            return bundle
        if shards := shards_of_file(root):
            return read_shards(shards, reading)
        listing = list_folder(images_folder(root), reading.suffixes)
        if shards := shards_of_folder(listing.root, listing):
            return read_shards(shards, reading)
        return read_folder(root, listing, reading)


@contextmanager
def _opening(path: Path) -> Iterator[Path]:
    try:
        path = Path(path).expanduser()
        if not path.exists():
            raise DataError(f"{path} does not exist.")
        yield _hub_snapshot(path)
    except OSError as error:
        reason = error.strerror or error
        raise DataError(f"Cannot read {error.filename or path}: {reason}.") from error


def _hub_snapshot(path: Path) -> Path:
    """Hugging Face's cache keeps every revision that was fetched, and names the current one."""
    if (ref := path / "refs/main").is_file() and (path / "blobs").is_dir():
        snapshot = path / "snapshots" / os.fsdecode(ref.read_bytes()).strip()
        return snapshot if snapshot.is_dir() else path
    return path


def _is_list(path: Path) -> bool:
    return not path.is_dir() and (path.suffix.lower() in LIST_SUFFIXES or is_columnar(path))


def _open_bundle(path: Path) -> Dataset | None:
    """Open data that keeps many images in one file. Return None for shards and other folders."""
    may_be_cifar = path.is_dir() or path.suffix.lower() in ARCHIVE_SUFFIXES
    if may_be_cifar and (found := open_pack(path) if is_pack(path) else open_cifar(path)):
        return found
    if path.is_dir() or is_shard(path.name):
        return None
    raise DataError(
        f"{path} is not a folder or a file list, nor a shard. Unpack an archive, save a "
        "spreadsheet as CSV, or name the folder that holds the images."
    )
