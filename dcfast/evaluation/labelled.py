"""Which labelled images are learnt from, which are scored, and whether pre-training saw those."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dcfast.artifacts.files import digest
from dcfast.config.schema import DataSettings
from dcfast.data import TODAY, each_class, fifth_of, open_data
from dcfast.errors import UserError
from dcfast.runs.folder import RunFolder
from dcfast.runs.record import Record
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

    def with_share(self, share: float, seed: int) -> Self:
        """With that share of each class's labels to learn from."""
        assert self.train.labels is not None
        kept = share_of_each_class(self.train.labels, share, seed)
        return replace(self, train=self.train.subset(kept))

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


def scoring_splits(data: Dataset, *, held_out: bool) -> Labelled:
    """For an encoder that was pre-trained on `data.train`. `why_unscorable` must find nothing."""
    assert data.labelled is not None
    if (validation := _labelled_validation(data)) is not None:
        name = A_FIFTH if held_out else VALIDATION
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
    settings: DataSettings,
    run: RunFolder | None,
    held: Any = None,
    *,
    other_root: bool,
    flagged: Collection[str] = (),
) -> Labelled:
    """An evaluation's images. `other_root`: the user named them, and no list of classes.

    `held` are a program's, and `flagged` are the settings that the user gave outright.
    """
    record = run.read_record() if run else None
    if held is not None:
        data = open_data(settings, held, record.listing_rules if record else TODAY)
    else:
        others = _for_other_images(settings, run, flagged) if other_root else settings
        data = _own_or_other(settings, others, record)
    if cause := why_unscorable(data):
        raise UserError(
            f"{settings.root or data.train.path} cannot be scored, because {cause}. "
            "Classification needs two classes or more: a folder for each, or a list with a column "
            "of labels."
        )
    labelled = scoring_splits(data, held_out=settings.hold_out)
    if run is None or record is None:
        return replace(labelled, seen_in_pretraining=None, transfer=None)
    if record.trained_on(data.train):
        return labelled
    return _compared_with_run(labelled, settings.root, run, record)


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


def _for_other_images(
    settings: DataSettings, run: RunFolder | None, flagged: Collection[str]
) -> DataSettings:
    """A run's list of classes and its column of labels say nothing of other images."""
    unset = {"classes": None}
    column = settings.label_column
    if column and run and "data.label_column" not in flagged:
        own = run.read_config(with_method=False).data
        if column == own.label_column:
            unset["label_column"] = None
    return settings.model_copy(update=unset)


def _own_or_other(own: DataSettings, other: DataSettings, record: Record | None) -> Dataset:
    """A run's own images are read as the run read them, wherever they are now."""
    if record and (dict(own) != dict(other) or record.listing_rules != TODAY):
        with suppress(DataError):
            data = open_data(own, rules=record.listing_rules)
            if record.trained_on(data.train):
                return data
    return open_data(other)


def _compared_with_run(
    labelled: Labelled, root: Path | None, run: RunFolder, record: Record
) -> Labelled:
    """Another list, or another cut of the same folder, may still name the run's own images."""
    own = run.read_config(with_method=False).data
    same_root = root == own.root
    log.info("Opening the run's own images, to see whether the scored ones are among them.")
    try:
        pretraining = open_data(own, rules=record.listing_rules).train
    except (UserError, DataError):
        log.info("They cannot be opened, so that is not known.")
        return replace(labelled, seen_in_pretraining=None, transfer=None if same_root else True)
    return replace(
        labelled,
        seen_in_pretraining=count_shared_images(labelled.test, pretraining),
        transfer=not (same_root and record.trained_on(pretraining)),
    )
