"""Images and labels that a program already holds, in map-style data sets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import JoinedStore, Rows
from dcfast_loaders.sources import earlier
from dcfast_loaders.sources.classes import class_order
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
    records, owners, members, trained = [], {}, defaultdict(list), set()
    for store in stores:
        for row in range(len(store.names)):
            items, place = store.origin(row)
            owners[id(items)] = items
            trained |= {id(items)} if store is train else set()
            members[id(items)].append((len(records), place))
            records.append(_record(store, row))
    classes = {key: _classes(owners[key], records, own) for key, own in members.items()}
    columns = columns_of(records)
    for column in columns:
        lists = {key: own[column.name] for key, own in classes.items() if column.name in own}
        if lists and all(cell.removeprefix("-").isdecimal() for cell in column.distinct if cell):
            # A wrapper round one split hides its names, but its numbers mean what the others' do.
            longest = max(lists.values(), key=len)
            for key, own in members.items():
                part = Column(column.title, [column.cells[row] for row, _ in own])
                named = part.named(lists.get(key, longest), "its list of classes")
                for (row, _), cell in zip(own, named.cells, strict=True):
                    column.cells[row] = cell
            # Validation may have a class that training knows of, but happens to lack.
            column.classes = [name for key in trained for name in lists.get(key, longest)]
    return [Column(column.title, column.cells, column.classes) for column in columns]


def _record(store: MapStore, row: int) -> dict[str, Any]:
    try:
        item = store.items[row]
    except OSError:  # It is named when its image is read.
        item = listed_item(*store.origin(row))
    values = {title: plain(value) for title, value in parts_of(item)[1].items()}
    if not isinstance(item, Mapping) and cell_text(values.get("label")) is None:
        raise DataError(f"A label is a number or a name, not {str(values['label'])[:60]}.")
    return {title: ... if cell_text(value) is None else value for title, value in values.items()}


def _classes(items: Any, records: list[dict[str, Any]], members: list[tuple[int, int]]) -> Classes:
    """`classes` holds only while the items give the numbers that the data set itself lists."""
    features = getattr(items, "features", None)
    if isinstance(features, Mapping):  # Hugging Face's data sets.
        named = {title: getattr(feature, "names", None) for title, feature in features.items()}
        return {title: _names(names) for title, names in named.items() if names}
    classes, targets = getattr(items, "classes", None), getattr(items, "targets", None)
    if not hasattr(classes, "__len__") or isinstance(classes, Mapping | set):
        return {}
    has_targets = hasattr(targets, "__len__") and len(targets) == len(items)
    for row, place in members:
        label = records[row].get("label")
        listed = parts_of(listed_item(items, place))[1].get("label")
        listed = targets[place] if listed is None and has_targets else listed
        if label is None or (isinstance(label, int) and label < 0):
            continue
        is_changed = getattr(items, "target_transform", None) if listed is None else False
        if is_changed or label != plain(label if listed is None else listed):
            return {}
        if not isinstance(label, int | float) or not label < len(classes):
            return {}
    return {"label": _names(classes)}


def _names(classes: Sequence[object]) -> list[str]:
    return [one_line(str(plain(name))) for name in classes]
