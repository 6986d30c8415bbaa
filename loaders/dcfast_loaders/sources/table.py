"""Read a table of images, however a spreadsheet or an editor laid it out.

A header says what each column is. Only where it is silent do the cells decide.
"""

import csv
import json
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, islice, product, repeat, takewhile
from pathlib import Path

from dcfast_loaders.images.decode import SUFFIXES, UNREADABLE_SUFFIXES
from dcfast_loaders.images.dicom import may_be_dicom
from dcfast_loaders.sources.files import read_lines
from dcfast_loaders.sources.splits import MASK_WORDS, TRAIN, UNLABELLED, qualifiers, side_of, words
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

Finder = Callable[[str], str | None]
"""Gives the image that a cell names, or None."""

# Titles are in order of preference, and compared in lower case without spaces or punctuation.
PATH_TITLES = (
    *map("".join, product(("", "image", "img"), ("path", "filepath", "filename", "file"))),
    *("image", "img", "imagename", "imgname"),
)
IMAGE_TITLES = (*PATH_TITLES, "imageid", "imgid", "id", "name")
LABEL_TITLES = (
    *("label", "labels", "class", "classname", "labelname", "category", "target"),
    *("classid", "labelid", "wnid", "classlabel", "categoryname", "categoryid"),
)
SPLIT_TITLES = ("split", "subset", "set")
KNOWN_TITLES = {*IMAGE_TITLES, *LABEL_TITLES, *SPLIT_TITLES}
SPLIT_TITLE_WORDS = {"split", "subset", "partition", "fold", "kfold"}
NO_LABEL = re.compile(
    r"-\d*|\?+|<?n/?a>?|nan|null|none|nil|\\n|unknown|missing|un.?labell?ed|no.?label"
    r"|#n/a|#(div/0|value|ref|num|name)[!?]",
    re.I,
)
# A plain list of paths is a table of one column, so the separator that no path holds comes first.
SEPARATORS = "\t,;| "
PROBED_LINES = 500


class NoImagesError(DataError):
    """The table is about other files, or about none."""


@dataclass(eq=False)
class Column:
    title: str | None
    """None where the header does not reach, or there is none."""
    cells: list[str]

    @property
    def key(self) -> str:
        return title_key(self.title or "")

    @cached_property
    def distinct(self) -> list[str]:
        return list(dict.fromkeys(self.cells))

    @property
    def has_suffixes(self) -> bool:
        return any(map(_has_suffix, self.cells))

    def count_files(self, find: Finder) -> int:
        return sum(bool(find(cell)) for cell in map(str.strip, self.cells) if cell)

    def looks_like_splits(self) -> bool:
        """By its title, as `fold` or `is_test`, or by cells that name splits."""
        title = self.title or ""
        plain = side_of(title) not in (None, UNLABELLED) and qualifiers(title) <= {"is", "in", "or"}
        if plain or SPLIT_TITLE_WORDS & set(words(title)):
            return True
        distinct = list(filter(str.strip, self.distinct[:20]))
        sides = set(map(side_of, distinct)) - {UNLABELLED}
        plain_sides = sides & {side_of(cell) for cell in distinct if not qualifiers(cell)} - {None}
        all_are_sides = None not in sides and (len(sides) > 1 or plain_sides)
        one_of_few = title and plain_sides and len(distinct) <= 5  # As train and query.
        may_be = bool(all_are_sides or one_of_few) and self.key not in LABEL_TITLES
        return may_be or plain_sides > {TRAIN}


class Table:
    """The rows that name an image. Their other columns are interpreted only on request."""

    def __init__(self, path: Path, find: Finder) -> None:
        self.path, lines = path, read_lines(path)
        try:
            separator, place = _find_paths(path, lines[:PROBED_LINES], find)
            columns, first_row = _read_columns(lines, separator)
            if first_row + len(columns[0].cells) <= len(lines):
                # Some cell has several lines. If it is no note, an open quotation mark ate them.
                list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
        except (csv.Error, json.JSONDecodeError) as error:
            raise DataError(f"{path} is no valid table ({error}). Check its quotes.") from error
        names, lost = _image_names(columns, columns[place], find)
        if lost:
            logger.warning(
                "%s has rows that name no image in a format that dcfast reads (%s in all). "
                "They are left out, from row %d: %.80r",
                *(path, f"{len(lost):,}", first_row + lost[0], ",".join(_row(columns, lost[0]))),
            )
        self.names = list(filter(None, names))
        if not self.names:
            raise DataError(f"{path} names no image in a format that dcfast reads.")
        self._row_numbers = compress(range(first_row, first_row + len(names)), names)
        self._has_header = columns[0].title is not None
        del columns[place]
        others = (Column(each.title, list(compress(each.cells, names))) for each in columns)
        self._others = [column for column in others if any(map(str.strip, column.cells))]

    def labels_and_sides(self, *, labels: bool) -> tuple[list[str], list[str]]:
        """A string is empty where its row gives none. Without `labels`, none is read."""
        for column in self._others:
            if self._has_header and column.title is None:
                row = next(row for row, cell in enumerate(column.cells) if cell.strip())
                raise self._fault(row, "more cells than the header has. Put quotes around each.")
        headed = _headed(self._others, SPLIT_TITLES)[:1]
        split = self._only("splits", headed or [c for c in self._others if c.looks_like_splits()])
        classes = self._classes([c for c in self._others if c is not split]) if labels else None
        blank = [""] * len(self.names)
        if not split:
            return classes or blank, blank
        meaning = {cell: side_of(cell) or "" for cell in split.distinct}
        sides = list(map(meaning.__getitem__, split.cells))
        for row in (row for row, side in enumerate(sides) if not side):
            # A row with neither a split nor a label only pre-trains.
            cell, has_label = split.cells[row].strip(), classes[row] if classes else labels
            if has_label or (cell and not NO_LABEL.fullmatch(cell)):
                advice = f"If the column {split.title or ''!r} is no split, rename or remove it."
                raise self._fault(row, f"the split is {cell!r}, not train, val or test. {advice}")
        pairs = zip(classes or blank, sides, strict=True)
        classes = ["" if side == UNLABELLED else name for name, side in pairs]
        return classes, [TRAIN if side == UNLABELLED else side for side in sides]

    def _classes(self, columns: list[Column]) -> list[str] | None:
        headed = _headed(columns, LABEL_TITLES)
        rivals = [c for c in headed if c.key == headed[0].key] if self._has_header else columns
        if not (column := self._only("labels", rivals)):
            if titles := [column.title for column in columns[:5]]:
                logger.warning("%s has no column headed 'label', but only %s.", self.path, titles)
            return None
        return list(map(label_meanings(column.distinct, self.path).__getitem__, column.cells))

    def _only(self, kind: str, columns: list[Column]) -> Column | None:
        if len(columns) > 1:
            raise DataError(
                f"{self.path} has several columns that could be {kind}. "
                "In its first line, head one column 'path', one 'label', and any split 'split'."
            )
        return columns[0] if columns else None

    def _fault(self, row: int, what: str) -> DataError:
        return DataError(f"{self.path}, row {list(self._row_numbers)[row]}: {what}")


def label_meanings(cells: Iterable[str], source: Path) -> dict[str, str]:
    """The class that each distinct cell names, or an empty string if it marks no label."""
    names = {cell: _class_name(cell) for cell in cells}
    marks = set(filter(NO_LABEL.fullmatch, names.values()))
    if set(names.values()) - (marks - {"-1"}) - {""} in ({"-1", "1"}, {"-1", "+1"}):
        marks.remove("-1")  # Two classes, in the usual way of writing them.
    if marks:
        logger.info("In %s, these mean no label: %s.", source, sorted(marks))
    return {cell: "" if name in marks else name for cell, name in names.items()}


def cell_text(value: object) -> str:
    """A typed value as a table would hold it. A list, a fraction or NaN names no one class."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).replace("\0", "") if isinstance(value, str | int) else ""


def describes_images(path: Path) -> bool:
    """Whether a table that lies in a folder gives its images' labels or splits."""
    name = set(words(path.stem))
    if named_side(path.stem) and not qualifiers(path.stem):
        return True
    is_named, is_table = name & {"labels", "metadata"}, path.suffix.lower() != ".txt"
    # A competition's sample submission has labels too, but they are made up.
    if "submission" in name or not (is_named or is_table):
        return False
    with suppress(DataError, csv.Error, json.JSONDecodeError):
        lines = read_lines(path)[:PROBED_LINES]
        for columns in (_read_columns(lines, separator)[0] for separator in SEPARATORS):
            if any(c.key == "confidence" for c in columns):  # As `dcfast predict` writes.
                return False
            has_files = any(c.has_suffixes for c in columns)
            says = any(c.key in LABEL_TITLES or c.looks_like_splits() for c in columns if c.title)
            if (has_files and (says or is_named)) or (says and _headed(columns, IMAGE_TITLES)):
                return True
    return False


def named_side(stem: str) -> str:
    """The side of train.csv or test_labels.csv. A name such as train_test.csv has none."""
    sides = {side_of(word) for word in words(stem)} - {None}
    return side_of(stem) or "" if len(sides) == 1 and "trainval" not in words(stem) else ""


def _find_paths(path: Path, lines: list[str], find: Finder) -> tuple[str, int]:
    """The separator is the one that gives the most files. Then the header chooses the column."""
    layouts = {separator: _read_columns(lines, separator)[0] for separator in SEPARATORS}
    # Names without a suffix count only if there are no others, since a label 1 would fit 1.png.
    suffixed = any(c.has_suffixes and c.count_files(find) for cs in layouts.values() for c in cs)

    def fit(separator: str) -> tuple[int, int]:
        counts = [c.count_files(find) for c in layouts[separator] if c.has_suffixes == suffixed]
        return max(counts, default=0), sum(c.key in KNOWN_TITLES for c in layouts[separator])

    columns = layouts[separator := max(layouts, key=fit)]
    free = [c for c in columns if not MASK_WORDS & set(words(c.title or ""))]
    free = [c for c in free if c.key not in LABEL_TITLES]
    named = (
        [c for c in _headed(columns, PATH_TITLES) if c.has_suffixes or c.count_files(find)]
        or [c for c in free if c.has_suffixes]
        or _headed(columns, IMAGE_TITLES)
    )
    found = [column for column in named or free if column.count_files(find)]
    if any(column.key not in IMAGE_TITLES for column in found) and len(found) > 1:
        raise DataError(f"{path} has several columns that name images. Head one of them 'path'.")
    if found:
        return separator, columns.index(found[0])
    if example := next((cell.strip() for c in named for cell in c.cells if cell.strip()), None):
        raise NoImagesError(
            f"None of the first images in {path} exists, such as {path.parent / example}. "
            "Relative paths start from the list's own folder."
        )
    raise NoImagesError(f"{path} names no image files. Give one path a line, such as cat/1.jpg.")


def _read_columns(lines: list[str], separator: str) -> tuple[list[Column], int]:
    """The columns below the header, and the number of their first row.

    The header is the row above the images that has the most titles.
    """
    is_json = bool(lines) and lines[0].startswith('{"')
    rows = iter(_json_rows(lines) if is_json else _rows(lines, separator))
    first = list(islice(rows, PROBED_LINES))
    top = takewhile(lambda row: not any(map(_has_suffix, row)), first)
    scores = [sum(title_key(cell) in KNOWN_TITLES for cell in row) for row in top]
    start = len(scores) - scores[::-1].index(max(scores)) if any(scores) else 0
    titles = [cell.strip() for cell in first[start - 1]] if start else []
    if not (columns := _split_plain(lines, start, separator)):
        # The garbage collector stops looking at a tuple of strings, but not at a list.
        body = [() if r and r[0][:2] == "# " else tuple(r) for r in chain(first[start:], rows)]
        width = max(map(len, [titles, *body]))
        columns = [[row[n] if n < len(row) else "" for row in body] for n in range(width)]
    return list(map(Column, chain(titles, repeat(None)), columns)), start + (not is_json)


def _split_plain(lines: list[str], start: int, separator: str) -> list[list[str]] | None:
    """Most large lists have equal rows, and no quotes or comments. One split is twice as fast."""
    text, counts = separator.join(lines), set(map(str.count, lines, repeat(separator)))
    if len(counts) != 1 or separator == " " or '"' in text or "# " in text:
        return None
    cells, width = text.split(separator), counts.pop() + 1
    return [cells[start * width + n :: width] for n in range(width)]


def _rows(lines: list[str], separator: str) -> Iterable[list[str]]:
    if separator == " ":  # Caffe's lists: a path, which may hold spaces, and then a label.
        return (line.rsplit(maxsplit=1) for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _json_rows(lines: list[str]) -> list[list[str]]:
    records = [json.loads(line.strip() or "{}") for line in lines]
    if not all(isinstance(record, dict) for record in records):
        raise csv.Error("each line must be a JSON object")
    keys = list(dict.fromkeys(key for record in records for key in record))
    return [keys, *(["" if r.get(key) is None else str(r[key]) for key in keys] for r in records)]


def _image_names(columns: list[Column], paths: Column, find: Finder) -> tuple[list[str], list[int]]:
    """Each row's image or an empty string, and the rows that are lost and not mere decoration."""
    names, lost = [cell.strip().replace("\\", "/") for cell in paths.cells], []
    for row, name in enumerate(names):
        if name.lower().endswith(SUFFIXES):
            if not name.isascii():  # A missing file stays in, to be named when it is read.
                names[row] = find(name) or os.fsdecode(name.encode())
            continue
        found = name and name != paths.title and not _has_suffix(name) and find(name)
        names[row] = (
            found if found and (found.lower().endswith(SUFFIXES) or may_be_dicom(found)) else ""
        )
        if not names[row] and name != paths.title and (cells := _row(columns, row)):
            lost += [] if cells[0].startswith(("#", "sep=", "```")) else [row]
    return names, lost


def _row(columns: list[Column], row: int) -> list[str]:
    return [cell for column in columns if (cell := column.cells[row].strip())]


def _headed(columns: list[Column], keys: Iterable[str]) -> list[Column]:
    return [column for key in keys for column in columns if column.key == key]


def _class_name(cell: str) -> str:
    """A whole number comes back from a spreadsheet as 3.0 or 3E+00, and -1 as (1) or 1-."""
    name = " ".join(unicodedata.normalize("NFKC", cell).replace("−", "-").split())
    if re.fullmatch(r"-?\d\.?\d*[eE]\+\d\d", name):
        name = str(float(name))
    name = re.sub(r"^\(1([.,]0+)?\)$|^1([.,]0+)?-$", "-1", name)
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", name)


def title_key(cell: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", cell).lower())


def _has_suffix(cell: str) -> bool:
    return cell.strip().lower().endswith(SUFFIXES + UNREADABLE_SUFFIXES) and cell[:2] != "# "
