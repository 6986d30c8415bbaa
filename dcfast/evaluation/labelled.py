"""Labelled images for classification: which are learnt from, which are scored, and how."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dcfast.artifacts.digest import digest
from dcfast.config import Config
from dcfast.data import hold_out
from dcfast.errors import UserError
from dcfast_loaders import Dataset, Split


@dataclass(frozen=True)
class Labelled:
    train: Split
    test: Split
    classes: tuple[str, ...]
    record: dict[str, Any]
    """What a result says about its data."""

    @property
    def digest(self) -> str:
        splits = (self.train, self.test)
        return digest(*(split.fingerprint for split in splits), *(split.labels for split in splits))


def open_labelled(data: Dataset, config: Config, *, pretrained_on: str | None) -> Labelled:
    """`pretrained_on` is the fingerprint of the encoder's own training images, if that is known."""
    splits = scoring_splits(data)
    if splits is None:
        raise UserError(
            f"The images in {config.data.root} have no labels, or only one class. "
            "Classification needs a folder for each class, or a list with a column of labels."
        )
    train, test = splits
    assert train.labels is not None
    record = {
        "scored_on": "the validation split"
        if test is data.val and not config.data.hold_out
        else "a fifth of the training split",
        "classes": len(data.classes),
        "transfer": pretrained_on and pretrained_on != data.train.fingerprint,
    }
    kept = share_of_each_class(train.labels, config.eval.label_fraction, config.run.seed)
    return Labelled(train.subset(kept), test, data.classes, record)


def scoring_splits(data: Dataset) -> tuple[Split, Split] | None:
    """What to learn from and what to score, or None for images without labels."""
    if data.train.labels is None or len(data.classes) < 2:
        return None
    if data.val is not None and data.val.labels is not None:
        return data.train, data.val
    return hold_out(data.train, len(data.train))


def share_of_each_class(labels: NDArray[np.int64], share: float, seed: int) -> NDArray[np.int64]:
    """Sorted positions, at least one for each class. A larger share holds every smaller one."""
    order = np.random.RandomState(seed).permutation(len(labels))
    order = order[labels[order].argsort(kind="stable")]
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    return np.sort(np.concatenate([rows[: max(1, round(share * len(rows)))] for rows in groups]))


def accuracy(scores: Tensor, labels: Tensor) -> dict[str, Any]:
    """Top-1 and top-5 in percent, from each image's score for each class."""
    first = scores.argmax(1) == labels
    # Ties count against the label, or classes with no vote at all would fill up the five.
    among_five = first | ((scores >= scores.gather(1, labels[:, None])).sum(1) <= 5)
    return {
        "top1": 100 * int(first.sum()) / len(labels),
        "top5": 100 * int(among_five.sum()) / len(labels),
        "images": len(labels),
    }
