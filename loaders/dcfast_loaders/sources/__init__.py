"""Open data as people keep it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dcfast_loaders.decode import SUFFIXES
from dcfast_loaders.errors import DataError
from dcfast_loaders.packing.reading import is_pack, open_pack
from dcfast_loaders.sources.cifar import open_cifar, open_cifar_archive
from dcfast_loaders.sources.classes import keep_classes
from dcfast_loaders.sources.file_list import listed_images, read_list
from dcfast_loaders.sources.files import report_left_out
from dcfast_loaders.sources.folders import read_folder
from dcfast_loaders.sources.listing import is_clutter, list_images
from dcfast_loaders.sources.splits import (
    HELD_OUT,
    TRAIN,
    UNLABELLED,
    SourceSplit,
    build_dataset,
    join_unlabelled,
)
from dcfast_loaders.split import Dataset, Split
from dcfast_loaders.stores import FileStore, JoinedStore, Names

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".jsonl", "")
ARCHIVE_SUFFIXES = (".gz", ".tgz", ".tar")


def open_dataset(
    root: Path, *, classes: Path | None = None, unlabelled: Sequence[Path] = ()
) -> Dataset:
    """Open a folder in any known layout, a file list, or a CIFAR archive.

    `classes` is a file that lists the classes to keep. The training images of each root in
    `unlabelled` join the training split, with the label -1.
    """
    with _opening(root) as root:
        source, others = _read(root, labels=True), []
        if isinstance(source, Dataset):
            dataset = source
        else:
            dataset, others = build_dataset(source), _splits(source, [UNLABELLED])
        if classes is not None:
            dataset = keep_classes(dataset, Path(classes).expanduser())
    for other in unlabelled:
        others += _open_unlabelled(other)
    return join_unlabelled(dataset, others)


def open_images(path: Path) -> Split:
    """Every image under a folder, in a list or in one file, with no labels."""
    with _opening(path) as path:
        if _is_list(path):
            return Split(path, listed_images(path))
        if path.is_file() and path.suffix.lower() in SUFFIXES:
            return Split(path, FileStore(Names([path.name], f"{path.parent}/")))
        if bundle := _open_bundle(path):
            return Split(path, JoinedStore([s.store for s in (bundle.train, bundle.val) if s]))
        return Split(path, FileStore(Names(list_images(path), f"{path}/")))


def _read(root: Path, *, labels: bool) -> Dataset | dict[str, SourceSplit]:
    if _is_list(root):
        return read_list(root, labels=labels)
    root = _unwrap(root)
    return _open_bundle(root) or read_folder(root, labels=labels)


def _open_unlabelled(root: Path) -> list[Split]:
    """Labels play no part here, but a root's own held-out images stay held out."""
    with _opening(root) as root:
        source = _read(root, labels=False)
    if isinstance(source, Dataset):
        used, held_out = [source.train], [source.val] if source.val else []
    else:
        used, held_out = _splits(source, [TRAIN, UNLABELLED]), _splits(source, HELD_OUT)
    for split in held_out:
        report_left_out(len(split), split.names[0], f"{root} holds them out")
    return used


def _splits(parts: dict[str, SourceSplit], sides: Sequence[str]) -> list[Split]:
    return [Split(parts[side].path, parts[side].store) for side in sides if side in parts]


@contextmanager
def _opening(path: Path) -> Iterator[Path]:
    try:
        path = Path(path).expanduser()
        if not path.exists():
            raise DataError(f"{path} does not exist.")
        yield path
    except OSError as error:
        reason = error.strerror or error
        raise DataError(f"Cannot read {error.filename or path}: {reason}.") from error


def _is_list(path: Path) -> bool:
    return not path.is_dir() and path.suffix.lower() in LIST_SUFFIXES


def _open_bundle(path: Path) -> Dataset | None:
    """Open data that keeps many images in one file. Return None for any other folder."""
    if path.is_dir():
        return open_pack(path) if is_pack(path) else open_cifar(path)
    if path.suffix.lower() in ARCHIVE_SUFFIXES:
        return open_cifar_archive(path)
    raise DataError(
        f"{path} is not a folder or a file list. Unpack an archive, save a spreadsheet as CSV, "
        "or name the folder that holds the images."
    )


def _unwrap(root: Path) -> Path:
    """Step into the only folder, which is what unpacking an archive leaves."""
    if root.is_dir():
        entries = (entry for entry in root.iterdir() if not is_clutter(entry.name))
        first, second = next(entries, None), next(entries, None)
        if first and not second and first.is_dir():
            return first
    return root
