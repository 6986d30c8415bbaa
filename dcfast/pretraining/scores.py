"""The scores before and after a run, as entries of its summary."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dcfast.config.parts import Networks
from dcfast.config.schema import DataSettings
from dcfast.data import ListingRules, list_data
from dcfast.engine.batchnorm import batch_norms, synchronise_batchnorm
from dcfast.engine.gradients import micro_batch_slices
from dcfast.errors import UserError
from dcfast.evaluation.accuracy import classification_scores
from dcfast.evaluation.features import extract_features
from dcfast.evaluation.knn import knn_predictions
from dcfast.evaluation.labelled import Labelled, scoring_splits, why_unscorable
from dcfast.evaluation.results import scores_in_words
from dcfast.models.backbone import Backbone
from dcfast.models.sizes import area, in_pixels, shaped_like
from dcfast.pretraining.comparison import (
    MOST_CLASSES,
    at_own_size,
    compare,
    few_label_hits,
    log_comparison,
)
from dcfast.runs.folder import RunFolder
from dcfast.runs.weights import configured_card
from dcfast.runtime.world import World
from dcfast_kernels.augment import Size, sides
from dcfast_loaders import DataError, Dataset, Loader

log = logging.getLogger(__name__)

# At BatchNorm's usual momentum, the steps before these weigh 3e-5 in its statistics.
REPLAYED_STEPS = 50


@dataclass(frozen=True)
class RunScores:
    networks: Networks
    data: Dataset
    folder: RunFolder
    world: World
    workers: int | None
    is_wanted: bool
    holds_out: bool
    has_start: bool
    """Whether the encoder began with weights that know something."""
    own_size: Size | None
    """A larger size that those were trained for, at which they may do far better."""

    def before_training(self, encoder: Backbone, loader: Loader) -> dict[str, Any] | None:
        """Kept in the run's record, since on ImageNet it takes minutes that a resume can spare."""
        record = self.folder.read_record()
        stored = record.start_scores if record else None
        self.world.barrier()
        labelled = self._labelled("before training")
        # The validation images and the labels may have changed while the run was stopped.
        if labelled and (stored is None or stored["data"] != labelled.digest):
            if not self.has_start:  # Starting weights are scored as they came.
                encoder = without_learning(encoder, self.networks, loader, self.world)
            stored = self._score(encoder, labelled, "before training")
            if stored and self.own_size:
                when = f"before training, at {in_pixels(self.own_size)}"
                own = self._score(encoder, labelled, when, self.own_size)
                assert own is not None
                stored["hits"] |= at_own_size(own["hits"])
            if self.world.is_main:
                self.folder.update_record(start_scores=stored)
        return stored

    def after_training(self, encoder: Backbone, start: dict[str, Any] | None) -> dict[str, Any]:
        """`start` is what `before_training` gave."""
        labelled = self._labelled("after training")
        end = self._score(encoder, labelled, "after training") if labelled else None
        before, after = (scores and scores["knn"] for scores in (start, end))
        comparison = None
        if start and end:
            comparison = compare(start["hits"], end["hits"] | at_own_size(end["hits"]))
        if comparison and after:
            log_comparison(comparison, after["images"], after["scored_on"])
        elif self.is_wanted and self.has_start:
            log.info("Without labels, nothing shows whether the encoder is better than its start.")
        return {
            "knn_top1": after and after["top1"],
            "knn_scored_on": after and after["scored_on"],
            "knn": after,
            "knn_top1_untrained": before and before["top1"],
            "knn_untrained": before,
            "comparison": comparison,
        }

    def _labelled(self, when: str) -> Labelled | None:
        if not self.is_wanted:
            return None
        if cause := why_unscorable(self.data):
            log.info("kNN %s is skipped, because %s.", when, cause)
            return None
        return scoring_splits(self.data, held_out=self.holds_out)

    def _score(
        self, encoder: Backbone, labelled: Labelled, when: str, size: Size | None = None
    ) -> dict[str, Any] | None:
        world, workers, spec = self.world, self.workers, self.networks.spec
        spec = spec.model_copy(update={"image_size": size or spec.image_size})
        bank, queries = (
            extract_features(encoder, spec, split, world, workers=workers, keep_images=True)
            for split in (labelled.train, labelled.test)
        )
        if not (bank.total(world) and queries.total(world)):
            log.warning("kNN %s is skipped, because one of its splits has no readable image.", when)
            return None
        predictions = knn_predictions(bank, queries, labelled, world)
        about = {key: labelled.record[key] for key in ("scored_on", "seen_in_pretraining")}
        scores = about | classification_scores(predictions, labelled.classes)
        log.info("kNN %s: %s.", when, scores_in_words(scores))
        hits = {"knn": (predictions.predicted == predictions.labels).int().tolist()}
        if self.has_start and len(labelled.classes) <= MOST_CLASSES:
            hits |= few_label_hits(bank, queries, labelled, world)
        return {"knn": scores, "hits": hits, "data": labelled.digest}


def larger_own_size(weights: str | Path | None, run_size: Size) -> Size | None:
    """The size that a model with a configuration was trained for, if the run shows it less."""
    card = configured_card(weights) if weights else None
    # A transformer of timm's has had its position embeddings resized to the run's images.
    if card is None or card.size is None or card.is_built_for_its_size:
        return None
    size = shaped_like(sides(card.size)[-1], run_size)
    return size if area(size) > area(run_size) else None


def share_seen_in_pretraining(
    summary: Mapping[str, Any], settings: DataSettings, rules: ListingRules
) -> float | None:
    """The share of the images in a run's kNN that it was pre-trained on, where that can be told."""
    if scores := summary.get("knn"):
        return scores["seen_in_pretraining"] / scores["images"]
    if summary.get("knn_top1") is None or settings.hold_out:
        return 0.0
    try:  # A bare score does not say, but a fifth is cut only for want of validation labels.
        data = list_data(settings, rules=rules)
    except (UserError, DataError):
        return None
    return float(data.val is None or data.val.labels is None)


@torch.no_grad()
def without_learning(
    encoder: Backbone, networks: Networks, loader: Loader, world: World
) -> Backbone:
    """A copy of a new encoder, as this run would leave it at a learning rate of zero.

    BatchNorm gathers its statistics all the same, and they alone can add 25 points of kNN. Even
    which batches came last can move it by as much, so the run's own last batches are replayed.
    """
    fresh = [not norm.num_batches_tracked for norm in batch_norms(encoder)]
    if not any(fresh):
        return encoder
    copy, train = deepcopy(encoder).to(world.device).train(), networks.train
    synchronise_batchnorm(copy, world)
    momenta = {norm: norm.momentum for norm in batch_norms(copy) if norm.momentum}
    first_step = max(0, train.epochs * loader.steps_per_epoch - REPLAYED_STEPS)
    first_epoch, place = divmod(first_step, loader.steps_per_epoch)
    twinned = networks.has_twin_encoders
    views = (
        view[rows]
        for epoch in range(first_epoch, train.epochs)
        for batch in loader.epoch(epoch, place if epoch == first_epoch else 0)
        for rows in micro_batch_slices(train.batch_size, train.micro_batch_size, world)
        for view in batch.views[: 1 if twinned else None]
    )
    with torch.random.fork_rng([world.device] if world.device.type == "cuda" else []):
        torch.manual_seed(networks.seed)
        for passes, view in enumerate(views, 1):
            # A longer run has forgotten the initial statistics, so a plain mean replaces them.
            for norm, momentum in momenta.items() if first_step else ():
                norm.momentum = max(momentum, 1 / passes)
            copy(view)
    return copy
