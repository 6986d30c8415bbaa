"""Where today's rules differ from their revisions 1 and 2, which earlier releases had.

A stopped run can go on only with the samples, the order and the labels that it began with.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.sources.columns import LABEL_TITLES, label_column, looks_like_splits
from dcfast_loaders.sources.layout import OUTSIDE, common_folder, split_folders
from dcfast_loaders.sources.map_store import MapStore, parts_of, plain
from dcfast_loaders.sources.samples import Column, Group, Reading, Table
from dcfast_loaders.sources.table import ImageTable, has_suffixes
from dcfast_loaders.sources.words import TRAIN, qualifiers, side_of, words

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt")


def unplaced(sides: Sequence[str]) -> list[Group]:
    """Outside a folder, a path said nothing: not that it is a mask, nor in which split."""
    every = np.array(sides, object)
    rows = {side: np.flatnonzero(every == side) for side in set(sides) - {OUTSIDE}}
    return [Group((), own, [""] * len(own), side) for side, own in rows.items()]


def known_columns(columns: list[Column]) -> list[Column]:
    """Only shards had labels under these titles."""
    return [column for column in columns if column.key not in ("cls", "finelabel")]


def tables_nearby(root: Path, groups: list[Group], tables: list[str]) -> list[str]:
    """Text tables no deeper than the class folders, and no list that lies apart from the images."""
    folders = [group.folder for group in groups]
    splits = split_folders(root, folders)
    depth = max(len(common_folder(folders)) + 1, len(next(iter(splits), ())))
    above, nearby = {folder[:n] for folder in folders for n in range(depth + 1)}, []
    for name in tables:
        folder, lower = tuple(name.split("/")[:-1]), name.lower()
        lies_apart = len(folder) <= depth and not lower.endswith(".txt")
        if lower.endswith(TABLE_SUFFIXES) and (folder in above or lies_apart):
            nearby.append(name)
    return nearby


def was_read(found: ImageTable, side: str) -> bool:
    path, columns = found.table.source, known_columns(found.table.columns)
    if side and not qualifiers(path.stem):
        return True
    is_named = not {"labels", "metadata"}.isdisjoint(words(path.stem))
    says = any(c.key in LABEL_TITLES or looks_like_splits(c) for c in columns if c.title)
    if is_named:
        return says or has_suffixes(found.images)
    return says and path.suffix.lower() != ".txt"


def sides_in_shard(side: str, columns: list[Column], members: list[str]) -> list[str]:
    """Only a field `split` or a plain split folder held a sample of a training shard out."""
    cells = next((column.cells for column in columns if column.key == "split"), None)
    cells = cells or [""] * len(members)
    for row, member in enumerate(members):
        folders = (part for part in member.split("/")[:-1] if not qualifiers(part))
        cells[row] = cells[row] or next(filter(side_of, folders), "")
    if side not in ("", TRAIN) or not any(map(side_of, set(cells))):
        return [side] * len(cells)
    return [side_of(cell) or OUTSIDE if cell else side for cell in cells]


def label_columns(table: Table, reading: Reading, is_typed: bool) -> list[Column]:
    """Of a shard's columns, only the labels remain. In a Parquet file, a fraction was none."""
    column = label_column(table, reading.label_column) if reading.labels else None
    if column and is_typed and not column.classes:
        cells = ["" if re.fullmatch(r"-?\d+\.\d+", cell) else cell for cell in column.cells]
        column = Column(column.title, cells)
    return [column] if column else []


def wrapped(stores: dict[str, MapStore]) -> Dataset:
    """A program's data sets were labelled by their attributes, and numbered their own classes."""
    labels = {side: _labels(store.items) for side, store in stores.items()}
    found = {label for own in labels.values() for label in own} - {None}
    classes = sorted(found, key=lambda label: (isinstance(label, str), label))
    numbers = {None: -1} | {label: number for number, label in enumerate(classes)}
    splits = {}
    for side, own in labels.items():
        known = np.array([numbers[label] for label in own])
        split = Split(Path(f"the {side} data set"), stores[side], known if classes else None)
        is_scored = side == "val" and (known >= 0).any()
        splits[side] = split.subset(np.flatnonzero(known >= 0)) if is_scored else split
    return Dataset(splits[TRAIN], splits.get("val"), tuple(map(str, classes)))


def _labels(items: Any) -> list[Any]:
    targets, classes = getattr(items, "targets", None), getattr(items, "classes", None)
    if targets is None or getattr(items, "target_transform", None):
        targets = (parts_of(items[row])[1].get("label") for row in range(len(items)))
    labels = []
    for target in map(plain, targets):
        if isinstance(target, int | float):
            target = None if target < 0 else classes[int(target)] if classes else int(target)
        labels.append(target)
    return labels
