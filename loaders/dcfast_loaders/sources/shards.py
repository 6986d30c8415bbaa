"""Parquet, Arrow and WebDataset shards as a data set, in the order that a folder would give."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import Names, Rows
from dcfast_loaders.images.decode import ARRAY_SUFFIXES
from dcfast_loaders.sources import earlier
from dcfast_loaders.sources.classes import SYNSET, class_order, imagenet_synsets
from dcfast_loaders.sources.columns import NO_LABEL, PATH_TITLES, label_column
from dcfast_loaders.sources.files import read_lines, report_left_out
from dcfast_loaders.sources.folder_tables import tables_in
from dcfast_loaders.sources.layout import OUTSIDE
from dcfast_loaders.sources.listing import Listing
from dcfast_loaders.sources.masks import without_notes
from dcfast_loaders.sources.rules import Meaning, build_dataset, understand
from dcfast_loaders.sources.samples import (
    Column,
    Group,
    NoImagesError,
    Reading,
    Samples,
    Table,
    grouped,
    rows_of,
)
from dcfast_loaders.sources.shard_files import (
    ShardName,
    damaged,
    is_columnar,
    is_shard,
    promised_lengths,
    report_unread,
    require_fetched,
    require_whole_series,
    shard_order,
    shards_by_side,
)
from dcfast_loaders.sources.shard_index import ShardIndex, ShardStore, index_shards, reader_of
from dcfast_loaders.sources.webdataset import TABLES, UNUSED
from dcfast_loaders.sources.words import HELD_OUT, TRAIN, UNLABELLED, side_of
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

# A data set's page comes with a few figures. More images than this are the data themselves.
MOST_FIGURES = 20
CLASS_LISTS = ("classnames.txt", "classes.txt")
ABOUT_SHARDS = (*CLASS_LISTS, "_info.json", "dataset_info.json")
# What `datasets` leaves beside its shards when it maps or filters them.
SCRATCH = re.compile(r"(.*/)?cache-\w+\.arrow")


class Shards(NamedTuple):
    root: Path
    """A folder, a list of shards or one shard."""
    paths: list[Path]
    listing: Listing | None = None

    @property
    def folder(self) -> Path:
        return self.root if self.root.is_dir() else self.root.parent


def shards_of_file(path: Path) -> Shards | None:
    """One shard, or those that a text file lists. None for any other file."""
    if not path.is_file():
        return None
    if is_shard(path.name):
        return None if _names_files(path) else Shards(path, [path])
    with path.open("rb") as file:
        if not is_shard(os.fsdecode(file.readline(4096)).strip()):
            return None
    lines = filter(None, map(str.strip, read_lines(path)))
    return Shards(path, list(dict.fromkeys(path.parent / line for line in lines)))


def shards_of_folder(root: Path, listing: Listing) -> Shards | None:
    """None for a folder of image files, even if the archives that they came in lie beside them."""
    names = [name for name in listing.shards if not SCRATCH.fullmatch(name)]
    paths = sorted((root / name for name in names), key=shard_order)
    parquet, tars = list(filter(is_columnar, paths)), [p for p in paths if not is_columnar(p)]
    loose = sum(map(len, listing.images.values()))
    # img2dataset puts a table of captions beside each tar, and a folder may have metadata.parquet.
    if parquet and (tars or loose) and not _holds_images(parquet[0]):
        parquet = []
    if loose:
        counted = any(int(ShardName.of(tar).digits or 2) < 2 for tar in tars)
        if not (parquet or counted):
            return None
        if loose > MOST_FIGURES:
            report_unread(parquet or tars, "the image files beside them are read")
            return None
        folder, files = next(iter(listing.images.items()))
        report_left_out(loose, root / folder / files[0], "the shards beside them are read")
        tars = tars if counted else []
    if parquet and tars:
        raise DataError(
            f"{root} holds both Parquet and tar files, such as {parquet[0]} and {tars[0]}. "
            "Name a folder that holds one kind."
        )
    return Shards(root, parquet or tars, listing) if parquet or tars else None


def shard_images(shards: Shards) -> Split:
    """Every image of every split, in the shards' own order."""
    indexes = _index(shards, shards.paths, None)
    if shards.listing:
        shards.listing.report_unused({*ABOUT_SHARDS, *shards.listing.shards})
    groups = without_notes(shards.root, grouped(_members(indexes)))
    return _split(shards, indexes, rows_of(groups))


def read_shards(shards: Shards, reading: Reading) -> Dataset:
    """Only the held-out split in use is read, since reading a shard may mean copying it."""
    by_side = _by_side(shards, reading)
    indexes: list[ShardIndex] = []
    groups: list[Group] = []
    scored = ""
    for side in (side for side in ("", TRAIN, UNLABELLED, *HELD_OUT) if side in by_side):
        if scored:
            report_unread(by_side[side], f"{scored} is the held-out split in use", logging.INFO)
            continue
        own = _index(shards, by_side[side], reading.label_column)
        groups += _groups(own, side, sum(len(index.locations) for index in indexes), reading)
        indexes += own
        if (
            side in HELD_OUT
            and reading.labels
            and _has_labels(_table(shards, own, reading), reading)
        ):
            scored = side

    table = _table(shards, indexes, reading)
    names = Names(_image_names(indexes, f"{shards.folder}/"))
    samples = Samples(shards.root, names, shards.root, groups, "splits and classes", table)
    if shards.listing and not reading.is_earlier:
        known = {*ABOUT_SHARDS, *shards.listing.shards}
        samples.tables_beside = partial(tables_in, shards.listing, names, reading, known)
    meaning = understand(samples, reading)
    order = _name_and_order(shards, indexes, meaning, reading)
    return build_dataset(meaning, lambda _, rows: _split(shards, indexes, rows), reading, order)


def _by_side(shards: Shards, reading: Reading) -> dict[str, list[Path]]:
    common = Path(os.path.commonpath([path.absolute().parent for path in shards.paths]))
    try:
        by_side = shards_by_side(shards.root if shards.root.is_dir() else common, shards.paths)
    except DataError:
        if not reading.is_earlier:
            raise
        return {TRAIN: sorted(shards.paths, key=shard_order)}  # Names such as tr meant nothing.
    if TRAIN in by_side or "" in by_side:
        for side, promised in shards_by_side(shards.root, [*promised_lengths(shards.root)]).items():
            if side not in by_side:
                report_unread(promised, "they are listed in _info.json, but missing")
        return by_side
    # Whoever names one file, or the split's own folder, means to train on it.
    (side, paths), *others = by_side.items()
    is_named = not shards.root.is_dir() or side_of(shards.root.absolute().name) == side
    if others or not (is_named or side == UNLABELLED):
        raise DataError(
            f"{shards.root} has held-out shards such as {paths[0].name}, but none for training. "
            "Add those, or give a text file that lists the shards to train on, one a line."
        )
    return {TRAIN: paths}


def _index(shards: Shards, paths: list[Path], label_column: str | None) -> list[ShardIndex]:
    if shards.root.is_dir():
        require_whole_series(paths, shards.paths)
    indexes, counts, examples = index_shards(paths, label_column), Counter[str](), dict[str, str]()
    promised: dict[Path, int] = {}
    for folder in {path.parent for path in paths}:
        promised |= promised_lengths(folder)
    for shard, contents, *_ in indexes:
        held = len(contents.names)
        for reason, (count, name) in contents.left_out.items():
            held, counts[reason] = held + count * (reason != UNUSED), counts[reason] + count
            examples.setdefault(reason, f"{shard}/{name}")
        if held < promised.get(shard, 0):
            raise damaged(shard, f"it has {held:,} of the {promised[shard]:,} images in _info.json")
    if not any(index.contents.names for index in indexes):
        example = next(iter(examples.values()), None)
        raise DataError(
            f"{paths[0]} holds no images{f', but only files such as {example}' if example else ''}."
            " If it is an archive of something else, unpack it and name the folder."
        )
    for reason, count in counts.items():
        level = logging.INFO if reason == UNUSED else logging.WARNING
        kind = "file" if reason in (UNUSED, TABLES) else "image"
        report_left_out(count, examples[reason], reason, level, kind=kind)
    return indexes


def _groups(indexes: Sequence[ShardIndex], side: str, start: int, reading: Reading) -> list[Group]:
    if not reading.is_earlier:
        return grouped(_members(indexes), side, start)
    members = [""] * sum(len(index.locations) for index in indexes)
    members = members if is_columnar(indexes[0].shard) else _members(indexes)
    sides = earlier.sides_in_shard(side, _columns(indexes), members)
    arrays = (member.lower().endswith(ARRAY_SUFFIXES) for member in members)
    sides = [OUTSIDE if is_array else side for side, is_array in zip(sides, arrays, strict=True)]
    return earlier.unplaced([OUTSIDE] * start + sides)


def _members(indexes: Sequence[ShardIndex]) -> list[str]:
    return list(chain.from_iterable(index.contents.names for index in indexes))


def _columns(indexes: Sequence[ShardIndex]) -> list[Column]:
    """The shards' columns, end to end. Each shard may number its classes in its own way."""
    cells: dict[str | None, list[str]] = defaultdict(list)
    classes: dict[str | None, dict[str, None]] = defaultdict(dict)
    count, has_cells = 0, set()
    for shard, contents, *_ in indexes:
        for column in contents.columns:
            own = cells[column.title]
            if column.cells:
                own += [""] * (count - len(own))
                own += column.named(column.classes, shard).cells if column.classes else column.cells
                classes[column.title] |= dict.fromkeys(column.classes)
                has_cells.add(column.title)
        count += len(contents.names)
    for title in has_cells:
        cells[title] += [""] * (count - len(cells[title]))
    return [Column(title, own, tuple(classes[title])) for title, own in cells.items()]


def _table(shards: Shards, indexes: Sequence[ShardIndex], reading: Reading) -> Table:
    table = Table(shards.root, _columns(indexes), lambda row: _image_names(indexes)[row])
    if reading.is_earlier:
        table.columns = earlier.label_columns(table, reading, is_columnar(shards.paths[0]))
    listed = next(filter(Path.is_file, (shards.folder / name for name in CLASS_LISTS)), None)
    column = label_column(table, reading.label_column) if listed and reading.labels else None
    is_numbers = column and all(re.fullmatch(r"-?\d*", cell) for cell in column.distinct)
    if listed and column and is_numbers and not column.classes:
        classes = list(filter(None, map(str.strip, read_lines(listed))))
        table.columns[table.columns.index(column)] = column.named(classes, listed)
    return table


def _has_labels(table: Table, reading: Reading) -> bool:
    column = label_column(table, reading.label_column)
    cells = filter(str.strip, column.distinct if column else ())
    return any(column and (column.classes or not NO_LABEL.fullmatch(cell)) for cell in cells)


def _name_and_order(
    shards: Shards, indexes: Sequence[ShardIndex], meaning: Meaning, reading: Reading
) -> Rows:
    """Give ImageNet's numbered classes their synsets, and return the order of the rows."""
    files, labels = _members(indexes), meaning.labels.tolist()
    place = synsets = _synsets(files, labels, meaning.sides.tolist())
    names = set(labels) - {""}
    is_bare = not any(column.classes for index in indexes for column in index.contents.columns)
    if is_bare and names and all(map(str.isdecimal, meaning.classes or names)):
        # Without names, a class's number is its folder's place among the others.
        numbers = meaning.classes or class_order(names, shards.root)
        place = {name: f"{number:09}" for number, name in enumerate(numbers)}
        spelled = synsets or _timm_synsets(shards, numbers)
        if spelled or reading.is_earlier:
            meaning.classes = [spelled.get(name, name) for name in numbers]
            meaning.labels[:] = [spelled.get(name, name) for name in labels]
    return _folder_order(files, [place.get(name, name) for name in labels], bool(synsets))


def _synsets(files: list[str], names: list[str], sides: list[str]) -> dict[str, str]:
    """ImageNet's training files start with their class's synset, as in n01440764_10026.JPEG."""
    found: dict[str, str] = {}
    for file, name, side in zip(files, names, sides, strict=True):
        if name and side == TRAIN:
            synset = SYNSET.match(file.rpartition("/")[2])
            if not synset or found.setdefault(name, synset[0]) != synset[0]:
                return {}
    return found if len(set(found.values())) == len(found) else {}


def _timm_synsets(shards: Shards, numbers: Sequence[str]) -> dict[str, str]:
    """timm's ImageNet numbers the synsets in their sorted order."""
    if not all(path.name.startswith("imagenet1k-") for path in shards.paths):
        return {}
    known = {str(number): synset for number, synset in enumerate(imagenet_synsets())}
    return known if known.keys() >= set(numbers) else {}


def _folder_order(files: list[str], classes: list[str], is_imagenet: bool) -> Rows:
    """By class and then by name, however the images were shuffled and cut into shards."""

    def key(row: int) -> str:
        # The hub's ImageNet adds the synset to the end of each name.
        name = re.sub(r"_n\d{8}(?=\.\w+$)", "", files[row]) if is_imagenet else files[row]
        folder, _, last = name.rpartition("/")
        # These separators sort before any letter, which puts a folder's files before its folders.
        return "\0".join((classes[row], folder.replace("/", "\1"), last))

    return np.array(sorted(range(len(files)), key=key), np.int64)


def _split(shards: Shards, indexes: Sequence[ShardIndex], rows: Rows) -> Split:
    prefix = "" if shards.folder == Path() else f"{shards.folder}/"
    prefix = prefix if all(str(index.shard).startswith(prefix) for index in indexes) else ""
    names = Names(map(_image_names(indexes, prefix).__getitem__, rows.tolist()), prefix)
    return Split(shards.root, ShardStore(names, indexes, rows))


def _image_names(indexes: Sequence[ShardIndex], prefix: str = "") -> list[str]:
    """A member is SHARD/NAME. A row is SHARD:ROW/NAME, since Parquet's names may be absent."""
    names = []
    for shard, contents, *_ in indexes:
        start, has_rows = str(shard).removeprefix(prefix), is_columnar(shard)
        for row, name in enumerate(contents.names):
            names.append(f"{start}:{row}/{name}".rstrip("/") if has_rows else f"{start}/{name}")
    return names


def _names_files(path: Path) -> bool:
    """Whether it is a Parquet file with a column of paths, in place of one of images."""
    if not is_columnar(path) or _holds_images(path):
        return False
    with suppress(DataError):
        return any(column.key in PATH_TITLES for column in reader_of(path).read_columns(path, 1))
    return False


def _holds_images(parquet: Path) -> bool:
    try:
        require_fetched(parquet)
        reader_of(parquet).copy_size(parquet)
    except NoImagesError:
        return False
    except DataError:  # It is named if it is read. Beside other data, only a shard's name says so.
        return ShardName.of(parquet).total is not None
    return True
