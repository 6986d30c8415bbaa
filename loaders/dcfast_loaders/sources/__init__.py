"""Open data as people keep it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dcfast_loaders.decode import SUFFIXES
from dcfast_loaders.errors import DataError
from dcfast_loaders.packing.reading import is_pack, open_pack
from dcfast_loaders.sources.cifar import open_cifar, open_cifar_archive
from dcfast_loaders.sources.class_list import keep_classes
from dcfast_loaders.sources.file_list import listed_images, open_list
from dcfast_loaders.sources.folders import folder_store, open_folders
from dcfast_loaders.sources.listing import is_clutter, list_images
from dcfast_loaders.split import Dataset, Split
from dcfast_loaders.stores import JoinedStore

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", "")
ARCHIVE_SUFFIXES = (".gz", ".tgz", ".tar")


def open_dataset(root: Path, *, classes: Path | None = None) -> Dataset:
    """Open a folder in any known layout, a file list, or a CIFAR archive.

    `classes` is a file that lists the classes to keep.
    """
    with _opening(root) as root:
        if _is_list(root):
            dataset = open_list(root)
        else:
            root = _unwrap(root)
            dataset = _open_bundle(root) or open_folders(root)
        return dataset if classes is None else keep_classes(dataset, Path(classes).expanduser())


def open_images(path: Path) -> Split:
    """Every image under a folder, in a list or in one file, with no labels."""
    with _opening(path) as path:
        if _is_list(path):
            return Split(path, listed_images(path))
        if path.is_file() and path.suffix.lower() in SUFFIXES:
            return Split(path, folder_store(path.parent, [path.name]))
        if bundle := _open_bundle(path):
            return Split(path, JoinedStore([s.store for s in (bundle.train, bundle.val) if s]))
        return Split(path, folder_store(path, list_images(path)))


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
