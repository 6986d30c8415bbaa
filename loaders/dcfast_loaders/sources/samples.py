"""What every source hands over: its samples' paths and columns, with no meaning given to them."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from operator import itemgetter
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.dataset.stores import Rows
from dcfast_loaders.images.decode import ARRAY_SUFFIXES, SUFFIXES
from dcfast_loaders.sources.words import title_key
from dcfast_loaders.system.errors import DataError

Texts = NDArray[np.object_]
"""A string for each sample, which is empty where there is nothing to say."""
Folder = tuple[str, ...]
"""The names on the way from the root to a folder."""

REVISION_2_SUFFIXES = (".heic", ".heif", ".hif", ".dcm", ".dicom")
# No class has such a name, and a million captions would fill the memory.
LONGEST_CELL = 1000


class NoImagesError(DataError):
    """The table is about other files, or about none."""

    def __init__(self, message: str, *, has_paths: bool = False) -> None:
        super().__init__(message)
        self.has_paths = has_paths


@dataclass(frozen=True)
class Reading:
    """What the caller asks of the rules."""

    labels: bool = True
    """Without labels, nothing that is wrong with the classes is an error."""
    label_column: str | None = None
    revision: int | None = None
    """That of the rules: 1 or 2 for an earlier release's, and otherwise today's."""

    @property
    def is_earlier(self) -> bool:
        return self.revision in (1, 2)

    @property
    def suffixes(self) -> tuple[str, ...]:
        if self.revision == 1:
            return tuple(suffix for suffix in SUFFIXES if suffix not in REVISION_2_SUFFIXES)
        return SUFFIXES if self.is_earlier else SUFFIXES + ARRAY_SUFFIXES


@dataclass(eq=False)
class Column:
    title: str | None
    """None where the header does not reach, or there is none."""
    cells: list[str]
    """None at all if the column holds something else than one short value in each row."""
    classes: Sequence[str] = ()
    """The names that the source declares for its values, in its own order."""
    number: int = 0
    """Its place in a text table, counted from 1."""

    @property
    def key(self) -> str:
        return title_key(self.title or "")

    @property
    def name(self) -> str:
        return self.title or str(self.number)

    @cached_property
    def distinct(self) -> list[str]:
        return list(dict.fromkeys(self.cells))

    def named(self, classes: Sequence[str], source: object) -> "Column":
        """With each number replaced by the class that `source` gives it."""
        names = {"": ""}
        for cell in filter(None, self.distinct):
            is_known = cell.isdecimal() and int(cell) < len(classes)
            if not (is_known or cell.startswith("-")):
                raise DataError(
                    f"The column {self.name!r} has the label {cell}, but {source} names only "
                    f"{len(classes):,} classes, which are numbered from 0."
                )
            names[cell] = classes[int(cell)] if is_known else ""
        return replace(self, cells=list(map(names.__getitem__, self.cells)), classes=classes)


@dataclass(eq=False)
class Table:
    """Columns that say something about samples."""

    source: Path
    columns: list[Column]
    row_name: Callable[[int], str]
    """Where a person finds a row."""
    rows: Rows | None = None
    """The sample that each row is about, or -1. None means one row for each sample, in order."""
    side: str = ""
    """The split that the table's own name puts its samples in."""
    is_bare: bool = False
    """Whether a column needs no title to be the labels, if it is the only one."""
    is_read: bool = True
    """False if it gives neither labels nor splits, so that only its first rows were looked at."""
    problem: str = ""
    """Why it has no columns, as the rest of a sentence that begins with its path."""


@dataclass(eq=False)
class Group:
    """The samples in one folder."""

    folder: Folder
    rows: Rows
    files: list[str]
    side: str = ""

    @property
    def prefix(self) -> str:
        return "".join(f"{name}/" for name in self.folder)


@dataclass(eq=False)
class Samples:
    source: Path
    names: Sequence[str]
    """What messages call each sample."""
    base: Path
    """Where the paths start from."""
    groups: list[Group]
    folders_give: Literal["nothing", "splits", "splits and classes"]
    table: Table | None = None
    """The samples' own columns."""
    tables_beside: Callable[[list[Group]], list[Table]] = field(default=lambda _: [])
    """Finds the tables that lie among the files, once it is known which files are used."""


def texts(count: int, value: str = "") -> Texts:
    every = np.empty(count, object)
    every.fill(value)  # np.full would make a string for each.
    return every


def rows_of(groups: Iterable[Group]) -> Rows:
    return np.sort(np.concatenate([np.zeros(0, np.int64), *(group.rows for group in groups)]))


def one_line(name: str) -> str:
    """Names are printed among other lines, where a line break in one could forge another."""
    return " ".join(name.splitlines())


def grouped(paths: Sequence[str], side: str = "", start: int = 0) -> list[Group]:
    """Sort paths into their folders. `start` is the row of the first."""
    folders = list(map(itemgetter(0), map(str.rpartition, paths, repeat("/"))))
    numbers = {folder: number for number, folder in enumerate(dict.fromkeys(folders))}
    owners = np.fromiter(map(numbers.__getitem__, folders), np.int64, len(paths))
    del folders
    members = np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum())
    groups, every = [], np.array(paths, object)
    for folder, rows in zip(numbers, members, strict=False):
        files = list(map(str.removeprefix, every[rows].tolist(), repeat(f"{folder}/")))
        parts = tuple(part for part in re.findall(r"^/?[^/]+|[^/]+", folder) if part != ".")
        groups.append(Group(parts, rows + start, files, side))
    return groups


def columns_of(records: Iterable[Mapping[str, object]]) -> list[Column]:
    """Rows of typed values, such as JSON objects, as a text table would hold them."""
    cells: dict[str, list[str]] = {}
    unread, count = set(), 0
    for record in records:
        for title, value in record.items():
            own, text = cells.setdefault(title, []), cell_text(value)
            if text is None:
                unread.add(title)
            elif title not in unread:
                own += [*repeat("", count - len(own)), text]
        count += 1
    return [
        Column(str(title), [] if title in unread else own + [""] * (count - len(own)))
        for title, own in cells.items()
    ]


def cell_text(value: object) -> str | None:
    """None for what no cell can hold, such as several values."""
    if isinstance(value, list | tuple) and len(value) < 2:
        value = value[0] if value else None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        if value.is_integer():
            return str(int(value))
        # 0.1 is written as 0.1, whether it was stored in 32 bits or in 64.
        return str(np.float32(value) if float(np.float32(value)) == value else value)
    if isinstance(value, str | int) and len(text := str(value)) <= LONGEST_CELL:
        return text.replace("\0", "")
    return None
