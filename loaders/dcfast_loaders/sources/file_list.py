"""What tables say about images: a file list as the root, or tables that lie in a folder."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from operator import itemgetter
from pathlib import Path

from dcfast_loaders.errors import DataError
from dcfast_loaders.sources.files import ImageFinder
from dcfast_loaders.sources.splits import (
    HELD_OUT,
    TRAIN,
    UNLABELLED,
    SourceSplit,
    into_parts,
    qualifiers,
    side_of,
    words,
)
from dcfast_loaders.sources.table import NoImagesError, Table, has_labels_or_splits, read_table
from dcfast_loaders.stores import FileStore, Names

logger = logging.getLogger(__name__)


def read_list(path: Path, *, labels: bool) -> dict[str, SourceSplit]:
    table = _one_row_a_file(path, read_table(path, ImageFinder(path.parent), labels=labels))
    sides = [side or TRAIN for side in table.sides] if "" in table.sides else table.sides
    if TRAIN not in sides:
        raise DataError(f"{path} has no image whose split is train.")
    return into_parts(
        table.names, table.labels, sides, lambda _, names: (path, _store(path, names))
    )


def listed_images(path: Path) -> FileStore:
    """Every image in the list, whatever its other columns say."""
    table = read_table(path, ImageFinder(path.parent), labels=False, splits=False)
    return _store(path, _one_row_a_file(path, table).names)


def apply_tables(root: Path, tables: Iterable[str], found: Table, *, labels: bool) -> Table:
    """Let the tables in a folder outrank what its subfolders say about its images."""
    said = Table([], [], [])
    used = [table for table in tables if _describes_images(root / table)]
    for table in used:
        find = _ListingFinder(root, table, found)
        try:
            rows = read_table(root / table, find, labels=labels)
        except NoImagesError:
            logger.warning(
                "%s names none of the images beside it, so it is not used.", root / table
            )
            continue
        logger.info("Reading %s for the images beside it.", root / table)
        names = list(map(find, rows.names))
        if None in names:
            logger.warning(
                "%s names images that are not in the folder (%s in all), such as %s.",
                *(root / table, f"{names.count(None):,}", rows.names[names.index(None)]),
            )
        for name, label, side in zip(names, rows.labels, rows.sides, strict=True):
            if name:
                said.names.append(name)
                said.labels.append(label)
                said.sides.append(side or find.side)
    if not said.names:
        return found
    source = f"{root} (by {', '.join(used[:5])})"
    said = _merged(source, said.names, said)
    label_of = {name: label for name, label in zip(said.names, said.labels, strict=True) if label}
    side_of_name = dict(zip(said.names, said.sides, strict=True))
    sides = []
    for name, side in zip(found.names, found.sides, strict=True):
        if side in HELD_OUT and side_of_name.get(name) == TRAIN:
            raise DataError(f"{source} puts {name} on both sides of the split. Choose one.")
        sides.append(side_of_name.get(name) or side)
    if not label_of:
        return Table(found.names, found.labels, sides)
    label_of = _in_the_folders_words(label_of, found)
    # An image with a label is no longer one of those that only pre-train.
    sides = [
        TRAIN if s == UNLABELLED and n in label_of else s
        for n, s in zip(found.names, sides, strict=True)
    ]
    return Table(found.names, [label_of.get(name, "") for name in found.names], sides)


def _describes_images(path: Path) -> bool:
    """A competition's sample submission has labels too, but they are made up."""
    if _named_side(path.stem) and not qualifiers(path.stem):
        return True
    is_table = path.suffix.lower() != ".txt" and "submission" not in words(path.stem)
    return is_table and has_labels_or_splits(path)


def _named_side(stem: str) -> str:
    """The side of train.csv or test_labels.csv. A name such as train_test.csv has none."""
    sides = {side_of(word) for word in words(stem)} - {None}
    return side_of(stem) or "" if len(sides) == 1 and "trainval" not in words(stem) else ""


def _in_the_folders_words(label_of: dict[str, str], found: Table) -> dict[str, str]:
    """Keep the class folders where the tables only number them, or repeat a part of them."""
    folders = {name: label for name, label in zip(found.names, found.labels, strict=True) if label}
    pairs = {(label, folders[name]) for name, label in label_of.items() if name in folders}
    folder_of = dict(pairs)
    agree = 0 < len(pairs) == len(folder_of) == len(set(folder_of.values()))
    if agree and (all(map(str.isdigit, folder_of)) or not folders.keys() <= label_of.keys()):
        return {name: folder_of.get(label, label) for name, label in label_of.items()} | folders
    return label_of


class _ListingFinder:
    """Tables that come with a data set often give only the end of each path, or only an id."""

    def __init__(self, root: Path, table: str, found: Table) -> None:
        self.side = _named_side(Path(table).stem)
        self._table, self._folder = root / table, table[: table.rfind("/") + 1]
        self._on_disk, self._names = ImageFinder(self._table.parent), set(found.names)
        self._found = found
        self._starts = (self._folder, "", f"{self._folder}{self._table.stem}/")

    @cached_property
    def _by_stem(self) -> dict[str, list[tuple[str, str]]]:
        by_stem = defaultdict(list)
        for name, side in zip(self._found.names, self._found.sides, strict=True):
            if name.startswith(self._folder):
                by_stem[name.rpartition("/")[2].partition(".")[0]].append((name, side))
        return by_stem

    def __call__(self, written: str) -> str | None:
        written = written.replace("\\", "/")
        for start in self._starts:
            if start + written in self._names:
                return start + written
        on_disk = self._on_disk(written)
        if on_disk and (name := os.path.normpath(self._folder + on_disk)) in self._names:
            return name
        matches = {
            name: side
            for name, side in self._by_stem.get(written.rpartition("/")[2].partition(".")[0], ())
            for form in (name, name.rpartition(".")[0])
            if f"/{form}".endswith(f"/{written}") or written.endswith(f"/{form}")
        }
        names = [name for name, side in matches.items() if side == self.side] or list(matches)
        if len(names) > 1:
            raise DataError(
                f"In {self._table}, {written!r} could mean {names[0]} or {names[1]}. "
                "Give each image's path from the table's folder."
            )
        return names[0] if names else None


def _one_row_a_file(path: Path, table: Table) -> Table:
    keys: Sequence[str] = table.names
    below = table.names
    if below[0].startswith((".", "/")):
        below = list(map(str.removeprefix, below, repeat(_common_folder(below))))
    # Only paths such as ./a.jpg, a/../b.jpg and /data/a.jpg can be another's second spelling.
    if re.search(r"/(?<=[/.]/)", "/" + "/".join(below)):
        folder = path.parent.resolve()
        keys = [os.path.normpath(n if n[0] == "/" else f"{folder}/{n}") for n in table.names]
    if len(set(keys)) == len(keys):
        return table
    merged = _merged(path, keys, table)
    logger.info(
        "%s has %s rows for %s files. Each file is one sample.",
        *(path, f"{len(keys):,}", f"{len(merged.names):,}"),
    )
    return merged


def _merged(source: object, keys: Sequence[str], table: Table) -> Table:
    """A file is one sample, with one label and on one side, however many rows it has."""
    merged, places = Table([], [], []), dict[str, int]()
    for key, name, label, side in zip(keys, table.names, table.labels, table.sides, strict=True):
        if (place := places.setdefault(key, len(places))) == len(merged.names):
            merged.names.append(name)
            merged.labels.append(label)
            merged.sides.append(side)
        for kind, column, new in (("labels", merged.labels, label), ("splits", merged.sides, side)):
            if new and column[place] not in ("", new):
                raise DataError(
                    f"{source} gives {name} two {kind}, {column[place]!r} and {new!r}. "
                    "A file is one sample, so keep only one."
                )
            column[place] = column[place] or new
    return merged


def _store(path: Path, names: list[str]) -> FileStore:
    """Names are kept below their common folder, which is how files of format 1 know them."""
    folder = "" if path.parent == Path() else f"{path.parent}/"
    starts = set(map(itemgetter(0), names))
    if "." in starts:
        names = [re.sub(r"^(\./)+", "", name) if name[:2] == "./" else name for name in names]
    if "/" in starts:
        names, folder = [name if name[0] == "/" else folder + name for name in names], ""
    prefix = _common_folder(names)
    return FileStore(Names(map(str.removeprefix, names, repeat(prefix)), folder + prefix))


def _common_folder(names: list[str]) -> str:
    return "".join(os.path.commonprefix(names).rpartition("/")[:2])  # noqa: RUF071
