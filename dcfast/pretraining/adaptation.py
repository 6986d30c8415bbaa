"""A run's two adapters: the start's, which it may learn from, and the one that it ends in."""

import logging
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dcfast.adapting.fit import Fitted, Fitting
from dcfast.adapting.solve import Choice, Shares
from dcfast.evaluation.labelled import scoring_splits, why_unscorable
from dcfast.models.backbone import Backbone
from dcfast.pretraining.resolve import ResolvedRun
from dcfast.pretraining.teacher import store_adapted_features, stored_features
from dcfast.runtime.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adaptation:
    run: ResolvedRun
    world: World

    def of_start(self, start: Backbone) -> Fitted:
        """It makes the run's choice, and what a method with a teacher then learns from."""
        run, started = self.run, time.monotonic()
        fitted = self._fit(start, None)
        # Without that part, the teachers' own features are better than any guess at them.
        is_target = fitted.choice.shares.invariant or not run.networks.teachers
        if run.networks.learns_from_rows and run.stepping.train.epochs and is_target:
            log.info("The encoder learns from the adapted features.")
            rows, found = self._adapted_features(fitted)
            store_adapted_features(rows, found, run.folder, self.world)
        run.folder.add_seconds("first_adapter", started, self.world)
        return fitted

    def of_result(self, trained: Backbone) -> Fitted:
        record, started = self.run.folder.read_record(), time.monotonic()
        choice = None
        # From nothing, a choice that was made at a stop is no guide to the end.
        if self.run.start and record and record.adapter:
            stored = record.adapter
            choice = Choice(Shares(**stored["shares"]), stored["turns"], stored["emphasis"])
        fitted = self._fit(trained, choice)
        if not self.run.state.is_finished:
            self.run.folder.add_seconds("last_adapter", started, self.world)
        return fitted

    def _fit(self, backbone: Backbone, choice: Choice | None) -> Fitted:
        run, world, train = self.run, self.world, self.run.data.train
        teacher = (
            stored_features(run.folder) if run.networks.teachers else torch.empty(len(train), 0)
        )
        log.info("Solving for an adapter, from %d images.", min(len(train), run.adapter.images))
        fitting = Fitting(run.adapter, run.feeding, train, self._labels(), teacher, world)
        fitted = fitting.fit(backbone, choice)
        if choice is None:
            shares, turns, emphasis = fitted.choice
            log.info(
                "Its %d features are %.0f%% what views agree on (turns weigh %g, and the %s stages "
                "most), %.0f%% the teachers', and %.0f%% the encoder's own. It chose %s labels.",
                *(len(fitted.adapter.weight), 100 * shares.invariant, turns, emphasis),
                *(100 * shares.teacher, 100 * shares.own),
                "by the training images'" if fitted.used_labels else "without",
            )
            note = fitted.choice._asdict() | {"shares": shares._asdict()}
            if world.is_main and not run.state.is_finished:
                run.folder.update_record(adapter=note | {"used_labels": fitted.used_labels})
            world.barrier()
        return fitted

    def _labels(self) -> Tensor:
        """Where a fifth of the training images is scored, its labels are kept out."""
        data, train = self.run.data, self.run.data.train
        if not self.run.adapter.labels or why_unscorable(data):
            return torch.full((len(train),), -1)
        taught = scoring_splits(data, held_out=False).train
        is_taught = torch.from_numpy(np.isin(train.rows, taught.rows))
        return torch.tensor(train.labels).where(is_taught, -1)

    def _adapted_features(self, fitted: Fitted) -> tuple[Tensor, Tensor]:
        train, features = self.run.data.train, fitted.features
        rows = torch.zeros(len(train), len(fitted.adapter.weight), dtype=torch.float16)
        found = torch.zeros(len(train), dtype=torch.bool)
        is_scored = np.zeros(len(train), bool)
        if self.run.config.eval.knn and train.labels is not None:
            is_scored = train.labels >= 0
        for part in features.parts(train, remembered=is_scored):
            rows[part.indices] = part.values[:, features.network.adapted_columns].half()
            found[part.indices] = True
        self.world.sum_in_place(rows, found)
        return rows, found
