"""Folders of image files: splits, class folders and unlabelled heaps."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dcfast_loaders.errors import DataError
from dcfast_loaders.sources.labels import TRAIN_NAMES, VAL_NAMES, Found, build_dataset
from dcfast_loaders.sources.listing import list_images, subfolders
from dcfast_loaders.sources.text import read_lines
from dcfast_loaders.split import Dataset
from dcfast_loaders.stores import FileStore, Names

logger = logging.getLogger(__name__)

KAGGLE_IMAGENET = "ILSVRC/Data/CLS-LOC"
# Folders that people wrap unlabelled images in, to please tools that expect a class.
NO_CLASS = {"images", "unknown", "unlabeled", "unlabelled"}


def open_folders(root: Path) -> Dataset:
    folders = subfolders(root / KAGGLE_IMAGENET if (root / KAGGLE_IMAGENET).is_dir() else root)
    train, held_out = _named(folders, TRAIN_NAMES), _named(folders, VAL_NAMES)
    # With images directly inside and no split beside it, "train" is a class: the vehicle.
    if not train or not (held_out or subfolders(train[0])):
        return build_dataset(_find(root, list_images(root)), [])
    if unused := [folder.name for folder in folders if folder not in train[:1] + held_out]:
        logger.info("Training on %s, and not on %s beside it.", train[0], ", ".join(unused[:5]))
    return build_dataset(_find(train[0], list_images(train[0])), _held_out(held_out, root))


def folder_store(folder: Path, names: list[str]) -> FileStore:
    if not names:
        raise DataError(f"{folder} holds no images.")
    return FileStore(Names(names, f"{folder}/"))


def _named(folders: list[Path], names: Sequence[str]) -> list[Path]:
    """The folders with these names in any case, and with a year as in COCO's train2017."""
    return [
        f for name in names for f in folders if re.fullmatch(rf"{name}(\d{{4}})?", f.name, re.I)
    ]


def _find(folder: Path, names: list[str]) -> Found:
    """An image's class is its topmost folder, provided that every image has one."""
    store = folder_store(folder, names)
    classes = [name.partition("/")[0] for name in names if "/" in name]
    if 0 < len(names) - len(classes) < len(classes) and len(set(classes)) > 1:
        stray = next(name for name in names if "/" not in name)
        logger.warning(
            "%s counts as unlabelled, because %s lies outside its subfolders. "
            "If they are classes, move every image into one.",
            *(folder, stray),
        )
    labelled = len(classes) == len(names) and not {c.lower() for c in set(classes)} <= NO_CLASS
    return Found(folder, store, classes if labelled else None)


def _held_out(folders: list[Path], root: Path) -> Iterator[Found]:
    for folder in folders:
        if not (names := list_images(folder)):
            logger.warning("%s holds no images.", folder)
            continue
        found = _find(folder, names)
        # Tiny ImageNet and Kaggle's ImageNet keep the validation labels in a table.
        tables = [folder / "val_annotations.txt", root / "LOC_val_solution.csv"]
        table = next((table for table in tables if table.is_file()), None)
        if table and found.classes is None and folder.name.lower() == "val":
            found = replace(found, classes=_annotated(names, table))
        yield found


def _annotated(names: list[str], table: Path) -> list[str]:
    """Each line starts with an image's name and its class."""
    rows = (re.findall(r'[^\s,;"]+', line) for line in read_lines(table))
    classes = {_stem(row[0]): row[1] for row in rows if len(row) > 1}
    if missing := next((name for name in names if _stem(name) not in classes), None):
        raise DataError(f"{table} gives no class for {missing}.")
    return [classes[_stem(name)] for name in names]


def _stem(name: str) -> str:
    return name.rpartition("/")[2].partition(".")[0].lower()
