"""Folders of image files: class folders, splits and unlabelled heaps."""

import logging
from pathlib import Path

from dcfast_loaders.errors import DataError
from dcfast_loaders.sources.labels import Found, build_dataset
from dcfast_loaders.sources.listing import list_images
from dcfast_loaders.split import Dataset
from dcfast_loaders.stores import FileStore, Names

logger = logging.getLogger(__name__)

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test", "testing")


def open_folders(root: Path) -> Dataset:
    folders = {path.name.lower(): path for path in sorted(root.iterdir()) if path.is_dir()}
    train = next((folders[name] for name in TRAIN_NAMES if name in folders), None)
    if train is None:
        return build_dataset(find(root), None)
    val = next((folders[name] for name in VAL_NAMES if name in folders), None)
    return build_dataset(find(train), find(val) if val else None)


def find(folder: Path) -> Found:
    names = list_images(folder)
    if not names:
        raise DataError(f"{folder} holds no images.")
    labelled = all("/" in name for name in names)
    classes = [name.partition("/")[0] for name in names] if labelled else None
    return Found(folder, FileStore(Names(names, f"{folder}/")), classes)
