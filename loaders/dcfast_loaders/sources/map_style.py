"""Images and labels that a program already holds, in map-style data sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import JoinedStore, Rows
from dcfast_loaders.sources import earlier
from dcfast_loaders.sources.classes import class_order
from dcfast_loaders.sources.layout import is_unlabelled
from dcfast_loaders.sources.map_store import MapStore, listed_item, parts_of, plain
from dcfast_loaders.sources.rules import build_dataset, understand
from dcfast_loaders.sources.samples import (
    Column,
    Reading,
    Samples,
    Table,
    cell_text,
    columns_of,
    grouped,
    one_line,
)
from dcfast_loaders.sources.words import TRAIN, qualifiers, side_of
from dcfast_loaders.system.errors import DataError

Classes = dict[str, Sequence[str]]
"""The names that a data set has for the numbers in each of its columns."""


@dataclass(eq=False)
class _Part:
    """One of the data sets that subsets and concatenations draw their items from."""

    items: Any
    places: dict[int, int] = field(default_factory=dict)
    """For each sample that it gives, its own row."""
    is_trained: bool = False


def wrap_dataset(
    data: Any,
    *,
    labels: bool = True,
    label_column: str | None = None,
    revision: int | None = None,
) -> Dataset:
    """`data` is a map-style data set, or a dict of them under names such as `train` and `val`.

    Without `labels`, the training split is simply its items, and none of them is read yet.
    """
    parts = data if isinstance(data, Mapping) else {TRAIN: data}
    sides = ["" if qualifiers(str(name)) else side_of(str(name)) or "" for name in parts]
    if TRAIN not in sides or not all(sides):
        raise DataError(f"A dict of data sets holds 'train' and maybe 'val', not {list(parts)}.")
    reading = Reading(labels, label_column, revision)
    stores = [MapStore(part, name, is_earlier=reading.is_earlier) for name, part in parts.items()]
    if not labels:
        return Dataset(Split(Path("the train data set"), stores[sides.index(TRAIN)]), None, ())
    if reading.is_earlier:
        return earlier.wrapped(dict(zip(sides, stores, strict=True)))

    joined, groups, source = JoinedStore(stores), [], Path("the data set")
    for side, store, start in zip(sides, stores, joined.starts, strict=True):
        groups += grouped(list(store.names), side, start)
    table = Table(source, _columns(stores, stores[sides.index(TRAIN)]), joined.names.__getitem__)
    meaning = understand(Samples(source, joined.names, Path(), groups, "nothing", table), reading)
    if meaning.classes:  # Each data set has an order of its own, so they go by name.
        meaning.classes = class_order(set(meaning.labels.tolist()) - {""}, source)

    def place(side: str, rows: Rows) -> Split:
        first, last = joined.starts.searchsorted(rows[[0, -1]], "right") - 1
        store, start = (stores[first], joined.starts[first]) if first == last else (joined, 0)
        return Split(Path(f"the {side} data set"), store, rows=rows - start)

    return build_dataset(meaning, place, reading)


def _columns(stores: Sequence[MapStore], train: MapStore) -> list[Column]:
    """What the items themselves give. Attributes such as `classes` only name those numbers."""
    records: list[dict[str, Any]] = []
    parts: dict[int, _Part] = {}
    for store in stores:
        for row in range(len(store.names)):
            items, place = store.origin(row)
            if id(items) not in parts:
                parts[id(items)] = _Part(items)
            parts[id(items)].places[len(records)] = place
            parts[id(items)].is_trained |= store is train
            records.append(_record(store, row))
    classes = {part: _classes(part, records) for part in parts.values()}
    return [_with_names(column, classes) for column in columns_of(records)]


def _with_names(column: Column, classes: dict[_Part, Classes]) -> Column:
    lists = {part: own[column.name] for part, own in classes.items() if column.name in own}
    if not (lists and all(cell.removeprefix("-").isdecimal() for cell in column.distinct if cell)):
        return column
    # A wrapper round one split hides its names, but its numbers mean what the others' do.
    longest, cells, known = max(lists.values(), key=len), column.cells.copy(), list[str]()
    for part in classes:
        names = lists.get(part, longest)
        own = Column(column.title, [cells[row] for row in part.places])
        for row, cell in zip(
            part.places, own.named(names, "its list of classes").cells, strict=True
        ):
            cells[row] = cell
        # Validation may have a class that training knows of, but happens to lack.
        known += names if part.is_trained else ()
    return Column(column.title, cells, known)


def _record(store: MapStore, row: int) -> dict[str, Any]:
    try:
        item = store.items[row]
    except OSError:  # It is named when its image is read.
        item = listed_item(*store.origin(row))
    values = {title: plain(value) for title, value in parts_of(item)[1].items()}
    if not isinstance(item, Mapping) and cell_text(values.get("label")) is None:
        raise DataError(f"A label is a number or a name, not {str(values['label'])[:60]}.")
    return {title: ... if cell_text(value) is None else value for title, value in values.items()}


def _classes(part: _Part, records: list[dict[str, Any]]) -> Classes:
    """`classes` holds only while the items give the numbers that the data set itself lists."""
    items = part.items
    features = getattr(items, "features", None)
    if isinstance(features, Mapping):  # Hugging Face's data sets.
        named = {title: getattr(feature, "names", None) for title, feature in features.items()}
        return {title: _names(names) for title, names in named.items() if names}
    classes, targets = (_sequence(getattr(items, name, None)) for name in ("classes", "targets"))
    for row, place in part.places.items():
        label = records[row].get("label")
        if label is None:
            continue
        if not (isinstance(label, int | float) and label < len(classes)):
            return {}
        listed = parts_of(listed_item(items, place))[1].get("label")
        if listed is None and len(targets) == len(items):
            listed = targets[place]
        if listed is None:
            is_changed = getattr(items, "target_transform", None) is not None
        else:
            is_changed = label >= 0 and label != plain(listed)
        if is_changed:
            return {}
    return {"label": _names(classes)} if len(classes) else {}


def _sequence(value: Any) -> Any:
    return value if isinstance(value, list | tuple | np.ndarray | Tensor) else ()


def _names(classes: Sequence[object]) -> list[str]:
    """ImageFolder takes a folder called unlabeled for one more class."""
    names = (one_line(str(plain(name))) for name in classes)
    return ["" if is_unlabelled((name,)) else name for name in names]
