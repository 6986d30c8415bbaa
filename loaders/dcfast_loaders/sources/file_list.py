"""A CSV or text file that lists images, with labels and splits if it has them."""

import logging
import os
import re
import unicodedata
from pathlib import Path

from dcfast_loaders.errors import DataError
from dcfast_loaders.sources.labels import TRAIN_NAMES, VAL_NAMES, Found, build_dataset
from dcfast_loaders.sources.table import Table, as_posix, read_table
from dcfast_loaders.split import Dataset
from dcfast_loaders.stores import FileStore, Names

logger = logging.getLogger(__name__)

# In order of preference, compared in lower case without spaces or punctuation.
LABEL_TITLES = (
    *("label", "labels", "class", "classname", "labelname", "category", "target"),
    *("classid", "labelid", "wnid"),
)
SPLIT_TITLES = ("split", "subset", "set")
PATH_TITLES = ("path", "filepath", "imagepath", "file", "filename", "image", "img")


def open_list(path: Path) -> Dataset:
    table = read_table(path)
    label_column, split_column = _columns(table, path)
    paths = table.column(table.path_column)
    labels = None if label_column is None else table.column(label_column)

    def found(rows: list[int]) -> Found:
        classes = None
        if labels and any(labels[row] for row in rows):
            if blank := [table.lines[row] for row in rows if not labels[row]]:
                raise DataError(f"{path}, line {blank[0]}: no label, though other images have one.")
            classes = [_class_name(labels[row]) for row in rows]
        return Found(path, _store(path, [paths[row] for row in rows]), classes)

    if split_column is None:
        return build_dataset(found(list(range(len(paths)))), [])
    splits: dict[str, list[int]] = {}
    for row, name in enumerate(table.column(split_column)):
        if name.lower() not in TRAIN_NAMES + VAL_NAMES:
            raise DataError(
                f"{path}, line {table.lines[row]}: the split is {name!r}, not train, val or test."
            )
        splits.setdefault("train" if name.lower() in TRAIN_NAMES else name.lower(), []).append(row)
    if "train" not in splits:
        raise DataError(f"{path} has no image whose split is train.")
    held_out = (found(splits[name]) for name in VAL_NAMES if name in splits)
    return build_dataset(found(splits["train"]), held_out)


def listed_images(path: Path) -> FileStore:
    """Every image in the list, whatever its other columns say."""
    table = read_table(path)
    return _store(path, table.column(table.path_column))


def _class_name(cell: str) -> str:
    name = " ".join(unicodedata.normalize("NFKC", cell).split())
    # A column of whole numbers often comes back from a spreadsheet or pandas as 3.0.
    return re.sub(r"^(\d+)[.,]00?$", r"\1", name)


def _store(path: Path, cells: list[str]) -> FileStore:
    """Names are kept below their common folder, so that a move does not change the fingerprint."""
    folder = "" if path.parent == Path() else f"{path.parent}/"
    names = [re.sub(r"^(\./)+", "", as_posix(cell)) for cell in cells]
    names = [name if name.startswith("/") else folder + name for name in names]
    prefix = "".join(os.path.commonprefix(names).rpartition("/")[:2])  # noqa: RUF071
    return FileStore(Names((name[len(prefix) :] for name in names), prefix))


def _columns(table: Table, path: Path) -> tuple[int | None, int | None]:
    """Return the columns of the labels and of the splits."""
    others = [
        column
        for column in range(max(map(len, table.rows)))
        if column != table.path_column and any(table.column(column))
    ]
    for row in reversed(table.titles):
        titles = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
        if set(titles) & {*LABEL_TITLES, *SPLIT_TITLES, *PATH_TITLES}:
            label, split = (
                next((titles.index(title) for title in wanted if title in titles), None)
                for wanted in (LABEL_TITLES, SPLIT_TITLES)
            )
            if label is None and set(others) - {split}:
                logger.warning("%s has no column headed 'label', so it counts as unlabelled.", path)
            return label, split
    split_names = {*TRAIN_NAMES, *VAL_NAMES}
    splits = [c for c in others if {cell.lower() for cell in table.column(c)} <= split_names]
    labels = [column for column in others if column not in splits[:1]]
    if len(labels) > 1:
        raise DataError(
            f"{path} has several columns that could be labels. "
            "Add a first line that names its columns: path, and label and split if it has them."
        )
    return next(iter(labels), None), next(iter(splits), None)
