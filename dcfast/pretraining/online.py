"""Probes during pre-training. They keep no state, and see only a copy of the encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dcfast.config import Config
from dcfast.data import hold_out
from dcfast.engine.learner import Learner
from dcfast.evaluation.features import extract_features
from dcfast.evaluation.knn import knn_votes
from dcfast.evaluation.labelled import accuracy
from dcfast.evaluation.linear import Standardise
from dcfast.models.spec import EncoderSpec
from dcfast.runtime.world import World
from dcfast_loaders import Dataset

PROTOCOLS = {
    "online_knn_top1": "online kNN, on a sample of the training split",
    "online_linear_top1": "online linear probe (ridge), on a sample of the training split",
}
PROBES_IN_A_RUN = 20
SHORTEST_INTERVAL = 200
# An image costs a probe one forward pass, and training about six. This share makes that under 1%.
SHARE_OF_IMAGES_SEEN = 0.05
FEWEST_IMAGES, MOST_IMAGES = 1000, 50_000
RIDGE = 0.1


class OnlineProbes:
    """The validation split is left alone, so that choosing a run by these cannot leak it."""

    def __init__(self, config: Config, data: Dataset, total_steps: int, world: World) -> None:
        every = config.eval.probe_every
        if every is None:
            every = max(SHORTEST_INTERVAL, total_steps // PROBES_IN_A_RUN)
        self._every = every if config.eval.knn and len(data.classes) >= 2 else 0
        images = round(SHARE_OF_IMAGES_SEEN * every * config.train.batch_size)
        self._splits = hold_out(data.train, min(max(FEWEST_IMAGES, images), MOST_IMAGES))
        self._config, self._classes, self._world = config, len(data.classes), world

    def is_due(self, step: int) -> bool:
        return self._every > 0 and step % self._every == 0

    def score(self, learner: Learner) -> dict[str, float]:
        """Every rank must call it."""
        world, workers = self._world, self._config.data.workers
        spec = EncoderSpec.from_config(self._config)
        encoder = spec.restore(learner.weights("encoder."))
        bank, queries = (
            extract_features(encoder, spec, split, world, workers=workers, bar=False).gathered(
                world
            )
            for split in self._splits
        )
        # A diagnostic must not end the run that it watches.
        if not all(len(f.values) and f.values.isfinite().all() for f in (bank, queries)):
            return {}
        known, wanted = bank.labels(self._splits[0]), queries.labels(self._splits[1])
        alone = World(device=world.device)
        scores = (
            knn_votes(queries.values, bank.values, known, self._classes, alone),
            ridge_scores(queries.values, bank.values.to(world.device), known, self._classes),
        )
        return {n: accuracy(s, wanted)["top1"] for n, s in zip(PROTOCOLS, scores, strict=True)}


def ridge_scores(queries: Tensor, bank: Tensor, labels: Tensor, classes: int) -> Tensor:
    """A linear classifier in closed form: it has no rate to tune and no steps to wait for."""
    standardise = Standardise(bank)
    rows = standardise(bank).double()
    targets = F.one_hot(labels.to(bank.device), classes).double()
    penalty = RIDGE * len(rows) * torch.eye(rows.shape[1], device=bank.device)
    weights = torch.linalg.solve(rows.T @ rows + penalty, rows.T @ targets)
    return (standardise(queries.to(bank.device)).double() @ weights + targets.mean(0)).cpu()
