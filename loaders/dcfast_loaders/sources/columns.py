"""What columns mean: which holds the labels, which the splits, and what their cells say.

A title says what a column is. Only where it is silent do the cells decide.
"""

import logging
import re
import unicodedata
from collections.abc import Iterable
from itertools import product
from pathlib import Path

import numpy as np

from dcfast_loaders.sources.samples import Column, Table, Texts
from dcfast_loaders.sources.words import TRAIN, UNLABELLED, qualifiers, side_of, title_key, words
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

# Titles are in order of preference.
PATH_TITLES = (
    *map("".join, product(("", "image", "img"), ("path", "filepath", "filename", "file"))),
    *("image", "img", "imagename", "imgname"),
)
PICTURE_TITLES = (
    *("image", "img", "images", "imagebytes", "imgbytes", "jpg", "jpeg", "png", "webp"),
    *("photo", "picture", "pixelvalues", "bytes", "content"),
)
# CIFAR-100 has fine and coarse labels. Its archive is read with the fine ones too.
LABEL_TITLES = (
    *("label", "finelabel", "labels", "class", "classname", "labelname", "category", "target"),
    *("classid", "labelid", "wnid", "classlabel", "categoryname", "categoryid", "cls"),
)
SPLIT_TITLES = ("split", "subset", "set")
SPLIT_TITLE_WORDS = {"split", "splits", "subset", "partition", "fold", "kfold"}
NO_LABEL = re.compile(
    r"-\d*|\?+|<?n/?a>?|nan|null|none|nil|\\n|unknown|missing|un.?labell?ed|no.?label"
    r"|#n/a|#(div/0|value|ref|num|name)[!?]",
    re.I,
)
CHOOSE = "Name the column of labels with data.label_column."


def headed(columns: Iterable[Column], keys: Iterable[str]) -> list[Column]:
    """The columns that have one of these titles, in the order of the titles."""
    places = {key: place for place, key in enumerate(keys)}
    return sorted((c for c in columns if c.key in places), key=lambda c: places[c.key])


def looks_like_splits(column: Column) -> bool:
    """By its title, as `fold` or `is_test`, or by cells that name splits."""
    title = column.title or ""
    plain = side_of(title) not in (None, UNLABELLED) and qualifiers(title) <= {"is", "in", "or"}
    if plain or column.key in SPLIT_TITLES or SPLIT_TITLE_WORDS & set(words(title)):
        return True
    distinct = list(filter(str.strip, column.distinct[:20]))
    sides = set(map(side_of, distinct)) - {UNLABELLED}
    plain_sides = sides & {side_of(cell) for cell in distinct if not qualifiers(cell)} - {None}
    all_are_sides = None not in sides and (len(sides) > 1 or plain_sides)
    one_of_few = title and plain_sides and len(distinct) <= 5  # As train and query.
    may_be = bool(all_are_sides or one_of_few) and column.key not in LABEL_TITLES
    return may_be or plain_sides > {TRAIN}


def split_column(table: Table, label_column: str | None, *, is_needed: bool) -> Column | None:
    """Where something else holds images out already, a column such as `fold` is not needed."""
    columns = [c for c in table.columns if c.cells and not is_called(c, label_column)]
    found = headed(columns, SPLIT_TITLES)[:1] or list(filter(looks_like_splits, columns))
    for column in [] if is_needed else found.copy():
        known = [side_of(cell) for cell in column.distinct if cell.strip()]
        if not (any(known) if column.key in SPLIT_TITLES else all(known)):
            logger.info("The column %r in %s is not used as a split.", column.name, table.source)
            found.remove(column)
    if len(found) > 1:
        raise DataError(
            f"{table.source} has several columns that could be splits, "
            f"{[column.name for column in found]}. Head one of them 'split'."
        )
    return found[0] if found else None


def label_column(table: Table, chosen: str | None, split: Column | None = None) -> Column | None:
    """The column that was chosen, or else the one that its title or its type marks."""
    columns = [column for column in table.columns if column is not split]
    if chosen:
        found = [column for column in columns if column.name == chosen]
        found = found or [column for column in columns if is_called(column, chosen)]
        if found and not found[0].cells:
            raise DataError(
                f"The column {chosen!r} in {table.source} has no one class in each row."
            )
    else:
        columns = [column for column in columns if column.cells]
        declared = [c for c in columns if c.classes and not looks_like_splits(c)]
        titled = headed(declared, LABEL_TITLES) or headed(columns, LABEL_TITLES)
        untitled = columns if table.is_bare else declared if len(declared) == 1 else []
        found = [column for column in titled if column.key == titled[0].key] or untitled
    if len(found) > 1:
        raise DataError(
            f"{table.source} has several columns that could be labels, "
            f"{[column.name for column in found]}. {CHOOSE}"
        )
    return found[0] if found else None


def is_called(column: Column, name: str | None) -> bool:
    """A column of a text table also answers to its number."""
    return bool(name) and title_key(name or "") in (column.key or None, str(column.number or None))


def labels_in(column: Column, source: Path) -> Texts:
    """The class in each row. A name that the source declares is a class, whatever it says."""
    if column.classes:
        return np.array(column.cells, object)
    names = {cell: _class_name(cell) for cell in column.distinct}
    marks = set(filter(NO_LABEL.fullmatch, names.values()))
    if set(names.values()) - (marks - {"-1"}) - {""} in ({"-1", "1"}, {"-1", "+1"}):
        marks.remove("-1")  # Two classes, in the usual way of writing them.
    if marks:
        logger.info("In %s, these mean no label: %s.", source, sorted(marks))
    meaning = {cell: "" if name in marks else name for cell, name in names.items()}
    return np.fromiter(map(meaning.__getitem__, column.cells), object, len(column.cells))


def sides_in(table: Table, column: Column, must_say: np.ndarray) -> Texts:
    """The split in each row. It may be blank, except in the rows that `must_say` marks."""
    meaning = {cell: side_of(cell) or "" for cell in column.distinct}
    sides = np.fromiter(map(meaning.__getitem__, column.cells), object, len(column.cells))
    for row in np.flatnonzero(sides == "").tolist():
        cell = column.cells[row].strip()
        if must_say[row] or (cell and not NO_LABEL.fullmatch(cell)):
            raise DataError(
                f"{table.row_name(row)}: the split is {cell!r}, not train, val or test. "
                f"If the column {column.name!r} is no split, rename or remove it."
            )
    return sides


def _class_name(cell: str) -> str:
    """A whole number comes back from a spreadsheet as 3.0 or 3E+00, and -1 as (1) or 1-."""
    name = " ".join(unicodedata.normalize("NFKC", cell).replace("−", "-").split())
    if re.fullmatch(r"-?\d\.?\d*[eE]\+\d\d", name):
        name = str(float(name))
    name = re.sub(r"^\(1([.,]0+)?\)$|^1([.,]0+)?-$", "-1", name)
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", name)
