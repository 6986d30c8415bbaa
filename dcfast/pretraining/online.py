"""Probes during pre-training. They keep no state, and see only a copy of the encoder."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from dcfast.config.parts import Feeding
from dcfast.config.schema import EvalSettings
from dcfast.data import fifth_of
from dcfast.engine.trainer import Trainer
from dcfast.evaluation.accuracy import Predictions
from dcfast.evaluation.features import BLOCK_ROWS, extract_features
from dcfast.evaluation.knn import knn_predictions
from dcfast.evaluation.labelled import Labelled, why_unscorable
from dcfast.evaluation.linear import Standardise
from dcfast.runtime.world import World
from dcfast_loaders import Dataset

PROTOCOLS = {
    "online_knn_top1": "online kNN, on pre-training images",
    "online_linear_top1": ("online linear probe (ridge), on pre-training images"),
}
SCORED_IMAGES = "online_pretraining_images"
PROBES_IN_A_RUN = 20
SHORTEST_INTERVAL = 200
# An image costs a probe one forward pass, and training about six. This share makes that under 1%.
SHARE_OF_IMAGES_SEEN = 0.05
FEWEST_IMAGES, MOST_IMAGES = 1000, 50_000
RIDGE = 0.1


class OnlineProbes:
    """The validation split is left alone, so that choosing a run by these cannot leak it."""

    def __init__(
        self,
        settings: EvalSettings,
        feeding: Feeding,
        data: Dataset,
        total_steps: int,
        world: World,
    ) -> None:
        every = settings.probe_every
        if every is None:
            every = max(SHORTEST_INTERVAL, total_steps // PROBES_IN_A_RUN)
        self._every, self._feeding, self._world = every, feeding, world
        self._sample: Labelled | None = None
        if settings.knn and data.labelled is not None and not why_unscorable(data):
            images = round(SHARE_OF_IMAGES_SEEN * every * feeding.train.batch_size)
            train, test = fifth_of(data, min(max(FEWEST_IMAGES, images), MOST_IMAGES))
            self._sample = Labelled(train, test, data.classes)

    def is_due(self, step: int) -> bool:
        return self._sample is not None and self._every > 0 and step % self._every == 0

    def score(self, trainer: Trainer) -> dict[str, float]:
        """Every rank must call it."""
        world, workers, sample = self._world, self._feeding.workers, self._sample
        assert sample is not None
        spec = self._feeding.spec
        encoder = spec.restore(trainer.weights("encoder."))
        bank, queries = (
            extract_features(
                encoder, spec, split, world, workers=workers, bar=False, keep_images=True
            )
            for split in (sample.train, sample.test)
        )
        # A diagnostic must not end the run that it watches.
        blocks = (*bank.blocks(), *queries.blocks())
        (broken,) = world.all_reduce_max(
            int(not all(rows.values.isfinite().all() for rows in blocks))
        )
        if broken or not (bank.total(world) and queries.total(world)):
            return {}
        ridge = fit_ridge(bank.values, bank.labels(sample.train), len(sample.classes), world)
        scores = ((ridge(rows.values), rows.labels(sample.test)) for rows in queries.blocks())
        found = (
            knn_predictions(bank, queries, sample, world),
            Predictions.from_scores(scores, world),
        )
        accuracies = {name: each.top1 for name, each in zip(PROTOCOLS, found, strict=True)}
        return {**accuracies, SCORED_IMAGES: len(found[0])}


def fit_ridge(
    bank: Tensor, labels: Tensor, classes: int, world: World
) -> Callable[[Tensor], Tensor]:
    """A linear classifier of every rank's rows, in closed form: no learning rate and no steps."""
    device, width, standardise = world.device, bank.shape[1], Standardise(bank, world)
    products = torch.zeros(width, width + classes, dtype=torch.float64, device=device)
    for rows, known in zip(bank.split(BLOCK_ROWS), labels.split(BLOCK_ROWS), strict=True):
        rows = standardise(rows.to(device)).double()
        products.addmm_(rows.T, torch.cat([rows, F.one_hot(known, classes).to(rows)], 1))
    gram, moments = world.all_reduce_sum(products).split([width, classes], 1)
    counts = world.all_reduce_sum(labels.bincount(minlength=classes).to(products))
    gram.diagonal().add_(RIDGE * counts.sum())
    weights, priors = torch.linalg.solve(gram, moments), counts / counts.sum()
    return lambda queries: (standardise(queries.to(device)).double() @ weights + priors).cpu()
