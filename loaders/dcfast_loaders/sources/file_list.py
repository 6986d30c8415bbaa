"""What tables say about images: a file list as the root, or tables that lie in a folder."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, partial
from itertools import repeat
from operator import itemgetter
from pathlib import Path

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import FileStore, Names
from dcfast_loaders.images import decode, dicom
from dcfast_loaders.sources.files import ImageFinder
from dcfast_loaders.sources.splits import HELD_OUT, TRAIN, UNLABELLED, Samples, build_dataset
from dcfast_loaders.sources.table import NoImagesError, Table, describes_images, named_side
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

# Other dots belong to the name, which may be a DICOM UID.
SUFFIX = re.compile(f"({'|'.join(map(re.escape, decode.SUFFIXES + dicom.SUFFIXES))})+$")


def read_list(path: Path, *, labels: bool) -> Dataset:
    table = Table(path, ImageFinder(path.parent))
    classes, sides = table.labels_and_sides(labels=labels)
    names = _one_spelling(path, table.names)
    if len(set(names)) < (rows := len(names)):
        label_of, side_of_name = _by_file(path, Samples(names, classes, sides))
        names = list(dict.fromkeys(names))
        classes, sides = ([said.get(n, "") for n in names] for said in (label_of, side_of_name))
        logger.info("%s has %d rows for %d files. Each file is one sample.", path, rows, len(names))
    sides = [side or TRAIN for side in sides]
    if TRAIN not in sides:
        raise DataError(f"{path} has no image whose split is train.")
    return build_dataset(Samples(names, classes, sides), lambda _, own: _split(path, own))


def listed_images(path: Path) -> Split:
    """Every image in the list, whatever its other columns say."""
    names = _one_spelling(path, Table(path, ImageFinder(path.parent)).names)
    return _split(path, list(dict.fromkeys(names)))


def apply_tables(root: Path, tables: Iterable[str], found: Samples, *, labels: bool) -> Samples:
    """Let the tables in a folder outrank what its subfolders say about its images."""
    said, used = Samples([], [], []), [name for name in tables if describes_images(root / name)]
    for name in used:
        find = _ListingFinder(root, name, found)
        try:
            table = Table(root / name, find)
        except NoImagesError:
            logger.warning("%s names none of the images beside it, so it is not used.", root / name)
            continue
        logger.info("Reading %s for the images beside it.", table.path)
        classes, sides = table.labels_and_sides(labels=labels)
        names = [find(written) or "" for written in table.names]
        if "" in names:
            logger.warning(
                "%s names images that are not in the folder (%s in all), such as %s.",
                *(table.path, f"{names.count(''):,}", table.names[names.index("")]),
            )
        said.names.extend(names)
        said.labels.extend(classes)
        said.sides.extend(side or find.side for side in sides)
    if not said.names:
        return found
    source = f"{root} (by {', '.join(used[:5])})"
    label_of, side_of_name = _by_file(source, said)
    label_of = _in_the_folders_words(label_of, found)
    sides = []
    for name, side in zip(found.names, found.sides, strict=True):
        if side in HELD_OUT and side_of_name.get(name) == TRAIN:
            raise DataError(f"{source} puts {name} on both sides of the split. Choose one.")
        # An image with a label is no longer one of those that only pre-train.
        side = TRAIN if side == UNLABELLED and name in label_of else side
        sides.append(side_of_name.get(name, side))
    return Samples(found.names, [label_of.get(name, "") for name in found.names], sides)


def _in_the_folders_words(label_of: dict[str, str], found: Samples) -> dict[str, str]:
    """Keep the class folders where the tables only number them, or repeat a part of them."""
    folders = {name: label for name, label in zip(found.names, found.labels, strict=True) if label}
    pairs = {(label, folders[name]) for name, label in label_of.items() if name in folders}
    folder_of = dict(pairs)
    agree = 0 < len(pairs) == len(folder_of) == len(set(folder_of.values()))
    if agree and (all(map(str.isdigit, folder_of)) or not folders.keys() <= label_of.keys()):
        return {name: folder_of.get(label, label) for name, label in label_of.items()} | folders
    return label_of or folders


class _ListingFinder:
    """Tables that come with a data set often give only the end of each path, or only an id."""

    def __init__(self, root: Path, table: str, found: Samples) -> None:
        self.side = named_side(Path(table).stem)
        self._table, self._folder = root / table, table[: table.rfind("/") + 1]
        self._sides = dict(zip(found.names, found.sides, strict=True))
        self._starts = (self._folder, "", f"{self._folder}{self._table.stem}/")

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        """The images below the table's folder, or all of them if it lies in a folder of its own."""
        by_stem = defaultdict(list)
        for name in [name for name in self._sides if name.startswith(self._folder)] or self._sides:
            by_stem[stem_of(name)].append(name)
        return by_stem

    def __call__(self, written: str) -> str | None:
        written = written.replace("\\", "/").removeprefix("./")
        for start in self._starts:
            if start + written in self._sides:
                return start + written
        end = _nfc(f"/{written}")
        matches = [
            name
            for name in self._by_stem.get(stem_of(written), ())
            if (path := _nfc(f"/{name}"))
            and any(p.endswith(end) or end.endswith(p) for p in (path, path.rpartition(".")[0]))
        ]
        names = [name for name in matches if self._sides[name] == self.side] or matches
        if len(names) > 1:
            raise DataError(
                f"In {self._table}, {written!r} could mean {names[0]} or {names[1]}. "
                "Give each image's whole path from the table's folder."
            )
        return names[0] if names else None


_nfc = partial(unicodedata.normalize, "NFC")


def stem_of(name: str) -> str:
    return SUFFIX.sub("", _nfc(name.rpartition("/")[2]).lower())


def _by_file(source: object, rows: Samples) -> list[dict[str, str]]:
    """Each file's label, and its side. A file is one sample, however many rows it has."""
    merged: list[dict[str, str]] = [{}, {}]
    for kind, said, values in zip(("labels", "splits"), merged, rows[1:], strict=True):
        for name, value in zip(rows.names, values, strict=True):
            if name and value and said.setdefault(name, value) != value:
                raise DataError(
                    f"{source} gives {name} two {kind}, {said[name]!r} and {value!r}. "
                    "A file is one sample, so keep only one."
                )
    return merged


def _one_spelling(path: Path, names: list[str]) -> list[str]:
    """Only paths such as ./a.jpg, a/../b.jpg and /data/a.jpg can be another's second spelling."""
    below = _below_common_folder(names)[1] if names[0][0] in "./" else names
    if not re.search(r"/(?<=[/.]/)", "/" + "/".join(below)):
        return names
    folder, first = path.parent.resolve(), dict[str, str]()
    keys = (os.path.normpath(name if name[0] == "/" else f"{folder}/{name}") for name in names)
    return list(map(first.setdefault, keys, names))


def _split(path: Path, names: list[str]) -> Split:
    """Names are kept below their common folder, which is how files of format 1 know them."""
    folder = "" if path.parent == Path() else f"{path.parent}/"
    starts = set(map(itemgetter(0), names))
    if "." in starts:
        names = [re.sub(r"^(\./)+", "", name) if name[:2] == "./" else name for name in names]
    if "/" in starts:
        names, folder = [name if name[0] == "/" else folder + name for name in names], ""
    prefix, names = _below_common_folder(names)
    return Split(path, FileStore(Names(names, folder + prefix)))


def _below_common_folder(names: list[str]) -> tuple[str, list[str]]:
    prefix = "".join(os.path.commonprefix(names).rpartition("/")[:2])  # noqa: RUF071
    return prefix, list(map(str.removeprefix, names, repeat(prefix)))
