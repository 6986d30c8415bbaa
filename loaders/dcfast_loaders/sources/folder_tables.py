"""The tables that lie in a folder of images. Each that names the images is read, or reported."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from dcfast_loaders.sources import earlier
from dcfast_loaders.sources.columns import (
    LABEL_TITLES,
    SPLIT_TITLE_WORDS,
    SPLIT_TITLES,
    is_called,
    looks_like_splits,
)
from dcfast_loaders.sources.files import stem_of
from dcfast_loaders.sources.folder_index import FolderIndex
from dcfast_loaders.sources.layout import SHORT_FORMS, splits_among
from dcfast_loaders.sources.listing import SPREADSHEET_SUFFIXES, Listing
from dcfast_loaders.sources.samples import Group, NoImagesError, Reading, Table
from dcfast_loaders.sources.shard_files import is_columnar
from dcfast_loaders.sources.table import Finder, ImageTable, has_suffixes, read_table
from dcfast_loaders.sources.words import IMAGE_WORDS, qualifiers, side_of, title_key, words
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

# Captions, boxes and metadata often come as one such file for each image.
NOTE_SUFFIXES = (".txt", ".json")
MOST_IN_A_FOLDER, MOST_NOTES = 100, 1000
NAMES_A_SPLIT = re.compile("train|val|test", re.I)
START_BYTES, MOST_TITLES = 2**14, 50
LABEL_NAMES = {"labels", "metadata"}
OR_CHOOSE = " If they are true labels, name their column with data.label_column."
SAVE_AS_CSV = "may hold labels or splits, but is no table that dcfast reads. Save it as CSV."


def tables_in(
    listing: Listing, names: Sequence[str], reading: Reading, known: set[str], groups: list[Group]
) -> list[Table]:
    """The tables that name the images in `groups`. The `known` files are read elsewhere."""
    index = FolderIndex(names, groups, any_suffix=not reading.is_earlier)
    folders = defaultdict(list)
    candidates = _candidates(listing.tables)
    if reading.is_earlier and not reading.label_column:
        candidates = earlier.tables_nearby(listing.root, groups, candidates)
    for name in candidates:
        folder, slash, file = name.rpartition("/")
        if known.isdisjoint((name, file)) and not index.is_left_out(folder + slash):
            folders[folder + slash].append(listing.root / name)
    tables = []
    for folder, paths in folders.items():
        tables += _Shelf(folder, index, reading).tables(paths)
    listing.report_unused(known | {str(table.source.relative_to(listing.root)) for table in tables})
    return tables


def _candidates(tables: list[str]) -> list[str]:
    """Looking into a million notes would take an hour."""
    notes = [name for name in tables if name.lower().endswith(NOTE_SUFFIXES)]
    crowds, lists = Counter(name.rpartition("/")[0] for name in notes), []
    for name in notes:
        folder, _, file = name.rpartition("/")
        is_alone = crowds[folder] <= MOST_IN_A_FOLDER
        if is_alone or NAMES_A_SPLIT.match(file) or not re.search(r"\d", file):
            lists.append(name)
    lists.sort(key=lambda name: (name.count("/"), len(name)))
    others = [name for name in tables if not name.lower().endswith(NOTE_SUFFIXES)]
    return others + lists[:MOST_NOTES]


class _Shelf:
    """The tables in one folder, whose names and ids mean something to each other."""

    def __init__(self, folder: str, index: FolderIndex, reading: Reading) -> None:
        self._folder, self._index, self._reading = folder, index, reading
        self._is_earlier = reading.is_earlier and not reading.label_column
        self._ids: dict[str, str] = {}

    def tables(self, paths: list[Path]) -> list[Table]:
        probes = {path: self._probe(path) for path in paths if not self._is_note(path)}
        for path, probe in list(probes.items()):
            if self._holds_predictions(path, probe):
                advice = "" if "submission" in words(path.stem) else OR_CHOOSE
                logger.info("%s holds predictions, so it is not used.%s", path, advice)
                del probes[path]
        for path, probe in probes.items():
            if len(probes) > 1 and probe and _gives_ids(probe):
                names, _, table = self._read(path)
                self._ids |= dict(zip(map(str.strip, table.columns[0].cells), names, strict=True))
                probe.table.columns = []
        if self._ids:
            probes |= {path: self._probe(path) for path in probes if _is_promising(path)}
        stems = {path.stem: None for path, probe in probes.items() if probe}
        splitting = [s for s in stems if side_of(s) or SHORT_FORMS & set(words(s))]
        lists = {}
        if splitting and not self._is_earlier:
            lists = splits_among(paths[0].parent, (), splitting, may_be_classes=False)
        tables = []
        for path, probe in probes.items():
            if probe:
                # test_scores.csv is no split, unless train_scores.csv lies beside it.
                is_named = path.stem in lists and (
                    len({*lists.values()}) > 1 or not probe.table.columns
                )
                is_plain = bool(side_of(path.stem)) and not qualifiers(path.stem)
                is_list = is_plain or is_named or bool(self._side_of_folder(probe.table))
                tables.append(self._table(probe, is_list=is_list))
            elif self._may_name_images(path):
                tables.append(Table(path, [], str, is_read=False, problem=SAVE_AS_CSV))
        return tables

    def _table(self, found: ImageTable, *, is_list: bool) -> Table:
        """The whole table if its first rows give labels or splits, and else only those rows."""
        path, table = found.table.source, self._by_its_name(found.table, is_list)
        columns = [column for column in table.columns if column.cells]
        is_read = (
            is_list
            or table.is_bare
            or any(c.key in LABEL_TITLES or c.classes or looks_like_splits(c) for c in columns)
            or any(is_called(column, self._reading.label_column) for column in table.columns)
        )
        if is_read:
            logger.info("Reading %s for the images beside it.", path)
            found = self._read(path)
            found.require_titles()
            table = self._by_its_name(found.table, is_list)
        names = list(map(self._finder(path), found.names))
        if is_read and None in names:
            logger.warning(
                "%s names files that are not among the folder's images (%s in all), such as %s.",
                *(path, f"{names.count(None):,}", found.names[names.index(None)]),
            )
        rows = np.array([self._index.rows[name] if name else -1 for name in names], np.int64)
        return replace(table, rows=rows, is_read=is_read)

    def _by_its_name(self, table: Table, is_list: bool) -> Table:
        """A table's name can give its split, or stand in for the title of its only column."""
        stem, name = table.source.stem, set(words(table.source.stem))
        columns = earlier.known_columns(table.columns) if self._is_earlier else table.columns
        is_one_list = is_list and _named_side(stem)
        if [c.title for c in columns] == [None] and name & SPLIT_TITLE_WORDS and not is_one_list:
            column = replace(columns[0], title=stem, cells=_flags_as_sides(table))
            return replace(table, columns=[column], is_bare=False)
        says_labels = "labels" in name and not self._is_earlier
        is_bare = says_labels or (table.is_bare and bool(is_list or name & LABEL_NAMES))
        is_only = sum(not looks_like_splits(column) for column in columns) == 1
        side = _named_side(stem) or self._side_of_folder(table)
        return replace(table, columns=columns, side=side, is_bare=is_bare and is_only)

    def _side_of_folder(self, table: Table) -> str:
        """That of a plain list such as lists/test/files.txt."""
        name = table.source.parent.name
        is_plain = not (self._is_earlier or qualifiers(name) or any(c.title for c in table.columns))
        return _named_side(name) if is_plain and self._index.lies_apart(self._folder) else ""

    def _probe(self, path: Path) -> ImageTable | None:
        """The first rows of a table, if it names the images."""
        if path.suffix.lower() in SPREADSHEET_SUFFIXES:
            return None
        try:
            found = self._read(path, probe=True)
        except NoImagesError as error:
            if error.has_paths and _is_promising(path):
                logger.warning("%s names none of the images beside it, so it is not used.", path)
            return None
        except DataError:
            # Settings are JSON too, and may well have a key called label.
            matters = path.suffix.lower() != ".json" or self._may_name_images(path)
            if matters and _is_promising(path) and not self._is_earlier:
                raise
            return None
        if self._is_earlier:
            return found if earlier.was_read(found, _named_side(path.stem)) else None
        return found if _is_promising(path) or _is_about_images(found, self._index) else None

    def _read(self, path: Path, *, probe: bool = False) -> ImageTable:
        return read_table(path, self._finder(path), self._reading.suffixes, probe=probe)

    def _finder(self, path: Path) -> Finder:
        find = partial(self._index.find, path, self._folder, _named_side(path.stem))
        return lambda written: find(self._ids.get(written, written))

    def _holds_predictions(self, path: Path, probe: ImageTable | None) -> bool:
        """A sample submission's labels are made up, and `dcfast predict` writes a confidence."""
        columns = probe.table.columns if probe else []
        is_chosen = any(is_called(column, self._reading.label_column) for column in columns)
        is_guessed = any(column.key == "confidence" for column in columns) and not is_chosen
        return is_guessed or "submission" in words(path.stem)

    def _is_note(self, path: Path) -> bool:
        is_small = path.suffix.lower() in NOTE_SUFFIXES and not side_of(path.stem)
        return is_small and stem_of(path.stem) in self._index.stems

    def _may_name_images(self, path: Path) -> bool:
        """Of a file that is no table to dcfast, such as a spreadsheet or COCO's JSON."""
        if path.suffix.lower() in SPREADSHEET_SUFFIXES:
            return True
        cells = _first_cells(path)
        cells += [word for cell in cells if " " in cell for word in cell.split()]
        names = (cell.replace("\\", "/") for cell in cells if not cell.isdecimal())
        stems = set(map(stem_of, names)) & self._index.stems
        return len(stems) >= min(3, len(self._index.stems))


def _is_promising(path: Path) -> bool:
    """Whether its name or its header speaks of labels or splits, so that a fault in it matters."""
    name = set(words(path.stem))
    if name & (LABEL_NAMES | SPLIT_TITLE_WORDS) or (
        side_of(path.stem) and not qualifiers(path.stem)
    ):
        return True
    titles = [] if path.suffix.lower() == ".txt" else _first_cells(path)[:MOST_TITLES]
    return not set(map(title_key, titles)).isdisjoint((*LABEL_TITLES, *SPLIT_TITLES))


def _is_about_images(found: ImageTable, index: FolderIndex) -> bool:
    """A few names in a text make no table, and any small number fits an image such as 1.png."""
    cells = [cell.strip() for cell in found.images.cells if cell.strip()]
    if 2 * len(found.names) < len(cells):
        return False
    title = set(words(found.images.title or ""))
    if title & {*IMAGE_WORDS, "id", "file"} or not all(map(str.isdecimal, cells)):
        return True
    enough = min(len(index.stems) / 2, MOST_IN_A_FOLDER)
    return not found.table.columns or len(set(found.names)) >= enough


def _gives_ids(found: ImageTable) -> bool:
    """Whether it is only a key and a path in each row, so that other tables may use the keys."""
    if len(found.table.columns) != 1 or not has_suffixes(found.images):
        return False
    column = found.table.columns[0]
    is_key = column.key.endswith("id") if column.title else column.number == 1
    is_label = column.key in LABEL_TITLES or side_of(found.table.source.stem)
    return is_key and not is_label and len(column.distinct) == len(found.names)


def _flags_as_sides(table: Table) -> list[str]:
    """In train_test_split.txt, 1 marks the side that is named first, if that is enough to train."""
    cells = [cell.strip() for cell in table.columns[0].cells]
    sides = [word for word in words(table.source.stem) if side_of(word)]
    if len(sides) != 2 or set(cells) != {"0", "1"} or sides[0] != "train":
        return cells
    if 3 * cells.count("1") < len(cells):
        return cells
    return [sides[cell == "0"] for cell in cells]


def _named_side(stem: str) -> str:
    """The side of train.csv or test_labels.csv. A name such as train_test.csv has none."""
    sides = {side_of(word) for word in words(stem)} - {None}
    return side_of(stem) or "" if len(sides) == 1 and "trainval" not in words(stem) else ""


def _first_cells(path: Path) -> list[str]:
    """Roughly, whatever the format and even if it is damaged."""
    with suppress(OSError):
        if path.is_file() and not is_columnar(path):
            with path.open("rb") as file:
                text = file.read(START_BYTES).decode(errors="ignore").replace("\0", "")
            return list(filter(None, map(str.strip, re.split(r'[,;|:"\t\r\n]', text))))
    return []
