"""Which labelled images are learnt from, which are scored, and whether pre-training saw those."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcfast.artifacts.files import digest
from dcfast.config import Config
from dcfast.config.loading import changed
from dcfast.data import each_class, fifth_of, is_earlier, open_data
from dcfast.errors import UserError
from dcfast.runs.folder import RunFolder
from dcfast_loaders import UNREADABLE, DataError, Dataset, Split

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
        labelled = Labelled(data.labelled, validation, data.classes, name, seen, transfer=False)
    else:
        train, test = fifth_of(data)
        labelled = Labelled(train, test, data.classes, A_FIFTH, len(test), transfer=False)
    unscored = np.setdiff1d(np.asarray(labelled.train.labels), np.asarray(labelled.test.labels))
    if len(unscored) and labelled.test_name == A_FIFTH:
        log.warning(
            "The scored fifth has no image of %s of the classes, such as %r, so the scores say "
            "nothing of those. A class needs two images or more.",
            *(f"{len(unscored):,}", data.classes[unscored[0]]),
        )
    return labelled


def open_labelled(
    config: Config,
    run: RunFolder | None,
    given: Dataset | None = None,
    *,
    other_root: bool,
    flagged: Collection[str] = (),
) -> Labelled:
    """An evaluation's images. `other_root`: the user named them, and no list of classes.

    `flagged` are the settings that the user gave outright.
    """
    fingerprint = run.read_record()["data_fingerprint"] if run and run.record.exists() else None
    began = run.began_in_format() if run else None
    if given:
        data = open_data(config, given, began_in_format=began)
    else:
        others = _for_other_images(config, run, flagged) if other_root else config
        data = _own_or_other(config, others, fingerprint, began)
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
        labelled = _compared_with_run(labelled, config, run, fingerprint)
    assert labelled.train.labels is not None
    kept = share_of_each_class(labelled.train.labels, config.eval.label_fraction, config.run.seed)
    return replace(labelled, train=labelled.train.subset(kept))


def share_of_each_class(labels: NDArray[np.int64], share: float, seed: int) -> NDArray[np.int64]:
    """Sorted positions, at least one for each class. A larger share holds every smaller one."""
    groups = each_class(labels, seed)
    return np.sort(np.concatenate([rows[: max(1, round(share * len(rows)))] for rows in groups]))


def count_shared_images(test: Split, pretraining: Split) -> int:
    """The test images that are also in `pretraining`, wherever they lie and whatever their name."""
    hashes = test.hashes
    return int(np.isin(hashes[hashes != UNREADABLE], pretraining.hashes).sum())


def _labelled_validation(data: Dataset) -> Split | None:
    return None if data.val is None else Dataset(data.val, None, data.classes).labelled


def _matches(split: Split, fingerprint: str | None) -> bool:
    return fingerprint == split.fingerprint or fingerprint == split.format_1_fingerprint


def _for_other_images(config: Config, run: RunFolder | None, flagged: Collection[str]) -> Config:
    """A run's list of classes and its column of labels say nothing of other images."""
    unset = {"data.classes": ""} if config.data.classes else {}
    column = config.data.label_column
    if column and run and "data.label_column" not in flagged:
        unset |= {"data.label_column": ""} if column == run.read_config().data.label_column else {}
    return changed(config, unset) if unset else config


def _own_or_other(
    own: Config, other: Config, fingerprint: str | None, began_in_format: int | None
) -> Dataset:
    """A run's own images are read as the run read them, wherever they are now."""
    if own is not other or is_earlier(began_in_format):
        with suppress(DataError):
            data = open_data(own, began_in_format=began_in_format)
            if _matches(data.train, fingerprint):
                return data
    return open_data(other)


def _compared_with_run(
    labelled: Labelled, config: Config, run: RunFolder, fingerprint: str
) -> Labelled:
    """Another list, or another cut of the same folder, may still name the run's own images."""
    own = run.read_config()
    same_root = config.data.root == own.data.root
    log.info("Opening the run's own images, to see whether the scored ones are among them.")
    try:
        pretraining = open_data(own, began_in_format=run.began_in_format()).train
    except (UserError, DataError):
        log.info("They cannot be opened, so that is not known.")
        return replace(labelled, seen_in_pretraining=None, transfer=None if same_root else True)
    return replace(
        labelled,
        seen_in_pretraining=count_shared_images(labelled.test, pretraining),
        transfer=not (same_root and _matches(pretraining, fingerprint)),
    )
