"""Open data as people keep it."""

from pathlib import Path

from dcfast_loaders.errors import DataError
from dcfast_loaders.sources.folders import find, open_folders
from dcfast_loaders.split import Dataset, Split


def open_dataset(root: Path, *, classes: Path | None = None) -> Dataset:
    if not Path(root).is_dir():
        raise DataError(f"{root} does not exist.")
    return open_folders(Path(root))


def open_images(path: Path) -> Split:
    return Split(path, find(Path(path)).store)
