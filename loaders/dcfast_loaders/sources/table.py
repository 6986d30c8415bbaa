"""Find the table in a file list, however a spreadsheet or an editor laid it out."""

import csv
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from dcfast_loaders.decode import SUFFIXES
from dcfast_loaders.errors import DataError
from dcfast_loaders.sources.text import read_lines

logger = logging.getLogger(__name__)

# A plain list of paths is a table of one column, so the separator that no path holds comes first.
SEPARATORS = "\t,;| "
PROBED_LINES = 500
_IMAGE_WITHIN = re.compile("|".join(map(re.escape, SUFFIXES)), re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    titles: list[list[str]]
    """The rows above the first image."""
    rows: list[list[str]]
    lines: list[int]
    """Each row's line in the file."""
    path_column: int

    def column(self, number: int) -> list[str]:
        return [row[number] if number < len(row) else "" for row in self.rows]


def read_table(path: Path) -> Table:
    lines = read_lines(path)
    try:
        separator, column = _find_paths(lines, path)
        table, skipped = Table([], [], [], column), []
        for line, row in _rows(lines, separator):
            if any("\n" in cell and _IMAGE_WITHIN.search(cell) for cell in row):
                raise DataError(f"{path}: a quotation mark above line {line} is not closed.")
            if column < len(row) and _is_image(row[column]):
                table.rows.append(row)
                table.lines.append(line)
            elif not table.rows:
                table.titles.append(row)
            elif row not in table.titles and not row[0].startswith("#"):
                skipped.append(line)
    except csv.Error as error:
        raise DataError(f"{path} is not valid CSV: {error}.") from error
    if skipped:
        logger.warning(
            "%s has lines that name no image (%d in all). They are left out, from line %d: %.80r",
            *(path, len(skipped), skipped[0], lines[skipped[0] - 1].strip()),
        )
    return table


def as_posix(cell: str) -> str:
    """The path with forward slashes, and spelt in UTF-8 on disk whatever the locale."""
    return os.fsdecode(cell.replace("\\", "/").encode())


def _find_paths(lines: list[str], path: Path) -> tuple[str, int]:
    """Return the separator and column under which the most cells name files that exist."""
    found: Counter[tuple[str, int]] = Counter()
    named = []
    for separator in SEPARATORS:
        for _, row in _rows(islice(lines, PROBED_LINES), separator):
            for column, cell in enumerate(row):
                if _is_image(cell):
                    named.append(path.parent / as_posix(cell))
                    # Unlike Path.is_file, this takes a name that is too long as absent.
                    found[separator, column] += os.path.isfile(named[-1])  # noqa: PTH113
    if not named:
        raise DataError(f"{path} names no image files. Give one path a line, such as cat/1.jpg.")
    best, count = found.most_common(1)[0]
    if not count:
        raise DataError(
            f"None of the first images in {path} exists, such as {named[0]}. "
            "Relative paths start from the list's own folder."
        )
    return best


def _rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not blank, with their line numbers."""
    numbered: Iterator[tuple[int, list[str]]]
    if separator == " ":  # Caffe's lists: a path, which may hold spaces, and then a label.
        numbered = enumerate((line.rsplit(maxsplit=1) for line in lines), 1)
    else:
        numbered = _csv_rows(lines, separator)
    for line, cells in numbered:
        row = [cell.strip() for cell in cells]
        if any(row):
            yield line, row


def _csv_rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, cells


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES) and not cell.startswith("# ")
