"""A folder of image files, with the tables that lie among them."""

import re
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import FileStore, Names, Rows
from dcfast_loaders.sources.files import read_lines, stem_of
from dcfast_loaders.sources.folder_tables import tables_in
from dcfast_loaders.sources.listing import Listing
from dcfast_loaders.sources.masks import without_notes
from dcfast_loaders.sources.rules import Meaning, build_dataset, understand
from dcfast_loaders.sources.samples import Group, Reading, Samples, rows_of
from dcfast_loaders.system.errors import DataError

KAGGLE_IMAGENET = "ILSVRC/Data/CLS-LOC"
TINY_IMAGENET_LABELS = "val_annotations.txt"


def images_folder(root: Path) -> Path:
    return root / KAGGLE_IMAGENET if (root / KAGGLE_IMAGENET).is_dir() else root


def folder_images(listing: Listing) -> Split:
    """Every image, whatever its folder says."""
    names, groups = _listed(listing)
    listing.report_unused()
    own = np.array(names, object)[rows_of(without_notes(listing.root, groups))]
    return Split(listing.root, FileStore(Names(own.tolist(), f"{listing.root}/")))


def read_folder(root: Path, listing: Listing, reading: Reading) -> Dataset:
    """`listing` is that of the root's `images_folder`."""
    base, (names, groups) = listing.root, _listed(listing)
    tables = partial(tables_in, listing, names, reading, {TINY_IMAGENET_LABELS})
    samples = Samples(base, names, base, groups, "splits and classes", tables_beside=tables)
    meaning = understand(samples, reading)
    for folder, side in meaning.split_folders.items():
        if reading.labels and side == "val":
            _label_imagenet_val(names, meaning, base.joinpath(*folder), root)
    every = np.array(names, object)

    def place(side: str, rows: Rows) -> Split:
        own = every[rows].tolist()
        folder = next((f for f, each in meaning.split_folders.items() if each == side), ())
        top = "".join(f"{name}/" for name in folder)
        top = top if min(own).startswith(top) and max(own).startswith(top) else ""
        store = FileStore(Names(map(str.removeprefix, own, repeat(top)), f"{base / top}/"))
        return Split(base / top, store)

    return build_dataset(meaning, place, reading)


def _listed(listing: Listing) -> tuple[list[str], list[Group]]:
    names, groups = list[str](), []
    for prefix, files in listing.require_images().items():
        rows = np.arange(len(names), len(names) + len(files))
        groups.append(Group(tuple(prefix.split("/")[:-1]), rows, files))
        names.extend(map(prefix.__add__, files))
    return names, groups


def _label_imagenet_val(names: list[str], meaning: Meaning, val: Path, root: Path) -> None:
    """Tiny ImageNet and Kaggle's ImageNet start each line of a table with a name and its class."""
    tables = [val / TINY_IMAGENET_LABELS, root / "LOC_val_solution.csv"]
    if table := next(filter(Path.is_file, tables), None):
        rows = (re.findall(r'[^\s,;"]+', line) for line in read_lines(table))
        classes = {stem_of(row[0]): row[1] for row in rows if len(row) > 1}
        for row in np.flatnonzero((meaning.sides == "val") & (meaning.labels == "")).tolist():
            if stem_of(names[row]) not in classes:
                raise DataError(f"{table} gives no class for {Path(names[row]).name}.")
            meaning.labels[row] = classes[stem_of(names[row])]
