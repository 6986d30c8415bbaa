"""Read a table of images, however a spreadsheet or an editor laid it out.

A header says what each column is. Only where it is silent do the cells decide.
"""

import csv
import json
import logging
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress, islice, product, repeat, takewhile, zip_longest
from operator import not_
from pathlib import Path

from dcfast_loaders.decode import SUFFIXES
from dcfast_loaders.errors import DataError
from dcfast_loaders.sources.files import read_lines
from dcfast_loaders.sources.listing import UNREADABLE_SUFFIXES
from dcfast_loaders.sources.splits import MASK_WORDS, TRAIN, UNLABELLED, qualifiers, side_of, words

logger = logging.getLogger(__name__)

Finder = Callable[[str], str | None]
"""Gives the image that a cell names, or None."""

# Titles are in order of preference, and compared in lower case without spaces or punctuation.
PATH_TITLES = (
    *map("".join, product(("", "image", "img"), ("path", "filepath", "filename", "file"))),
    *("image", "img", "imagename", "imgname"),
)
ID_TITLES = ("imageid", "imgid", "id", "name")
LABEL_TITLES = (
    *("label", "labels", "class", "classname", "labelname", "category", "target"),
    *("classid", "labelid", "wnid", "classlabel", "categoryname", "categoryid"),
)
SPLIT_TITLES = ("split", "subset", "set")
KNOWN_TITLES = {*PATH_TITLES, *ID_TITLES, *LABEL_TITLES, *SPLIT_TITLES}
SPLIT_TITLE_WORDS = {"split", "subset", "partition", "fold", "kfold"}
NO_LABEL = re.compile(
    r"-\d*|\?+|<?n/?a>?|#n/a|nan|null|none|nil|\\n|unknown|missing|un.?labell?ed|no.?label", re.I
)
# A plain list of paths is a table of one column, so the separator that no path holds comes first.
SEPARATORS = "\t,;| "
JSON_LINES = "{"
PROBED_LINES = 500
# So few that the rows are freed before the garbage collector has looked at them.
ROWS_AT_ONCE = 256
_IMAGE_SUFFIXES = SUFFIXES + UNREADABLE_SUFFIXES
_IMAGE_WITHIN = re.compile("|".join(map(re.escape, SUFFIXES)), re.I)


class NoImagesError(DataError):
    """The table is about other files, or about none."""


@dataclass(frozen=True)
class Table:
    """The rows that name an image. An empty label or side is one that the row does not give."""

    names: list[str]
    labels: list[str]
    sides: list[str]


@dataclass(frozen=True)
class Layout:
    """The top of a table, as one separator divides it."""

    separator: str
    header: list[str]
    start: int
    """The number of rows down to the header."""
    columns: list[tuple[str, ...]]

    @property
    def titles(self) -> list[str]:
        return [_title(cell) for cell in self.header]

    def titled(self, wanted: Iterable[str]) -> list[int]:
        titles = self.titles
        return [c for title in wanted for c in range(len(titles)) if titles[c] == title]

    def has_suffixes(self, column: int) -> bool:
        return any(map(_has_suffix, self.columns[column]))

    def count_files(self, column: int, find: Finder) -> int:
        return sum(bool(find(cell)) for cell in self.columns[column] if cell)


def read_table(path: Path, find: Finder, *, labels: bool, splits: bool = True) -> Table:
    """Without `labels` or `splits`, nothing that is wrong with those columns is an error."""
    lines = read_lines(path)
    try:
        layout, column = _find_paths(path, lines[:PROBED_LINES], find)
        columns = _read_columns(path, lines, layout, column)
    except (csv.Error, json.JSONDecodeError) as error:
        raise DataError(f"{path} is not a valid table: {error}.") from error

    def line_of(row: int) -> int:
        return next(islice(_numbered(lines, layout.separator), layout.start + row, None))[0]

    names, unnamed = _image_names(columns, column, layout.header, find)
    if unnamed:
        logger.warning(
            "%s has lines that name no image in a format that dcfast reads (%s in all). "
            "They are left out, from line %d: %.80r",
            *(path, f"{len(unnamed):,}", line := line_of(unnamed[0]), lines[line - 1].strip()),
        )
    if not any(names):
        raise DataError(f"{path} names no image in a format that dcfast reads.")
    others = {c: list(compress(cells, names)) for c, cells in enumerate(columns) if c != column}

    def fault(column: int, cell: str, what: str) -> DataError:
        row = list(compress(range(len(names)), names))[others[column].index(cell)]
        return DataError(f"{path}, line {line_of(row)}: {what}")

    kept = list(filter(None, names))
    classes, sides = _interpret(path, layout, others, fault, labels) if splits else ([], [])
    return Table(kept, classes or [""] * len(kept), sides or [""] * len(kept))


def has_labels_or_splits(path: Path) -> bool:
    """Whether a table's header has a column of labels or splits beside one of images."""
    with suppress(DataError, csv.Error, json.JSONDecodeError):
        for layout in _layouts(read_lines(path)[:PROBED_LINES]):
            every = range(len(layout.columns))
            images = layout.titled(PATH_TITLES + ID_TITLES) or any(map(layout.has_suffixes, every))
            splits = (_is_split(*pair) for pair in zip(layout.header, layout.columns, strict=False))
            if images and (layout.titled(LABEL_TITLES) or any(splits)):
                return True
    return False


def _layouts(lines: list[str]) -> Iterator[Layout]:
    """The header is the row above the images that has the most titles."""
    is_json = bool(lines) and lines[0].startswith('{"')
    for separator in JSON_LINES if is_json else SEPARATORS:
        rows = [[cell.strip() for cell in row] for row in _rows(lines, separator)]
        top = takewhile(lambda row: not any(map(_has_suffix, row)), rows)
        scores = [sum(_title(cell) in KNOWN_TITLES for cell in row) for row in top]
        start = len(scores) - scores[::-1].index(max(scores)) if any(scores) else 0
        header = rows[start - 1] if start else []
        columns = zip_longest(header, *rows[start:], fillvalue="")
        yield Layout(separator, header, start, [column[1:] for column in columns])


def _find_paths(path: Path, lines: list[str], find: Finder) -> tuple[Layout, int]:
    """The separator is the one that gives the most files. Then the header chooses the column."""
    layouts = list(_layouts(lines))

    def files(layout: Layout, suffixed: bool) -> int:
        columns = (c for c in range(len(layout.columns)) if layout.has_suffixes(c) == suffixed)
        return max((layout.count_files(column, find) for column in columns), default=0)

    suffixed = any(files(layout, True) for layout in layouts)
    layout = max(layouts, key=lambda each: (files(each, suffixed), len(each.titled(KNOWN_TITLES))))
    exists = cache(partial(layout.count_files, find=find))
    titled = layout.titled(PATH_TITLES)
    if named := [c for c in titled if layout.has_suffixes(c) or exists(c)]:
        found = [c for c in named if exists(c)][:1]
    else:
        masks = [c for c, title in enumerate(layout.header) if MASK_WORDS & set(words(title))]
        taken = masks + layout.titled(LABEL_TITLES)
        free = [c for c in range(len(layout.columns)) if c not in taken]
        named = [c for c in free if layout.has_suffixes(c)]
        found = (
            list(filter(exists, named))
            or list(filter(exists, layout.titled(ID_TITLES)))[:1]
            or ([] if named or titled else list(filter(exists, free)))
        )
    if len(found) > 1:
        raise DataError(f"{path} has several columns that name images. Head one of them 'path'.")
    if found:
        return layout, found[0]
    if example := next((cell for c in named or titled for cell in layout.columns[c] if cell), None):
        raise NoImagesError(
            f"None of the first images in {path} exists, such as {path.parent / example}. "
            "Relative paths start from the list's own folder."
        )
    raise NoImagesError(f"{path} names no image files. Give one path a line, such as cat/1.jpg.")


def _read_columns(path: Path, lines: list[str], layout: Layout, paths: int) -> list[list[str]]:
    """Work on whole columns, in C, is what keeps a list nearly as cheap as a folder."""
    columns: list[list[str]] = [[] for _ in layout.columns]
    rows, count = islice(_rows(lines, layout.separator), layout.start, None), 0
    while chunk := list(islice(rows, ROWS_AT_ONCE)):
        columns += [[""] * count for _ in range(len(columns), max(map(len, chunk)))]
        count += len(chunk)
        cells = zip_longest(*chunk, fillvalue="")
        for number, column in enumerate(columns):
            new = next(cells, ("",) * len(chunk))
            column.extend(new if number == paths else map(sys.intern, new))
    if layout.start + count < len(lines):  # Some cell runs over several lines.
        for line, row in _numbered(lines, layout.separator):
            for cell in row:
                # An open quotation mark swallows rows, where a note of several lines has words.
                if "\n" in cell.strip() and (
                    _IMAGE_WITHIN.search(cell) or '"' not in lines[line - 1]
                ):
                    raise DataError(f"{path}: a quotation mark above line {line} is not closed.")
    return columns


def _image_names(
    columns: list[list[str]], paths: int, header: list[str], find: Finder
) -> tuple[list[str], list[int]]:
    """Each row's image or an empty string, and the rows that are lost and not mere decoration."""
    names, unnamed = list(map(str.strip, columns[paths])), []
    text = "".join(names)
    if "\\" in text:
        names = [name.replace("\\", "/") for name in names]
    usual: Iterable[bool] = map(str.endswith, map(str.lower, names), repeat(SUFFIXES))
    if not text.isascii() or "# " in "".join(columns[0]):
        pairs = zip(usual, names, columns[0], strict=True)
        usual = (ok and name.isascii() and first[:2] != "# " for ok, name, first in pairs)
    for row in list(compress(range(len(names)), map(not_, usual))):
        name, names[row] = names[row], ""
        cells = [cell for column in columns if (cell := column[row].strip())]
        if not cells or cells[0].startswith("# ") or cells == list(filter(None, header)):
            continue
        if name.lower().endswith(SUFFIXES):
            # A missing file stays in, to be named when it is read.
            names[row] = find(name) or os.fsdecode(name.encode())
        elif name and not _has_suffix(name) and (found := find(name)) and _may_be_image(found):
            names[row] = found
        elif not cells[0].startswith(("#", "sep=", "```")):
            unnamed.append(row)
    return names, unnamed


def _interpret(
    path: Path,
    layout: Layout,
    columns: dict[int, list[str]],
    fault: Callable[[int, str, str], DataError],
    with_labels: bool,
) -> tuple[list[str], list[str]]:
    """Each row's label and side. Either list is empty if the table has no such column."""
    values = {c: dict.fromkeys(cells) for c, cells in columns.items() if any(map(str.strip, cells))}
    header = dict(enumerate(layout.header))
    if header and (beyond := [column for column in values if column not in header]):
        cell = next(filter(str.strip, values[beyond[0]]))
        raise fault(beyond[0], cell, "more cells than the header has. Put quotes around each.")
    splits = [c for c in layout.titled(SPLIT_TITLES) if c in values][:1] or [
        c for c in values if _is_split(header.get(c, ""), values[c])
    ]
    unused = [column for column in values if column not in splits and with_labels]
    labels = [c for c in layout.titled(LABEL_TITLES) if c in unused] if header else unused
    rivals = [c for c in labels if not header or _title(header[c]) == _title(header[labels[0]])]
    if len(rivals) > 1 or len(splits) > 1:
        raise DataError(
            f"{path} has several columns that could be {'splits' if splits[1:] else 'labels'}. "
            "In its first line, head one column 'path', one 'label', and any split 'split'."
        )
    if unused and not labels:
        names = ", ".join(repr(header[column]) for column in unused[:5])
        logger.warning("%s has no column headed 'label', so it gives none. It has %s.", path, names)

    classes, sides = [], []
    for column in labels[:1]:
        meaning = _class_names(path, values[column])
        classes = list(map(meaning.__getitem__, columns[column]))
    for column in splits:
        meaning = {cell: side_of(cell) or "" for cell in values[column]}
        for cell in (cell for cell, side in meaning.items() if not side):
            # A row with neither a split nor a label only pre-trains.
            rows = compress(classes or repeat(with_labels), map(cell.__eq__, columns[column]))
            if any(rows) or (cell.strip() and not NO_LABEL.fullmatch(cell.strip())):
                name = repr(header[column]) if header else column + 1
                raise fault(
                    column,
                    cell,
                    f"the split is {cell.strip()!r}, not train, val or test. "
                    f"If the column {name} is no split, rename or remove it.",
                )
        sides = list(map(meaning.__getitem__, columns[column]))
    if UNLABELLED in sides:
        classes = ["" if s == UNLABELLED else c for c, s in zip(classes, sides, strict=False)]
        sides = [TRAIN if side == UNLABELLED else side for side in sides]
    return classes, sides


def _is_split(title: str, cells: Iterable[str]) -> bool:
    """By its title, as `fold` or `is_test`, or by cells that name splits."""
    plain = side_of(title) not in (None, UNLABELLED) and qualifiers(title) <= {"is", "in", "or"}
    if plain or SPLIT_TITLE_WORDS & set(words(title)):
        return True
    distinct = list(islice(filter(str.strip, dict.fromkeys(cells)), 20))
    plain_sides = {side_of(cell) for cell in distinct if not qualifiers(cell)} - {None, UNLABELLED}
    if TRAIN in plain_sides and len(plain_sides) > 1:
        return True
    sides = set(map(side_of, distinct)) - {UNLABELLED}
    fits = None not in sides and bool(plain_sides or len(sides) > 1)
    return fits and _title(title) not in LABEL_TITLES


def _class_names(path: Path, cells: Iterable[str]) -> dict[str, str]:
    names = {cell: _class_name(cell) for cell in cells}
    marks = set(filter(NO_LABEL.fullmatch, names.values()))
    if set(names.values()) - (marks - {"-1"}) - {""} in ({"-1", "1"}, {"-1", "+1"}):
        marks.remove("-1")  # Two classes, in the usual way of writing them.
    if marks:
        logger.info("In %s, %s means no label.", path, " or ".join(map(repr, sorted(marks))))
    return {cell: "" if name in marks else name for cell, name in names.items()}


def _class_name(cell: str) -> str:
    """A whole number comes back from a spreadsheet as 3.0 or 3E+00, and -1 as (1) or 1-."""
    name = " ".join(unicodedata.normalize("NFKC", cell).replace("−", "-").split())
    if re.fullmatch(r"-?\d\.?\d*[eE]\+\d\d", name):
        name = str(float(name))
    name = re.sub(r"^\(1([.,]0+)?\)$|^1([.,]0+)?-$", "-1", name)
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", name)


def _rows(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == JSON_LINES:
        return _json_rows(lines)
    if separator == " ":  # Caffe's lists: a path, which may hold spaces, and then a label.
        return (line.rsplit(maxsplit=1) for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _json_rows(lines: Iterable[str]) -> Iterator[list[str]]:
    records = [json.loads(line.strip() or "{}") for line in lines]
    if not all(isinstance(record, dict) for record in records):
        raise csv.Error("each line must be a JSON object")
    yield (keys := list(dict.fromkeys(key for record in records for key in record)))
    for record in records:
        yield ["" if record.get(key) is None else str(record[key]) for key in keys]


def _numbered(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line that it ends on."""
    rows = _rows(lines, separator)
    for number, row in enumerate(rows, separator != JSON_LINES):
        yield getattr(rows, "line_num", number), row


def _title(cell: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", cell).lower())


def _has_suffix(cell: str) -> bool:
    return cell.lower().endswith(_IMAGE_SUFFIXES) and not cell.startswith("# ")


def _may_be_image(name: str) -> bool:
    return Path(name).suffix.lower() in ("", *SUFFIXES)
