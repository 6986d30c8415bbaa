"""Read a table of images, however a spreadsheet, an editor or a program laid it out."""

import csv
import json
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain, compress, count, islice, repeat, takewhile
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from dcfast_loaders.images.decode import ARRAY_SUFFIXES, SUFFIXES, UNREADABLE_SUFFIXES
from dcfast_loaders.images.dicom import may_be_dicom
from dcfast_loaders.sources.columns import LABEL_TITLES, PATH_TITLES, SPLIT_TITLES, headed
from dcfast_loaders.sources.files import read_lines
from dcfast_loaders.sources.samples import Column, NoImagesError, Table, columns_of
from dcfast_loaders.sources.shard_files import is_columnar
from dcfast_loaders.sources.words import MASK_WORDS, qualifiers, side_of, title_key, words
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

Finder = Callable[[str], str | None]
"""Gives the image that a cell names, or None."""

IMAGE_TITLES = (*PATH_TITLES, "imageid", "imgid", "id", "name")
KNOWN_TITLES = {*IMAGE_TITLES, *LABEL_TITLES, *SPLIT_TITLES}
ANY_SUFFIX = SUFFIXES + ARRAY_SUFFIXES + UNREADABLE_SUFFIXES
LAST_SPACE, EVERY_SPACE = " ", "  "
# A plain list of paths is a table of one column, so the separator that no path holds comes first.
SEPARATORS = ("\t", ",", ";", "|", LAST_SPACE, EVERY_SPACE)
PROBED_LINES = 500
JSON_SUFFIXES = (".json", ".jsonl")
# One JSON value must be parsed whole, even to see whether it is a table.
MAX_JSON_BYTES = 2**26


class ImageTable(NamedTuple):
    names: list[str]
    """The image in each row that names one."""
    images: Column
    """Their column, as it is written."""
    table: Table
    """The other columns, in those rows."""

    def require_titles(self) -> None:
        """A comma without quotes would otherwise cut a label short."""
        for column in self.table.columns:
            if self.images.title is not None and column.title is None:
                row = next(row for row, cell in enumerate(column.cells) if cell.strip())
                raise DataError(
                    f"{self.table.row_name(row)}: more cells than the header has. "
                    "Put quotes around each."
                )


class Grid(NamedTuple):
    columns: list[Column]
    first_row: int
    """The number that an editor shows for the first row below the header."""


def read_table(
    path: Path, find: Finder, suffixes: tuple[str, ...], *, probe: bool = False
) -> ImageTable:
    """`suffixes` are those of images. With `probe`, only the first rows are read, in silence."""
    try:
        (columns, first_row), place = _read_grid(path, find, probe)
    except (csv.Error, json.JSONDecodeError) as error:
        raise DataError(f"{path} is no valid table ({error}). Check its quotes.") from error
    except RecursionError as error:
        raise DataError(f"{path} is no valid table: its values are nested too deeply.") from error
    is_bare = not any(column.key in KNOWN_TITLES for column in columns)
    if is_bare and _starts_with_titles(columns, place, find):
        columns = [replace(c, title=c.cells[0].strip(), cells=c.cells[1:]) for c in columns]
        first_row += 1
    names, lost = _image_names(columns, columns[place], find, suffixes)
    if lost and not probe:
        logger.warning(
            "%s has rows that name no image in a format that dcfast reads (%s in all). "
            "They are left out, from row %d: %.80r",
            *(path, f"{len(lost):,}", first_row + lost[0], ",".join(_row(columns, lost[0]))),
        )
    if not any(names):
        raise NoImagesError(f"{path} names no image in a format that dcfast reads.")

    def row_name(row: int) -> str:
        return f"{path}, row {next(islice(compress(count(first_row), names), row, None))}"

    images = columns.pop(place)
    others = (replace(column, cells=list(compress(column.cells, names))) for column in columns)
    kept = [column for column in others if not column.cells or any(map(str.strip, column.cells))]
    return ImageTable(
        list(filter(None, names)), images, Table(path, kept, row_name, is_bare=is_bare)
    )


def has_suffixes(column: Column) -> bool:
    return any(map(_has_suffix, column.cells))


def _read_grid(path: Path, find: Finder, probe: bool) -> tuple[Grid, int]:
    """Also returns the place of the column of images."""
    most = PROBED_LINES if probe else None
    if is_columnar(path):
        from dcfast_loaders.sources import parquet  # Only these users wait for pyarrow to load.

        columns = parquet.read_columns(path, most)
    else:
        lines = read_lines(path, most)
        if not (path.suffix.lower() in JSON_SUFFIXES or (lines and lines[0].startswith('{"'))):
            return _text_grid(path, lines, find, probe)
        columns = columns_of(_json_records(path, lines))
    start = [replace(column, cells=column.cells[:PROBED_LINES]) for column in columns]
    return Grid(columns, 1), _image_column(path, start, find)


def _text_grid(path: Path, lines: list[str], find: Finder, probe: bool) -> tuple[Grid, int]:
    """The separator is the one that gives the most files."""
    layouts = {each: _split(lines[:PROBED_LINES], each).columns for each in SEPARATORS}
    # Names without a suffix count only if there are no others, since a label 1 would fit 1.png.
    suffixed = any(has_suffixes(c) and _files(c, find) for cs in layouts.values() for c in cs)

    def fit(separator: str) -> tuple[int, int]:
        counts = [_files(c, find) for c in layouts[separator] if has_suffixes(c) == suffixed]
        return max(counts, default=0), sum(c.key in KNOWN_TITLES for c in layouts[separator])

    separator = max(layouts, key=fit)
    place = _image_column(path, layouts[separator], find)
    grid = _split(lines, separator)
    if grid.first_row + len(grid.columns[0].cells) <= len(lines) and not probe:
        # Some cell has several lines. If it is no note, an open quotation mark ate them.
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    return grid, place


def _image_column(path: Path, columns: list[Column], find: Finder) -> int:
    """The header chooses it, and else the cells do."""
    free = [c for c in columns if not MASK_WORDS & set(words(c.title or ""))]
    free = [c for c in free if c.key not in LABEL_TITLES]
    named = (
        [c for c in headed(columns, PATH_TITLES) if has_suffixes(c) or _files(c, find)]
        or list(filter(has_suffixes, free))
        or headed(columns, IMAGE_TITLES)
    )
    found = [column for column in named or free if _files(column, find)]
    is_titled = all(column.key in IMAGE_TITLES for column in found)
    cells = (cell.strip() for column in found for cell in column.cells[1:])
    if not is_titled and all(cell.isdecimal() for cell in cells if cell):
        # Where images are called by numbers, a label fits some of them too, but it repeats.
        most = max(len(column.distinct) for column in found)
        found = [column for column in found if len(column.distinct) == most]
    if len(found) > 1 and not is_titled:
        raise DataError(f"{path} has several columns that name images. Head one of them 'path'.")
    if found:
        return columns.index(found[0])
    if example := next((cell.strip() for c in named for cell in c.cells if cell.strip()), None):
        raise NoImagesError(
            f"None of the first images in {path} exists, such as {path.parent / example}. "
            "Relative paths start from the list's own folder.",
            has_paths=True,
        )
    raise NoImagesError(f"{path} names no image files. Give one path a line, such as cat/1.jpg.")


def _split(lines: list[str], separator: str) -> Grid:
    """The header is the row above the images that has the most known titles."""
    rows = iter(_rows(lines, separator))
    first = list(islice(rows, PROBED_LINES))
    top = takewhile(lambda row: not any(map(_has_suffix, row)), first)
    scores = [sum(title_key(cell) in KNOWN_TITLES for cell in row) for row in top]
    start = len(scores) - scores[::-1].index(max(scores)) if any(scores) else 0
    titles = [cell.strip() for cell in first[start - 1]] if start else []
    if not (cells := _split_plain(lines, start, separator)):
        # The garbage collector stops looking at a tuple of strings, but not at a list.
        body = [() if r and r[0][:2] == "# " else tuple(r) for r in chain(first[start:], rows)]
        width = max(map(len, [titles, *body]))
        cells = [[row[n] if n < len(row) else "" for row in body] for n in range(width)]
    headers = zip(chain(titles, repeat(None)), cells, count(1))
    return Grid([Column(title, own, number=number) for title, own, number in headers], start + 1)


def _split_plain(lines: list[str], start: int, separator: str) -> list[list[str]] | None:
    """Most large lists have equal rows, and no quotes or comments. One split is twice as fast."""
    if separator in (LAST_SPACE, EVERY_SPACE):
        return None
    text, counts = separator.join(lines), set(map(str.count, lines, repeat(separator)))
    if len(counts) != 1 or '"' in text or "# " in text:
        return None
    cells, width = text.split(separator), counts.pop() + 1
    return [cells[start * width + n :: width] for n in range(width)]


def _rows(lines: list[str], separator: str) -> Iterable[list[str]]:
    if separator == LAST_SPACE:  # Caffe's lists: a path, which may hold spaces, and then a label.
        return (line.rsplit(maxsplit=1) for line in lines)
    if separator == EVERY_SPACE:
        return ([] if line[:2] == "# " else line.split() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _json_records(path: Path, lines: list[str]) -> list[dict[str, object]]:
    """An object in each line, a list of objects or paths, or paths paired with values."""
    first = [line.strip() for line in _json_lines(lines[:PROBED_LINES]) if line.strip()]
    is_rows = len(first) > 1 or path.suffix.lower() != ".json"
    if is_rows and all(line[0] + line[-1] == "{}" for line in first[:2]):
        records = [json.loads(line.strip() or "{}") for line in _json_lines(lines)]
    elif path.stat().st_size > MAX_JSON_BYTES:
        raise NoImagesError(f"{path} has over {MAX_JSON_BYTES:,} bytes. Save it as CSV.")
    else:
        records = json.loads("".join(_json_lines(read_lines(path))))
    title = "label" if side_of(path.stem) and not qualifiers(path.stem) else path.stem
    if isinstance(records, dict) and not any(isinstance(v, list | dict) for v in records.values()):
        return [{"path": name, title: value} for name, value in records.items()]
    if isinstance(records, dict) and all(_is_list_of(str, names) for names in records.values()):
        return [{"path": name, title: key} for key, names in records.items() for name in names]
    if _is_list_of(str, records):
        return [{"path": name} for name in records]
    if not _is_list_of(dict, records):
        raise NoImagesError(f"{path} is no table: each row must be a JSON object. Save it as CSV.")
    return records


def _json_lines(lines: list[str]) -> Iterable[str]:
    return ("\n" if line.startswith(("#", "//", "```")) else line for line in lines)


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, kind) for each in value)


def _starts_with_titles(columns: list[Column], place: int, find: Finder) -> bool:
    """A header of unknown titles names no image, and has no number and no value of its column."""
    first = [column.cells[0].strip() for column in columns if len(column.cells) > 1]
    if len(first) < max(2, len(columns)) or not all(map(words, first)):
        return False
    if columns[0].title is not None or _has_suffix(first[place]) or find(first[place]):
        return False
    below = ([cell.strip() for cell in column.cells[1:PROBED_LINES]] for column in columns)
    return not any(title in cells for title, cells in zip(first, below, strict=True))


def _image_names(
    columns: list[Column], paths: Column, find: Finder, suffixes: tuple[str, ...]
) -> tuple[list[str], list[int]]:
    """Each row's image or an empty string, and the rows that are lost and not mere decoration."""
    names, lost = list(map(str.strip, paths.cells)), list[int]()
    text = "".join(names)
    if "\\" in text:
        names = [name.replace("\\", "/") for name in names]
    endings = set(map(itemgetter(slice(-max(map(len, suffixes)), None)), names))
    if text.isascii() and all(ending.lower().endswith(suffixes) for ending in endings):
        return names, lost
    for row, name in enumerate(names):
        if name.lower().endswith(suffixes):
            if not name.isascii():  # A missing file stays in, to be named when it is read.
                names[row] = find(name) or os.fsdecode(name.encode(errors="replace"))
            continue
        found = name and name != paths.title and not _has_suffix(name) and find(name)
        names[row] = (
            found if found and (found.lower().endswith(suffixes) or may_be_dicom(found)) else ""
        )
        if not names[row] and name != paths.title and (cells := _row(columns, row)):
            lost += [] if cells[0].startswith(("#", "sep=", "```")) else [row]
    return names, lost


def _files(column: Column, find: Finder) -> int:
    return sum(bool(find(cell)) for cell in map(str.strip, column.cells) if cell)


def _row(columns: list[Column], row: int) -> list[str]:
    return [cell for column in columns if column.cells and (cell := column.cells[row].strip())]


def _has_suffix(cell: str) -> bool:
    return cell.strip().lower().endswith(ANY_SUFFIX) and cell[:2] != "# "
