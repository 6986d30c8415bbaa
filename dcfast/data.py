"""A run's images, listed from its settings."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcfast.config.schema import DataSettings
from dcfast.errors import UserError
from dcfast_loaders import Dataset, Split, check_overlap, open_dataset, wrap_dataset

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.2
SHOWN_CLASSES = 8
LISTING_SETTINGS = ("root", "classes", "unlabelled", "label_column", "hold_out")


class ListingRules(NamedTuple):
    """A run keeps those that it began with, and so keeps its samples."""

    revision: int | None = None
    """Of the loaders' rules for files, splits and labels. None is the newest."""
    stratifies: bool = True
    """Whether the held-out fifth is a fifth of each class."""


TODAY = ListingRules()


class _Unstratified(Dataset):
    """Images whose held-out fifth takes no heed of classes."""


class Images:
    """Lists each set of images once. `held` are those of a program, in place of `data.root`."""

    def __init__(self, held: Any = None) -> None:
        self._held = held
        self._listed: dict[tuple[Any, ...], Dataset] = {}

    def listed(self, settings: DataSettings, rules: ListingRules = TODAY) -> Dataset:
        key = rules, *(getattr(settings, name) for name in LISTING_SETTINGS)
        if key not in self._listed:
            self._listed[key] = list_data(settings, self._held, rules)
        return self._listed[key]


def open_data(settings: DataSettings, held: Any = None, rules: ListingRules = TODAY) -> Dataset:
    """The run's images, with their content read or checked against the cache of hashes."""
    data = list_data(settings, held, rules)
    check_overlap(data)
    return data


def list_data(settings: DataSettings, held: Any = None, rules: ListingRules = TODAY) -> Dataset:
    """The run's images, unread."""
    reading: dict[str, Any] = {"label_column": settings.label_column, "revision": rules.revision}
    if held is not None and (settings.classes or settings.unlabelled):
        raise UserError("data.classes and data.unlabelled go with a path, and not with a Dataset.")
    if held is not None:
        data = wrap_dataset(held, **reading)
    elif settings.root is None:
        raise UserError(
            "data.root is not set. Name the images with --data.root FOLDER, or `data=`."
        )
    elif settings.root.exists():
        data = open_dataset(
            settings.root, classes=settings.classes, unlabelled=settings.unlabelled, **reading
        )
    else:
        raise UserError(
            f"There are no images at {settings.root}. Set data.root to your own, "
            "with --data.root FOLDER or under [data] in the recipe."
        )
    if not rules.stratifies:
        data = _Unstratified(data.train, data.val, data.classes)
    if settings.hold_out:
        data = _with_held_out_fifth(data)
    log_summary(data, [settings.root or data.train.path, *settings.unlabelled])
    return data


def log_summary(data: Dataset, roots: Sequence[Path]) -> None:
    """Say what was understood, so that a wrong reading is seen before it gives a score."""
    train, labelled = data.train, len(data.labelled or ())
    share = "all" if labelled == len(train) else f"{labelled:,}" if labelled else "none"
    lines = [f"Data: {', '.join(map(str, roots))}"]
    lines.append(f"train: {len(train):,} images, {share} with labels")
    if data.val:
        share = "none" if data.val.labels is None else "all"
        lines.append(f"val: {len(data.val):,} images, {share} with labels")
    else:
        lines.append("val: none")
    if data.classes:
        shown = [*data.classes[:SHOWN_CLASSES], *["..."] * (len(data.classes) > SHOWN_CLASSES)]
        separator = "; " if any("," in name for name in shown) else ", "
        lines.append(f"{len(data.classes):,} classes: {separator.join(shown)}")
    log.info("%s", "\n  ".join(lines))


def _with_held_out_fifth(data: Dataset) -> Dataset:
    _, val = fifth_of(data)
    kept = data.train.subset(np.flatnonzero(~np.isin(data.train.rows, val.rows)))
    return type(data)(kept, val, data.classes if data.labelled else ())


def fifth_of(data: Dataset, images: int | None = None) -> tuple[Split, Split]:
    """The training images, or a fixed sample of about `images`, as four fifths and one fifth.

    Where some have labels, only those are used, since the others could not be scored.
    """
    split = data.labelled or data.train
    return hold_out(split, images or len(split), by_class=not isinstance(data, _Unstratified))


def hold_out(split: Split, images: int, *, by_class: bool = True) -> tuple[Split, Split]:
    """A fixed sample of about `images`, as four fifths and one fifth of each class.

    A class of two images or more is on both sides. A lone image stays with the four fifths.
    """
    groups, share = [], min(1, images / len(split))
    if by_class and split.labels is not None:
        groups = [rows[: max(2, round(share * len(rows)))] for rows in each_class(split.labels, 0)]
    counts = _fifths(np.array([len(rows) for rows in groups], np.int64))
    if not any(counts):
        groups = [np.random.RandomState(0).permutation(len(split))[:images]]
        counts = [max(1, round(HELD_OUT_SHARE * len(groups[0])))]
    kept = np.concatenate([rows[count:] for rows, count in zip(groups, counts, strict=True)])
    held = np.concatenate([rows[:count] for rows, count in zip(groups, counts, strict=True)])
    return split.subset(np.sort(kept)), split.subset(np.sort(held))


def _fifths(sizes: NDArray[np.int64]) -> list[int]:
    """Each is rounded up or down, so that together they are as near a fifth as they can be."""
    exact = np.where(sizes > 1, HELD_OUT_SHARE * sizes, 0)
    counts = np.maximum(exact.astype(np.int64), sizes > 1)
    missing = max(0, round(exact.sum()) - counts.sum())
    counts[np.argsort(counts - exact, kind="stable")[:missing]] += 1
    return list(counts)


def each_class(labels: NDArray[np.int64], seed: int) -> list[NDArray[np.int64]]:
    """The positions of each class's images, shuffled."""
    order = np.random.RandomState(seed).permutation(len(labels))
    order = order[labels[order].argsort(kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
