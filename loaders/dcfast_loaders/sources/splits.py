"""What names a split, and how the splits that a source found become a data set."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import JoinedStore
from dcfast_loaders.sources.classes import ClassIndex, class_order
from dcfast_loaders.sources.files import report_left_out
from dcfast_loaders.system.errors import DataError
from dcfast_loaders.system.hashing import UNREADABLE

logger = logging.getLogger(__name__)

TRAIN, UNLABELLED = "train", "unlabelled"
HELD_OUT = (
    *("val", "valid", "validation", "test", "testing"),
    *("dev", "eval", "evaluation", "holdout", "heldout"),
)
"""In order of preference."""
# A name with several of these words takes the first: test_unlabeled is held out.
SIDES = {
    **{word: word for word in HELD_OUT},
    **dict.fromkeys(("unlabeled", "unlabelled", "unannotated", "nolabel", "nolabels"), UNLABELLED),
    **dict.fromkeys(("train", "training", "trainval"), TRAIN),
}
IMAGE_WORDS = {"image", "images", "img", "imgs"}
FILLERS = {*IMAGE_WORDS, "set", "data", "dataset", "split", "files", "list", "labeled", "labelled"}
_MASKS = ("mask", "label", "annotation", "ann", "segmentation", "seg", "trimap")
MASK_WORDS = {*_MASKS, *(f"{word}s" for word in _MASKS), "gt", "groundtruth"}
NO_LABELS = "they are held out without labels"
_JOINED = re.compile(rf"\b({'|'.join(SIDES)})({'|'.join(FILLERS | MASK_WORDS)})\b")
_PAIRS = re.compile(r"\b(ground|hold|held|no|un) (truth|out|labels?|labell?ed)\b")


@lru_cache(2**16)
def words(name: str) -> tuple[str, ...]:
    """The words of seg_train, TrainSet, trainset or train2017, in lower case and without digits."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).lower()
    spaced = " ".join(re.findall(r"[^\W\d_]+", name))
    return tuple(_JOINED.sub(r"\1 \2", _PAIRS.sub(r"\1\2", spaced)).split())


def side_of(name: str) -> str | None:
    """The split that a word of this name stands for."""
    found = words(name)
    return next((side for word, side in SIDES.items() if word in found), None)


def qualifiers(name: str) -> frozenset[str]:
    """What a name says beyond its split: nothing in train_images, and `tube` in test_tube."""
    return frozenset(words(name)).difference(FILLERS, SIDES)


class Samples(NamedTuple):
    """The images that a source found. An empty label or side is one that it does not give."""

    names: list[str]
    labels: list[str]
    sides: list[str]


def build_dataset(samples: Samples, place: Callable[[str, list[str]], Split]) -> Dataset:
    """`place` makes a side's names into a split."""
    splits, labels = {}, {}
    for side in set(samples.sides):
        chosen = list(map(side.__eq__, samples.sides))
        splits[side] = place(side, list(compress(samples.names, chosen)))
        labels[side] = list(compress(samples.labels, chosen))
    return label_splits(splits, labels)


def label_splits(
    splits: dict[str, Split], labels: dict[str, list[str]], classes: Sequence[str] = ()
) -> Dataset:
    """Number the classes, and validate on the first held-out split that has labels.

    `classes` is the source's own order of them, if it has one.
    """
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
    index = ClassIndex((classes or class_order(names, train.path)) if len(names) > 1 else ())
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
        val = _without(val, val.labels < 0, NO_LABELS)
    others = [splits[UNLABELLED]] if UNLABELLED in splits else []
    return join_unlabelled(Dataset(train, val, index.classes), others)


def join_unlabelled(data: Dataset, others: Sequence[Split]) -> Dataset:
    """Add images to pre-training alone, except those that the data set already has.

    Images are compared by content, so no link to a validation image gets in, and no copy of one.
    """
    splits = [data.train]
    for other in others:
        seen = np.concatenate([split.hashes for split in splits])
        other = _without(other, np.isin(other.hashes, seen), "they already pre-train", logging.INFO)
        if data.val:
            other = _without(other, _among(other, data.val), "they are validation images")
        splits.append(other)
    if not any(splits[1:]):
        return data
    store = JoinedStore([split.store for split in splits])
    rows = np.concatenate([s.rows + start for s, start in zip(splits, store.starts, strict=True)])
    labels = data.train.labels
    if labels is not None:
        labels = np.pad(labels, (0, len(rows) - len(labels)), constant_values=-1)
    return replace(data, train=Split(data.train.path, store, labels, rows, data.train.given_format))


def check_overlap(data: Dataset) -> None:
    """Refuse a file that links put on both sides of the split, and count mere copies."""
    train, val = data.train, data.val
    hashes = train.hashes
    if not val or not (shared := np.isin(val.hashes, hashes) & (val.hashes != UNREADABLE)).any():
        return
    copies = val.subset(np.flatnonzero(shared))
    originals = train.subset(np.flatnonzero(np.isin(hashes, copies.hashes)))
    files = {os.path.realpath(name): name for name in originals.names}
    for name in copies.names:
        if twin := files.get(os.path.realpath(name)):
            raise DataError(
                f"{twin} and {name} are one file, which lies on both sides of the split. "
                "Remove it from one."
            )
    logger.warning(
        "The training images include exact copies of %s of the %s validation images, such as %s.",
        *(f"{len(copies):,}", f"{len(val):,}", copies.names[0]),
    )


def _among(split: Split, val: Split) -> NDArray[np.bool_]:
    found = np.isin(split.hashes, val.hashes)
    if not val.store.holds_files:
        # The earliest packs kept no hash of a file that they converted, but they kept its path.
        paths = set(map(os.path.abspath, val.names))
        found |= np.array([path in paths for path in map(os.path.abspath, split.names)], bool)
    return found


def _without(
    split: Split, dropped: NDArray[np.bool_], reason: str, level: int = logging.WARNING
) -> Split:
    if not dropped.any():
        return split
    report_left_out(int(dropped.sum()), split.names[dropped.argmax()], reason, level)
    return split.subset(np.flatnonzero(~dropped))
