"""The scores before and after a run, as entries of its summary."""

import logging
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from dcfast.adapting.features import AdaptedFeatures
from dcfast.adapting.fit import Fitted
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
from dcfast.models.adapter import Adapter, with_adapter
from dcfast.models.backbone import Backbone
from dcfast.models.sizes import in_pixels
from dcfast.pretraining.comparison import (
    MOST_CLASSES,
    compare,
    few_label_hits,
)
from dcfast.pretraining.recalibration import recalibrated
from dcfast.pretraining.rivals import Rival, cost_of
from dcfast.pretraining.teacher import cached_features
from dcfast.runs.comparison import ROLES
from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runs.folder import RunFolder
from dcfast.runtime.world import World
from dcfast_loaders import DataError, Dataset, Loader, Split

log = logging.getLogger(__name__)

# At BatchNorm's usual momentum, the steps before these weigh 3e-5 in its statistics.
REPLAYED_STEPS = 50

BEFORE, AFTER = "before training", "after training"

Scores = dict[str, Any]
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
    rivals: Mapping[str, Rival]

    def before_training(
        self, start: Backbone, loader: Loader, *, own: Adapter | None, solved: Fitted | None
    ) -> Scores | None:
        """Kept in the run's record, since on ImageNet it takes minutes that a resume can spare.

        `own` is the adapter that the start came with, and `solved` the one that this run gave it.
        """
        record = self.folder.read_record()
        stored = record.start_scores if record else None
        self.world.barrier()
        labelled = self._labelled(BEFORE)
        # The validation images and the labels may have changed while the run was stopped.
        if not labelled or (stored and stored["data"] == labelled.digest):
            return stored
        # Starting weights are scored as they came.
        if not self.has_start and self.feeding.train.recalibrate_batchnorm:
            start = recalibrated(start, self.feeding, self.data.train, self.world.device)
        elif not self.has_start:
            start = without_learning(start, self.networks, loader, self.world)
        closed_form = backbone = None
        if solved:
            alone = "of the start's backbone alone" if own else BEFORE
            adapted = f"of {ROLES['closed_form']}"
            closed_form, backbone = self._score_both(solved.features, labelled, adapted, alone)
        if solved and not own:
            stored, backbone = backbone, None
        else:
            stored = self._score(self._features(with_adapter(start, own)), labelled, BEFORE)
        if stored and self.has_start:
            self._add_rivals(stored, deepcopy(with_adapter(start, own)), labelled)
            stored |= {"closed_form": closed_form, "backbone": backbone}
        if self.world.is_main:
            self.folder.update_record(start_scores=stored)
        return stored

    def after_training(
        self, result: StoredEncoder, start: Scores | None, solved: Fitted | None
    ) -> dict[str, Any]:
        """`start` is what `before_training` gave."""
        labelled, closed_form = self._labelled(AFTER), start and start.get("closed_form")
        end, others = None, {}
        if start and closed_form and not result.total_steps:
            end, others = closed_form, {"backbone": start["backbone"]}
        elif labelled and solved:
            alone = f"of {ROLES['backbone']}"
            end, backbone = self._score_both(solved.features, labelled, AFTER, alone)
            others = {"closed_form": closed_form, "backbone": backbone}
        elif labelled:
            end = self._score(self._features(result.network), labelled, AFTER)
        before, after = (scores and scores["knn"] for scores in (start, end))
        summary = {
            "knn_top1": after and after["top1"],
            "knn_scored_on": after and after["scored_on"],
            "knn": after,
            "knn_top1_untrained": before and before["top1"],
            "knn_untrained": before,
            "comparison": None,
        }
        if start and end:
            hits = dict(start["hits"])
            for role, scores in others.items():
                hits |= _hits_of(role, scores) if scores else {}
            summary["comparison"] = compare(hits, end["hits"])
        if start and "encoders" in start:
            costs = summary["encoders"] = dict(start["encoders"])
            if result.adapter:
                costs["result"] = costs["closed_form"] = self._cost(result)
                costs["backbone"] = self._cost(replace(result, adapter=None))
        if self.is_wanted and self.has_start and not summary["comparison"]:
            log.info("Without labels, nothing shows whether the encoder is better than its start.")
        return summary

    def _add_rivals(self, stored: Scores, start: Backbone, labelled: Labelled) -> None:
        """Their hits, and what each encoder costs. Timing takes `start` off the device."""
        spec = self.networks.spec
        costs = stored["encoders"] = {"start": self._cost(StoredEncoder(start, spec))}
        for role, rival in self.rivals.items():
            encoder, costs[role] = rival.encoder, rival.cost
            cached = partial(cached_features, encoder, feeding=self.feeding, world=self.world)
            when = f"of {ROLES[role]}, at {in_pixels(encoder.spec.image_size)}"
            scores = self._score(cached, labelled, when)
            assert scores is not None
            stored["hits"] |= _hits_of(role, scores)

    def _cost(self, encoder: StoredEncoder) -> dict[str, Any]:
        device = self.world.device
        return cost_of(encoder, resolve_precision(self.feeding.train.precision, device), device)

    def _score_both(
        self, features: AdaptedFeatures, labelled: Labelled, adapted: str, alone: str
    ) -> tuple[Scores | None, Scores | None]:
        """With the adapter and without, from one pass. Each is named for the log."""
        network = features.network
        bank, queries = features.of(labelled.train), features.of(labelled.test)

        def score(columns: slice, when: str) -> Scores | None:
            return self._score_rows(bank.columns(columns), queries.columns(columns), labelled, when)

        return score(network.adapted_columns, adapted), score(network.own_columns, alone)

    def _features(self, encoder: nn.Module) -> FeaturesOf:
        options: dict[str, Any] = {"workers": self.feeding.workers, "keep_images": True}
        return partial(extract_features, encoder, self.networks.spec, world=self.world, **options)

    def _labelled(self, when: str) -> Labelled | None:
        if not self.is_wanted:
            return None
        if cause := why_unscorable(self.data):
            log.info("kNN %s is skipped, because %s.", when, cause)
            return None
        return scoring_splits(self.data, held_out=self.holds_out)

    def _score(self, features: FeaturesOf, labelled: Labelled, when: str) -> Scores | None:
        return self._score_rows(features(labelled.train), features(labelled.test), labelled, when)

    def _score_rows(
        self, bank: Features, queries: Features, labelled: Labelled, when: str
    ) -> Scores | None:
        world = self.world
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


def _hits_of(role: str, scores: Scores) -> dict[str, list[float]]:
    return {f"{role}_{name}": hits for name, hits in scores["hits"].items()}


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
