"""Which labelled images are learnt from, which are scored, and whether pre-training saw those."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcfast.artifacts.files import digest
from dcfast.config import Config
from dcfast.config.loading import changed
from dcfast.data import hold_out, open_data
from dcfast.errors import UserError
from dcfast.runs.folder import RunFolder
from dcfast_loaders import DataError, Dataset, Split
from dcfast_loaders.system.hashing import UNREADABLE

log = logging.getLogger(__name__)

VALIDATION, A_FIFTH = "the validation split", "a fifth of the training split"


@dataclass(frozen=True)
class Labelled:
    train: Split
    test: Split
    classes: tuple[str, ...]
    test_name: str = A_FIFTH
    seen_in_pretraining: int | None = None
    """How many of the test images the encoder was pre-trained on, where that is known."""
    transfer: bool | None = None

    @property
    def digest(self) -> str:
        splits = (self.train, self.test)
        labels = (split.labels for split in splits)
        return digest(*(split.fingerprint for split in splits), *labels, self.classes)

    @property
    def record(self) -> dict[str, Any]:
        """What a result says about its data."""
        return {
            "scored_on": scored_on(self.test_name, self.seen_in_pretraining, len(self.test)),
            "seen_in_pretraining": self.seen_in_pretraining,
            "classes": len(self.classes),
            "transfer": self.transfer,
        }


def scored_on(test_name: str, seen: int | None, images: int) -> str:
    if seen:
        share = "which" if seen >= images else f"{seen} of whose images"
        return f"{test_name}, {share} pre-training saw"
    unknown = seen is None and test_name == A_FIFTH
    return f"{test_name}, which pre-training may have seen" if unknown else test_name


def why_unscorable(data: Dataset) -> str | None:
    """What keeps these images from being classified, as the end of a sentence."""
    if data.labelled is None and _labelled_validation(data) is not None:
        return (
            "only the validation images have labels, and a classifier has to learn from labelled "
            "training images"
        )
    if data.labelled is None:
        return "the images have no labels"
    if len(np.unique(np.asarray(data.labelled.labels))) < 2:
        return "the labelled training images are all in one class"
    return None


def scoring_splits(data: Dataset, config: Config) -> Labelled:
    """For an encoder that was pre-trained on `data.train`. `why_unscorable` must find nothing."""
    assert data.labelled is not None
    if (validation := _labelled_validation(data)) is not None:
        name = A_FIFTH if config.data.hold_out else VALIDATION
        seen = count_shared_images(validation, data.train)
        return Labelled(data.labelled, validation, data.classes, name, seen, transfer=False)
    train, test = hold_out(data.labelled, len(data.labelled))
    return Labelled(train, test, data.classes, A_FIFTH, len(test), transfer=False)


def open_labelled(
    config: Config, run: RunFolder | None, given: Dataset | None = None, *, other_root: bool
) -> Labelled:
    """An evaluation's images. `other_root`: the user named them, and no list of classes."""
    fingerprint = run.read_record()["data_fingerprint"] if run and run.record.exists() else None
    data = (
        _own_or_whole(config, fingerprint) if other_root and not given else open_data(config, given)
    )
    if cause := why_unscorable(data):
        raise UserError(
            f"{config.data.root or data.train.path} cannot be scored, because {cause}. "
            "Classification needs two classes or more: a folder for each, or a list with a column "
            "of labels."
        )
    labelled = scoring_splits(data, config)
    if run is None or fingerprint is None:
        labelled = replace(labelled, seen_in_pretraining=None, transfer=None)
    elif not _matches(data.train, fingerprint):
        labelled = _compared_with_run(labelled, config, run.read_config(), fingerprint)
    assert labelled.train.labels is not None
    kept = share_of_each_class(labelled.train.labels, config.eval.label_fraction, config.run.seed)
    return replace(labelled, train=labelled.train.subset(kept))


def share_of_each_class(labels: NDArray[np.int64], share: float, seed: int) -> NDArray[np.int64]:
    """Sorted positions, at least one for each class. A larger share holds every smaller one."""
    order = np.random.RandomState(seed).permutation(len(labels))
    order = order[labels[order].argsort(kind="stable")]
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    return np.sort(np.concatenate([rows[: max(1, round(share * len(rows)))] for rows in groups]))


def count_shared_images(test: Split, pretraining: Split) -> int:
    """The test images that are also in `pretraining`, wherever they lie and whatever their name."""
    hashes = test.hashes
    return int(np.isin(hashes[hashes != UNREADABLE], pretraining.hashes).sum())


def _labelled_validation(data: Dataset) -> Split | None:
    return None if data.val is None else Dataset(data.val, None, data.classes).labelled


def _matches(split: Split, fingerprint: str | None) -> bool:
    return fingerprint == split.fingerprint or fingerprint == split.format_1_fingerprint


def _own_or_whole(config: Config, fingerprint: str | None) -> Dataset:
    """A run's list of classes applies to its own images, wherever they are, and to no others."""
    if config.data.classes:
        with suppress(DataError):
            if _matches((data := open_data(config)).train, fingerprint):
                return data
    return open_data(changed(config, {"data.classes": ""}))


def _compared_with_run(
    labelled: Labelled, config: Config, own: Config, fingerprint: str
) -> Labelled:
    """Another list, or another cut of the same folder, may still name the run's own images."""
    same_root = config.data.root == own.data.root
    log.info("Opening the run's own images, to see whether the scored ones are among them.")
    try:
        pretraining = open_data(own).train
    except (UserError, DataError):
        log.info("They cannot be opened, so that is not known.")
        return replace(labelled, seen_in_pretraining=None, transfer=None if same_root else True)
    return replace(
        labelled,
        seen_in_pretraining=count_shared_images(labelled.test, pretraining),
        transfer=not (same_root and _matches(pretraining, fingerprint)),
    )
