"""A table of paths as the root of a data set."""

import logging
import os
import re
from itertools import count, repeat
from operator import itemgetter
from pathlib import Path

import numpy as np

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import FileStore, Names
from dcfast_loaders.sources import earlier
from dcfast_loaders.sources.files import ImageFinder
from dcfast_loaders.sources.rules import build_dataset, understand
from dcfast_loaders.sources.samples import Reading, Samples, grouped
from dcfast_loaders.sources.table import read_table

logger = logging.getLogger(__name__)


def read_list(path: Path, reading: Reading) -> Dataset:
    found = read_table(path, ImageFinder(path.parent), reading.suffixes)
    found.require_titles()
    names, table = _one_spelling(path, found.names), found.table
    del found
    if len(set(names)) < len(names):
        numbers = dict(zip(dict.fromkeys(names), count()))
        table.rows = np.fromiter(map(numbers.__getitem__, names), np.int64, len(names))
        logger.info(
            "%s has %d rows for %d files. Each file is one sample.", path, len(names), len(numbers)
        )
        names = list(numbers)
    if reading.is_earlier:
        groups, table.columns = (
            earlier.unplaced([""] * len(names)),
            earlier.known_columns(table.columns),
        )
    else:
        groups = grouped(names)
    meaning = understand(Samples(path, names, path.parent, groups, "splits", table), reading)
    del groups, table
    every = np.array(names, object)
    return build_dataset(meaning, lambda _, rows: _split(path, every[rows].tolist()), reading)


def listed_images(path: Path) -> Split:
    """Every image in the list, whatever its other columns say."""
    names = read_table(path, ImageFinder(path.parent), Reading().suffixes).names
    return _split(path, list(dict.fromkeys(_one_spelling(path, names))))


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
