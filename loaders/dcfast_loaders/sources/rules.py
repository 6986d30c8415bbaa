"""The one set of rules that turns any source's samples into masks, splits, labels and classes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import Rows
from dcfast_loaders.sources import columns, layout
from dcfast_loaders.sources.classes import ClassIndex, class_order
from dcfast_loaders.sources.files import report_left_out
from dcfast_loaders.sources.masks import without_masks, without_notes
from dcfast_loaders.sources.samples import (
    Column,
    Folder,
    Group,
    Reading,
    Samples,
    Table,
    Texts,
    one_line,
    texts,
)
from dcfast_loaders.sources.splits import join_unlabelled, without
from dcfast_loaders.sources.words import HELD_OUT, TRAIN, UNLABELLED, words
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

NO_LABELS = "they are held out without labels"
SHOWN_TABLES = 5


@dataclass
class Meaning:
    """Each sample's side and class. One that is left out has no side."""

    sides: Texts
    labels: Texts
    classes: Sequence[str]
    """The source's own order of the classes, if it has one."""
    split_folders: dict[Folder, str]


def understand(samples: Samples, reading: Reading) -> Meaning:
    """Set masks aside, let the paths give splits, let the columns speak, and then find classes."""
    root, own, chosen = samples.base, samples.table, reading.label_column
    has_layout = samples.folders_give == "splits and classes"
    # An array that someone has listed is meant as an image.
    groups = without_notes(root, samples.groups) if has_layout else samples.groups
    groups = without_masks(root, groups)
    is_needed = not _holds_out(groups)
    own_split = columns.split_column(own, chosen, is_needed=is_needed) if own else None
    folders = {} if own_split else _split_by_folders(samples, groups)
    used = [group for group in groups if group.side != layout.OUTSIDE]
    places, is_used = texts(len(samples.names)), np.zeros(len(samples.names), bool)
    for group in used:
        places[group.rows], is_used[group.rows] = group.side, True

    said = _Said(samples, places, is_used, reading)
    if own:
        said.add(own, own_split)
    is_needed = not _holds_out(used)
    for table in samples.tables_beside(groups):
        split = columns.split_column(table, chosen, is_needed=is_needed) if table.is_read else None
        said.add(table, split)
    if chosen and not said.has_labels:
        names = [column.name for table in said.silent for column in table.columns]
        there = f"Its columns are {[*dict.fromkeys(names)][:30]}" if names else "It has none"
        raise DataError(
            f"{samples.source} has no column {chosen!r}, which data.label_column names. {there}."
        )

    sides, labels = said.settled_sides(), said.labels
    # Samples that bring labels of their own may lie in any folders.
    if has_layout and reading.labels:
        if not (own and said.has_labels):
            labels = _with_class_folders(said, layout.class_folders(root, used, folders))
    elif reading.labels:
        _report_silent(said.silent, logging.WARNING)
    if TRAIN not in sides:
        raise DataError(
            f"{samples.source} has no image whose split is train. Add a training split, or name "
            "the one folder to train on."
        )
    is_declared = said.classes and set(labels.tolist()) <= {"", *said.classes}
    return Meaning(sides, labels, said.classes if is_declared else (), folders)


def build_dataset(
    meaning: Meaning,
    place: Callable[[str, Rows], Split],
    reading: Reading,
    order: Rows | None = None,
) -> Dataset:
    """Number the classes, and validate on the first held-out split that has labels.

    `place` makes a side's rows into a split, and `order` is that of the rows.
    """
    splits, labels = {}, {}
    for side in set(meaning.sides.tolist()) - {""}:
        is_own = meaning.sides == side
        rows = np.flatnonzero(is_own) if order is None else order[is_own[order]]
        splits[side], labels[side] = place(side, rows), meaning.labels[rows].tolist()
    train, names = splits[TRAIN], set(labels[TRAIN]) - {""}
    held_out = [side for side in HELD_OUT if side in splits]
    scored = next((side for side in held_out if any(labels[side]) or len(names) < 2), "")
    reason = f"{scored} is the held-out split in use" if scored else NO_LABELS
    for unused in (splits[side] for side in held_out if side != scored):
        level = logging.INFO if scored else logging.WARNING
        report_left_out(len(unused), unused.names[0], reason, level)
    val = splits.get(scored)
    # A folder or an id for each image is no labelling, unless another split shares the names.
    learnable = len(names) > 1 and (len(names) < len(train) or val is not None)
    names = names if learnable else set(labels.get(scored, ())) - {""}
    index = ClassIndex(())
    if len(names) > 1:
        index = ClassIndex(meaning.classes or class_order(names, train.path, reading.is_earlier))
    if learnable:
        train.labels = index.numbers(labels[TRAIN], train.path)
    elif index.classes:
        logger.warning(
            "The validation images have labels, but %s has no two classes to learn them from, "
            "so nothing can be scored.",
            train.path,
        )
    if val and index.classes:
        val.labels = index.numbers(labels[scored], val.path)
        val = without(val, val.labels < 0, NO_LABELS)
    others = [splits[UNLABELLED]] if UNLABELLED in splits else []
    return join_unlabelled(Dataset(train, val, index.classes), others)


def _holds_out(groups: list[Group]) -> bool:
    return any(group.side in HELD_OUT for group in groups)


def _split_by_folders(samples: Samples, groups: list[Group]) -> dict[Folder, str]:
    """Give a side to the groups that their source has not set apart. Return the split folders."""
    root, own = samples.base, [group for group in groups if group.side in ("", TRAIN)]
    folders = dict.fromkeys(group.folder for group in own)
    splits = {} if samples.folders_give == "nothing" else layout.split_folders(root, folders)
    # A sample that has a row was meant to be used, so only a held-out folder sets it aside.
    if not splits or (samples.table and set(splits.values()) == {TRAIN}):
        return {}
    # Whoever lists only the images of held-out folders means to train on them.
    if samples.folders_give == "splits" and TRAIN not in splits.values():
        depth = len(next(iter(splits)))
        if all(folder[:depth] in splits for folder in folders):
            return {}
    sides = layout.sides_of(root, folders, splits)
    for group in own:
        group.side = sides[group.folder]
    layout.report_outside(root, own)
    return splits


class _Said:
    """What the tables say about each sample, which outranks what its path says."""

    def __init__(
        self, samples: Samples, places: Texts, is_used: NDArray[np.bool_], reading: Reading
    ) -> None:
        self._samples, self._places, self._is_used = samples, places, is_used
        self.reading = reading
        self.labels, self._sides = texts(len(places)), texts(len(places))
        self.classes: Sequence[str] = ()
        self.has_labels = False
        self.silent: list[Table] = []
        """The tables that name images, and have no column that is known to hold labels."""
        self._speakers: list[str] = []

    def add(self, table: Table, split: Column | None) -> None:
        rows = np.arange(len(self._places)) if table.rows is None else table.rows
        is_used, labels, column = (rows >= 0) & self._is_used[rows], texts(len(rows)), None
        if table.is_read and self.reading.labels:
            column = columns.label_column(table, self.reading.label_column, split)
        if column:
            labels = columns.labels_in(column, table.source)
            self.has_labels, self.classes = True, column.classes
        else:
            table.columns = [each for each in table.columns if each is not split]
            self.silent += [table] if table.columns or not table.is_read else []
        if not table.is_read:
            return
        self._speakers.append(table.source.name)
        sides = texts(len(rows), table.side)
        if split:
            # A row with neither a split nor a label only pre-trains.
            is_scored = labels != "" if column else self.reading.labels
            is_lost = (self._places[rows] == "") & (not table.side)
            own = columns.sides_in(table, split, is_used & is_scored & is_lost)
            sides = np.where(own == "", sides, own)
            labels[sides == UNLABELLED] = ""
        if table.rows is None:  # With one row for each sample, no two can disagree.
            self.labels, self._sides = np.where(is_used, labels, ""), np.where(is_used, sides, "")
            return
        if column:
            self._merge("labels", self.labels, rows[is_used], labels[is_used])
        if split or table.side:
            self._merge("splits", self._sides, rows[is_used], sides[is_used])

    def settled_sides(self) -> Texts:
        places, said = self._places, self._sides
        if self.reading.is_earlier:
            said[said == UNLABELLED] = TRAIN
        sides, spoken = places.copy(), np.flatnonzero(said != "")
        sides[spoken] = said[spoken]
        for side in set(places[spoken].tolist()).intersection(HELD_OUT):
            rows = spoken[places[spoken] == side]
            is_trained = (said[rows] == TRAIN) | (said[rows] == UNLABELLED)
            # A held-out split is often cut from another data set's training images.
            if is_trained.all() or self._samples.table:
                sides[rows] = side
            elif is_trained.any():
                raise self._fault("puts {} on both sides of the split", rows[is_trained][0])
        # A table that lies beside an unlabelled folder may have labelled some of it since.
        if self.has_labels and not self._samples.table:
            sides[(sides == UNLABELLED) & (self.labels != "")] = TRAIN
        sides[self._is_used & (sides == "")] = TRAIN
        if TRAIN not in sides:
            sides[sides == UNLABELLED] = TRAIN
        return sides

    def _merge(self, kind: str, said: Texts, rows: Rows, values: Texts) -> None:
        """A file is one sample, however many rows it has."""
        is_given = values != ""
        rows, values = rows[is_given], values[is_given]
        before = said[rows]
        said[rows] = values
        others = np.where(before == "", said[rows], before)
        for place in np.flatnonzero(others != values)[:1]:
            both = " and ".join(sorted(map(repr, (others[place], values[place]))))
            raise self._fault(f"gives {{}} two {kind}, {both}", rows[place])

    def _fault(self, what: str, row: int) -> DataError:
        samples = self._samples
        by = "" if samples.table else f" (by {', '.join(self._speakers[-5:])})"
        what = what.replace("{}", samples.names[row], 1)
        return DataError(f"{samples.source}{by} {what}. A file is one sample, so keep only one.")


def _with_class_folders(said: _Said, classes: dict[Group, str]) -> Texts:
    """A table outranks the folders, unless it only numbers them or repeats a part of them."""
    labels, folders = said.labels, texts(len(said.labels))
    for group, name in classes.items():
        folders[group.rows] = one_line(name)
    # Beside class folders, such as Tiny ImageNet's, nobody looks for labels in a table of boxes.
    silent = [t for t in said.silent if not (classes and "boxes" in words(t.source.stem))]
    if said.has_labels and (labels != "").any():
        _report_silent(silent, logging.INFO)
        folder_of = _agreement(labels, folders)
        is_part = ((folders != "") & (labels == "")).any()
        if not (folder_of and (is_part or all(map(str.isdigit, folder_of)))):
            return labels
        renamed = np.array([folder_of.get(label, label) for label in labels.tolist()], object)
        return np.where(folders == "", renamed, folders)
    doubts = [table for table in silent if _leaves_doubt(table, folders)]
    doubted = set(doubts)
    _report_silent([table for table in silent if table not in doubted], logging.INFO)
    _report_silent(doubts, logging.WARNING)
    names = set(classes.values())
    is_promised = any(_promises_labels(table) for table in doubts)
    is_open = doubts and not said.reading.is_earlier
    if names and is_open and (is_promised or layout.look_like_parts(names)):
        logger.warning("Beside that table, folders such as %r are no classes.", min(names))
        return labels
    return folders


def _agreement(labels: Texts, folders: Texts) -> dict[str, str]:
    """The folder for each label, if they pair off. Otherwise nothing."""
    both = (labels != "") & (folders != "")
    pairs = set(zip(labels[both].tolist(), folders[both].tolist(), strict=True))
    folder_of = dict(pairs)
    return folder_of if len(pairs) == len(folder_of) == len(set(folder_of.values())) else {}


def _leaves_doubt(table: Table, folders: Texts) -> bool:
    """Whether it may hold the labels, since none of its columns says what the folders say."""
    if not table.columns:
        return bool(table.problem)
    own = folders if table.rows is None else np.where(table.rows < 0, "", folders[table.rows])
    cells = (np.array(column.cells, object) for column in table.columns if column.cells)
    return all(len(_agreement(each, own)) < 2 for each in cells)


def _promises_labels(table: Table) -> bool:
    return "labels" in words(table.source.stem) and all(column.title for column in table.columns)


def _report_silent(tables: list[Table], level: int) -> None:
    for table in tables[:SHOWN_TABLES]:
        names = [column.name for column in table.columns[:30]]
        only = f", but only {names}" if names else ""
        what = table.problem or f"names the images. It has no column headed 'label'{only}."
        logger.log(level, "%s %s %s", table.source, what, columns.CHOOSE)
    if others := tables[SHOWN_TABLES:]:
        logger.log(level, "So do %s more, such as %s.", f"{len(others):,}", others[0].source)
