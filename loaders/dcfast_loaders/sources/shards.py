"""Parquet and WebDataset shards as a data set, in the order that a folder of the images has."""

import logging
import os
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import Names, Rows
from dcfast_loaders.sources.classes import SYNSET, imagenet_synsets
from dcfast_loaders.sources.files import read_lines, report_left_out
from dcfast_loaders.sources.listing import Listing
from dcfast_loaders.sources.shard_files import (
    ShardName,
    damaged,
    is_parquet,
    is_shard,
    promised_lengths,
    report_unread,
    require_fetched,
    require_whole_series,
    shard_order,
    shards_by_side,
)
from dcfast_loaders.sources.shard_index import ShardIndex, ShardStore, index_shards, reader_of
from dcfast_loaders.sources.splits import HELD_OUT, TRAIN, UNLABELLED, label_splits, side_of
from dcfast_loaders.sources.table import NoImagesError, label_meanings
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

# A data set's page comes with a few figures. More images than this are the data themselves.
MOST_FIGURES = 20
CLASS_LISTS = ("classnames.txt", "classes.txt")


class Shards(NamedTuple):
    root: Path
    """A folder, a list of shards or one shard."""
    paths: list[Path]

    @property
    def folder(self) -> Path:
        return self.root if self.root.is_dir() else self.root.parent


def shards_of_file(path: Path) -> Shards | None:
    """One shard, or those that a text file lists. None for any other file."""
    if not path.is_file():
        return None
    if is_shard(path.name):
        return Shards(path, [path])
    with path.open("rb") as file:
        if not is_shard(os.fsdecode(file.readline(4096)).strip()):
            return None
    lines = filter(None, map(str.strip, read_lines(path)))
    return Shards(path, list(dict.fromkeys(path.parent / line for line in lines)))


def shards_of_folder(root: Path, listing: Listing) -> Shards | None:
    """None for a folder of image files, even if the archives that they came in lie beside them."""
    paths = sorted((root / name for name in listing.shards), key=shard_order)
    parquet, tars = list(filter(is_parquet, paths)), [p for p in paths if not is_parquet(p)]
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
        folder, names = next(iter(listing.images.items()))
        report_left_out(loose, root / folder / names[0], "the shards beside them are read")
        tars = tars if counted else []
    if parquet and tars:
        raise DataError(
            f"{root} holds both Parquet and tar files, such as {parquet[0]} and {tars[0]}. "
            "Name a folder that holds one kind."
        )
    return Shards(root, parquet or tars) if parquet or tars else None


def shard_images(shards: Shards) -> Split:
    """Every image of every split, in the shards' own order."""
    indexes = _index(shards, shards.paths)
    return _split(shards, indexes, np.arange(sum(len(index.locations) for index in indexes)))


def read_shards(shards: Shards, *, labels: bool) -> Dataset:
    """Only the held-out split in use is read, since reading a shard may mean copying it."""
    by_side = _by_side(shards)
    indexes: list[ShardIndex] = []
    sides: list[str] = []
    scored = ""
    for side in (side for side in (TRAIN, UNLABELLED, *HELD_OUT) if side in by_side):
        if scored:
            report_unread(by_side[side], f"{scored} is the held-out split in use", logging.INFO)
            continue
        indexes += (own := _index(shards, by_side[side]))
        sides += _sides(own, side)
        if side in HELD_OUT and any(_class_names(shards, own)[0] if labels else ()):
            scored = side
    names, classes = _class_names(shards, indexes) if labels else ([""] * len(sides), [])
    if labels and (warning := next(filter(None, (i.contents.label_warning for i in indexes)), "")):
        logger.warning("%s Its images count as unlabelled.", warning)
    if TRAIN not in sides:
        raise DataError(f"{shards.root} has no image whose split is train.")

    files = list(chain.from_iterable(index.contents.names for index in indexes))
    synsets = _synsets(files, names, sides)
    numbered = bool(classes) and all(map(str.isdecimal, classes))
    if numbered and not indexes[0].contents.classes:
        # Without names, a class's number is its folder's place among the others.
        place = {name: f"{number:09}" for number, name in enumerate(classes)}
        spelled = synsets or _timm_synsets(shards, classes)
    else:
        place, spelled = synsets, {}
    order = _folder_order(files, [place.get(name, name) for name in names], bool(synsets))
    ordered_sides = np.array(sides, object)[order]
    splits, split_labels = {}, {}
    for side in filter(None, set(sides)):
        rows = order[ordered_sides == side]
        splits[side] = _split(shards, indexes, rows)
        split_labels[side] = [spelled.get(names[row], names[row]) for row in rows.tolist()]
    return label_splits(splits, split_labels, [spelled.get(name, name) for name in classes])


def _by_side(shards: Shards) -> dict[str, list[Path]]:
    common = Path(os.path.commonpath([path.absolute().parent for path in shards.paths]))
    by_side = shards_by_side(shards.root if shards.root.is_dir() else common, shards.paths)
    if TRAIN in by_side:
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


def _index(shards: Shards, paths: list[Path]) -> list[ShardIndex]:
    if shards.root.is_dir():
        require_whole_series(paths, shards.paths)
    indexes, left_out = index_shards(paths), dict[str, list[str]]()
    promised: dict[Path, int] = {}
    for folder in {path.parent for path in paths}:
        promised |= promised_lengths(folder)
    for shard, contents, *_ in indexes:
        held = len(contents.names) + sum(map(len, contents.left_out.values()))
        if held < promised.get(shard, 0):
            raise damaged(shard, f"it has {held:,} of the {promised[shard]:,} images in _info.json")
        for reason, names in contents.left_out.items():
            left_out.setdefault(reason, []).extend(f"{shard}/{name}" for name in names)
    if not any(index.contents.names for index in indexes):
        example = next(chain.from_iterable(left_out.values()), None)
        raise DataError(
            f"{paths[0]} holds no images{f', but only files such as {example}' if example else ''}."
            " If it is an archive of something else, unpack it and name the folder."
        )
    for reason, names in left_out.items():
        if names:
            report_left_out(len(names), names[0], reason)
    return indexes


def _sides(indexes: Sequence[ShardIndex], side: str) -> list[str]:
    """Each image's side. Its own split outranks the name train, which the hub gives any file."""
    cells = list(chain.from_iterable(index.contents.splits for index in indexes))
    meaning = {cell: side_of(cell) or "" for cell in set(cells) - {""}}
    if not any(meaning.values()):
        if meaning:
            logger.warning(
                "%s has splits such as %r, which are not train, val or test. They are not used.",
                *(indexes[0].shard, min(meaning)),
            )
        return [side] * len(cells)
    if side != TRAIN:  # A held-out split is often cut from another data set's training images.
        return [side] * len(cells)
    sides = [meaning.get(cell, side) for cell in cells]
    if "" in sides:
        name = _image_names(indexes)[row := sides.index("")]
        report_left_out(sides.count(""), name, f"a split such as {cells[row]!r} has no known side")
    return sides


def _class_names(shards: Shards, indexes: Sequence[ShardIndex]) -> tuple[list[str], list[str]]:
    """Each image's class, and the classes in the shards' own order if they have one."""
    listed = next(filter(Path.is_file, (shards.folder / name for name in CLASS_LISTS)), None)
    bare = set(chain.from_iterable(i.contents.labels for i in indexes if not i.contents.classes))
    meaning = label_meanings(bare, shards.root)
    numbers = sorted(set(meaning.values()) - {""}, key=lambda name: (len(name), name))
    numbers = numbers if all(map(str.isdecimal, numbers)) else []
    given = list(filter(None, map(str.strip, read_lines(listed)))) if listed and numbers else []
    names, classes = list[str](), dict[str, None]()
    for shard, contents, *_ in indexes:
        if declared := contents.classes or given:
            known = {str(number): name for number, name in enumerate(declared)}
            own = {cell: known.get(cell, "") for cell in set(contents.labels)}
            if odd := [c for c, name in own.items() if c and not name and not c.startswith("-")]:
                source = "it" if contents.classes else listed
                raise DataError(
                    f"{shard} has the label {min(odd)}, but {source} names only "
                    f"{len(declared):,} classes, which are numbered from 0."
                )
        names += map((own if declared else meaning).__getitem__, contents.labels)
        classes |= dict.fromkeys(declared)
    return names, list(classes) or numbers


def _synsets(files: list[str], names: list[str], sides: list[str]) -> dict[str, str]:
    """ImageNet's training files start with their class's synset, as in n01440764_10026.JPEG."""
    found: dict[str, str] = {}
    for file, name, side in zip(files, names, sides, strict=True):
        if name and side == TRAIN:
            synset = SYNSET.match(file.rpartition("/")[2])
            if not synset or found.setdefault(name, synset[0]) != synset[0]:
                return {}
    return found if len(set(found.values())) == len(found) else {}


def _timm_synsets(shards: Shards, numbers: list[str]) -> dict[str, str]:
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
        start, has_rows = str(shard).removeprefix(prefix), is_parquet(shard)
        for row, name in enumerate(contents.names):
            names.append(f"{start}:{row}/{name}".rstrip("/") if has_rows else f"{start}/{name}")
    return names


def _holds_images(parquet: Path) -> bool:
    try:
        require_fetched(parquet)
        reader_of(parquet).copy_size(parquet)
    except NoImagesError:
        return False
    except DataError:  # It is named if it is read. Beside other data, only a shard's name says so.
        return ShardName.of(parquet).total is not None
    return True
