"""What names a split, and how the splits that a source found become a data set."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.errors import DataError
from dcfast_loaders.hashing import UNREADABLE
from dcfast_loaders.sources.classes import ClassIndex, class_order
from dcfast_loaders.sources.files import report_left_out
from dcfast_loaders.split import Dataset, Split
from dcfast_loaders.stores import JoinedStore, Store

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
FILLERS = {*IMAGE_WORDS, "set", "data", "dataset", "split", "files", "labeled", "labelled"}
MASK_WORDS = {
    *("mask", "label", "annotation", "segmentation", "trimap"),
    *("masks", "labels", "annotations", "segmentations", "trimaps", "gt", "groundtruth"),
}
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
    return frozenset(words(name)) - FILLERS - SIDES.keys()


@dataclass(frozen=True)
class SourceSplit:
    """One split as a source found it."""

    path: Path
    store: Store
    classes: Sequence[str]
    """Each image's class by name, or an empty string."""


def into_parts(
    names: list[str],
    classes: list[str],
    sides: list[str],
    place: Callable[[str, list[str]], tuple[Path, Store]],
) -> dict[str, SourceSplit]:
    """Sort images by their sides. `place` makes a side's names into a store."""
    parts = {}
    for side in dict.fromkeys(sides):
        chosen = list(map(side.__eq__, sides))
        path, store = place(side, list(compress(names, chosen)))
        parts[side] = SourceSplit(path, store, list(compress(classes, chosen)))
    return parts


def build_dataset(parts: Mapping[str, SourceSplit]) -> Dataset:
    """Number the classes, and validate on the first held-out split that has labels."""
    train, names = parts[TRAIN], set(parts[TRAIN].classes) - {""}
    held_out = [parts[side] for side in HELD_OUT if side in parts]
    val = next((part for part in held_out if any(part.classes) or len(names) < 2), None)
    for part in (part for part in held_out if part is not val):
        count, example = len(part.classes), part.store.names[0]
        if val:
            report_left_out(count, example, "another split is used to validate", logging.INFO)
        else:
            report_left_out(count, example, "they are held out without labels")
    # A folder or an id for each image is no labelling, unless another split shares the names.
    if len(names) < 2 or (len(names) == len(train.classes) and not val):
        train = replace(train, classes=[])
        names = set(val.classes if val else ()) - {""}
        if len(names) < 2:
            bare = Split(val.path, val.store) if val else None
            return Dataset(Split(train.path, train.store), bare, ())
        logger.warning(
            "The validation images have labels, but %s has no two classes to learn them from, "
            "so nothing can be scored.",
            train.path,
        )
    index = ClassIndex(class_order(names, train.path))

    def numbered(part: SourceSplit) -> Split:
        labels = index.numbers(part.classes, part.path) if part.classes else None
        return Split(part.path, part.store, labels)

    return Dataset(numbered(train), _with_labels(numbered(val)) if val else None, index.classes)


def join_unlabelled(data: Dataset, others: Sequence[Split]) -> Dataset:
    """Add images to pre-training alone, except those that the data set already has.

    Images are compared by content, so no link to a validation image gets in, and no copy of one.
    """
    if not others:
        return data
    splits, seen = [data.train], data.train.hashes
    for other in others:
        new = ~np.isin(other.hashes, seen)
        if not new.all():
            example = other.names[new.argmin()]
            report_left_out(int((~new).sum()), example, "they already pre-train", logging.INFO)
        if data.val and (leaked := new & _among(other, data.val)).any():
            example = other.names[leaked.argmax()]
            report_left_out(int(leaked.sum()), example, "they are validation images")
            new &= ~leaked
        splits.append(other.subset(np.flatnonzero(new)))
        seen = np.concatenate([seen, splits[-1].hashes])
    if not any(splits[1:]):
        return data
    store = JoinedStore([split.store for split in splits])
    rows = np.concatenate([s.rows + start for s, start in zip(splits, store.starts, strict=True)])
    labels = data.train.labels
    if labels is not None:
        labels = np.pad(labels, (0, len(rows) - len(labels)), constant_values=-1)
    return replace(data, train=Split(data.train.path, store, labels, rows))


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
        "%s of the %s validation images, such as %s, have exact copies among the training images.",
        *(f"{len(copies):,}", f"{len(val):,}", copies.names[0]),
    )


def _among(split: Split, val: Split) -> NDArray[np.bool_]:
    found = np.isin(split.hashes, val.hashes)
    if not val.store.holds_files:
        # The earliest packs kept no hash of a file that they converted, but they kept its path.
        paths = set(map(os.path.abspath, val.names))
        found |= np.array([os.path.abspath(name) in paths for name in split.names])  # noqa: PTH100
    return found


def _with_labels(val: Split) -> Split:
    assert val.labels is not None
    if not (bare := val.labels < 0).any():
        return val
    report_left_out(int(bare.sum()), val.names[bare.argmax()], "they are held out without labels")
    return val.subset(np.flatnonzero(~bare))
