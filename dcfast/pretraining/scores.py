"""The scores before and after a run, as entries of its summary."""

import logging
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dcfast.config.parts import Feeding, Networks
from dcfast.config.schema import DataSettings
from dcfast.data import ListingRules, list_data
from dcfast.engine.batchnorm import batch_norms, synchronise_batchnorm
from dcfast.engine.gradients import micro_batch_slices
from dcfast.engine.speed import resolve_precision
from dcfast.errors import UserError
from dcfast.evaluation.accuracy import classification_scores
from dcfast.evaluation.features import Features, extract_features
from dcfast.evaluation.knn import knn_predictions
from dcfast.evaluation.labelled import Labelled, scoring_splits, why_unscorable
from dcfast.evaluation.results import scores_in_words
from dcfast.models.backbone import Backbone
from dcfast.models.sizes import in_pixels
from dcfast.models.spec import EncoderSpec
from dcfast.pretraining.comparison import (
    MOST_CLASSES,
    ROLES,
    compare,
    few_label_hits,
    log_comparison,
)
from dcfast.pretraining.rivals import Rival, cost_of
from dcfast.pretraining.teacher import cached_features
from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runs.folder import RunFolder
from dcfast.runtime.world import World
from dcfast_kernels.augment import Size
from dcfast_loaders import DataError, Dataset, Loader, Split

log = logging.getLogger(__name__)

# At BatchNorm's usual momentum, the steps before these weigh 3e-5 in its statistics.
REPLAYED_STEPS = 50

FeaturesOf = Callable[[Split], Features]


@dataclass(frozen=True)
class RunScores:
    networks: Networks
    data: Dataset
    folder: RunFolder
    world: World
    feeding: Feeding
    is_wanted: bool
    holds_out: bool
    has_start: bool
    """Whether the encoder began with weights that know something."""
    own_size: Size | None
    """A larger size that those were trained for, at which they may do far better."""
    rivals: Mapping[str, Rival]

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
            stored = self._score(self._features(encoder), labelled, "before training")
            if stored and self.has_start:
                self._add_rivals(stored, encoder, labelled)
            if self.world.is_main:
                self.folder.update_record(start_scores=stored)
        return stored

    def after_training(self, encoder: Backbone, start: dict[str, Any] | None) -> dict[str, Any]:
        """`start` is what `before_training` gave."""
        labelled = self._labelled("after training")
        end = labelled and self._score(self._features(encoder), labelled, "after training")
        before, after = (scores and scores["knn"] for scores in (start, end))
        summary = {
            "knn_top1": after and after["top1"],
            "knn_scored_on": after and after["scored_on"],
            "knn": after,
            "knn_top1_untrained": before and before["top1"],
            "knn_untrained": before,
            "comparison": compare(start["hits"], end["hits"]) if start and end else None,
        }
        if start and "encoders" in start:
            summary["encoders"] = start["encoders"]
        if self.is_wanted and self.has_start and not summary["comparison"]:
            log.info("Without labels, nothing shows whether the encoder is better than its start.")
        log_comparison(summary)
        return summary

    def _add_rivals(self, stored: dict[str, Any], start: Backbone, labelled: Labelled) -> None:
        """Their hits, and what each encoder costs."""
        device, spec = self.world.device, self.networks.spec
        precision = resolve_precision(self.feeding.train.precision, device)
        costs = stored["encoders"] = {}

        def add(role: str, encoder: StoredEncoder, features: FeaturesOf) -> None:
            when = f"of {ROLES[role]}, at {in_pixels(encoder.spec.image_size)}"
            scores = self._score(features, labelled, when)
            assert scores is not None
            stored["hits"] |= {f"{role}_{name}": hits for name, hits in scores["hits"].items()}
            costs[role] = cost_of(encoder, precision, device)

        start = deepcopy(start)  # Timing takes it off the device.
        costs["start"] = cost_of(StoredEncoder(start, spec), precision, device)
        if self.own_size:
            larger = spec.model_copy(update={"image_size": self.own_size})
            add("own_size", StoredEncoder(start, larger), self._features(start, larger))
        for role, rival in self.rivals.items():
            cached = partial(cached_features, rival.encoder, feeding=self.feeding, world=self.world)
            add(role, rival.encoder, cached)
            costs[role]["source"] = rival.source

    def _features(self, encoder: Backbone, spec: EncoderSpec | None = None) -> FeaturesOf:
        options: dict[str, Any] = {"workers": self.feeding.workers, "keep_images": True}
        spec = spec or self.networks.spec
        return partial(extract_features, encoder, spec, world=self.world, **options)

    def _labelled(self, when: str) -> Labelled | None:
        if not self.is_wanted:
            return None
        if cause := why_unscorable(self.data):
            log.info("kNN %s is skipped, because %s.", when, cause)
            return None
        return scoring_splits(self.data, held_out=self.holds_out)

    def _score(self, features: FeaturesOf, labelled: Labelled, when: str) -> dict[str, Any] | None:
        world, bank, queries = self.world, features(labelled.train), features(labelled.test)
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
