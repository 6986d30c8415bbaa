"""A run's images, listed from its settings."""

import logging
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from dcfast.config import Config
from dcfast.errors import UserError
from dcfast_loaders import (
    Dataset,
    Split,
    check_overlap,
    open_dataset,
)
from dcfast_loaders.dataset.stores import FileStore, Names
from dcfast_loaders.images.decode import SUFFIXES

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.2
SHOWN_CLASSES = 8


def open_data(
    config: Config, given: Dataset | None = None, *, began_in_format: int | None = None
) -> Dataset:
    """The run's images, with their content read or checked against the cache of hashes."""
    data = list_data(config, given, began_in_format=began_in_format)
    check_overlap(data)
    return data


def list_data(
    config: Config,
    given: Dataset | None = None,
    *,
    quiet: bool = False,
    skipped_suffixes: tuple[str, ...] = (),
    began_in_format: int | None = None,
) -> Dataset:
    """The run's images, unread. `given` are those of a program, in place of `data.root`.

    A run that began in an earlier format gets the samples and the fifth that it had then.
    """
    settings = config.data
    if began_in_format == 1:
        skipped_suffixes = (".heic", ".heif", ".hif", ".dcm", ".dicom")
    if given and (settings.classes or settings.unlabelled):
        raise UserError("data.classes and data.unlabelled go with a path, and not with a Dataset.")
    if given:
        data = given
    elif settings.root is None:
        raise UserError(
            "data.root is not set. Name the images with --data.root FOLDER, or `data=`."
        )
    elif settings.root.exists():
        data = open_dataset(settings.root, classes=settings.classes, unlabelled=settings.unlabelled)
        if skipped_suffixes and settings.root.is_dir():
            train = _without(skipped_suffixes, data.train)
            data = Dataset(train, data.val and _without(skipped_suffixes, data.val), data.classes)
    else:
        raise UserError(
            f"There are no images at {settings.root}. Set data.root to your own, "
            "with --data.root FOLDER or under [data] in the recipe."
        )
    if settings.hold_out:
        data = _with_held_out_fifth(data)
    if not quiet:
        log_summary(data, [settings.root or data.train.path, *settings.unlabelled])
    return data


def _without(suffixes: tuple[str, ...], split: Split) -> Split:
    """The split as a listing that knew nothing of these kinds of file would have given it."""
    names = split.store.names
    known = tuple(set(SUFFIXES) - set(suffixes))
    kept = np.array([name.lower().endswith(known) for name in names])
    if kept.all() or not split.store.holds_files:
        return split
    store = FileStore(Names(compress(names.relative(), kept), names.prefix))
    split = split.subset(np.flatnonzero(kept[split.rows]))
    return Split(split.path, store, split.labels, (kept.cumsum() - 1)[split.rows])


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
    """Where some images have labels, only those are held out: the others could not be scored."""
    train, candidates = data.train, data.labelled or data.train
    _, val = hold_out(candidates, len(candidates))
    kept = train.subset(np.flatnonzero(~np.isin(train.rows, val.rows)))
    return Dataset(kept, val, data.classes if data.labelled else ())


def hold_out(split: Split, images: int) -> tuple[Split, Split]:
    """A fixed sample of up to `images`, as four fifths and one fifth."""
    order = np.random.RandomState(0).permutation(len(split))[:images]
    held_out = max(1, round(HELD_OUT_SHARE * len(order)))
    return split.subset(np.sort(order[held_out:])), split.subset(np.sort(order[:held_out]))
