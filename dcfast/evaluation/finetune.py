"""Fine-tuning the whole encoder under a new linear classifier."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dcfast.engine.task import Task, Tensors
from dcfast.errors import UserError
from dcfast.evaluation.accuracy import Predictions, classification_scores
from dcfast.evaluation.context import Evaluation
from dcfast.evaluation.features import feature_batches, feature_width, rank_share
from dcfast.evaluation.labelled import Labelled
from dcfast.loading import training_loader
from dcfast.runtime.world import World
from dcfast_loaders import Batch, Split

WARMUP_SHARE = 0.1


class Finetuning(Task):
    def __init__(self, encoder: nn.Module, head: nn.Module, world: World) -> None:
        super().__init__()
        self.encoder, self.head, self._world = encoder, head, world

    def inputs(self, batch: Batch, step: int) -> list[Any]:
        return [batch.views[0], batch.labels]

    def forward(self, images: Tensor, labels: Tensor) -> Tensors:
        scores = self.head(self.encoder(images)).float()
        return {"error": F.cross_entropy(scores, labels, reduction="none")}

    def losses(self, outputs: Tensors) -> Tensors:
        return {"loss": self._world.mean_of_rows(outputs["error"])}


def evaluate_finetune(evaluation: Evaluation, data: Labelled) -> dict[str, Any]:
    config, world, spec = evaluation.config, evaluation.world, evaluation.spec
    encoder = evaluation.encoder.network
    torch.manual_seed(config.run.seed)
    head = nn.Linear(feature_width(encoder, spec, world), len(data.classes))
    with training_loader(evaluation.feeding, data.train, world, views=1) as loader:
        steps = evaluation.total_steps(loader)
        # The loop may shard or wrap what it trains, so the original is the one that is scored.
        task = Finetuning(deepcopy(encoder), deepcopy(head), world)
        warmup = round(WARMUP_SHARE * steps)
        weights = evaluation.train(task, loader, warmup_steps=warmup, static_shapes=True)
    Finetuning(encoder, head, world).load_state_dict(weights)

    classifier = evaluation.classifier(head, data.classes)
    scores = _test_scores(classifier.network, data.test, evaluation)
    predictions = Predictions.from_scores(scores, world)
    if not len(predictions):
        raise UserError(f"None of the test images in {data.test.path} can be read.")
    return {
        "protocol": f"fine-tuning, nothing frozen: {steps} steps of {config.optimizer.name}",
        **classification_scores(predictions, data.classes),
        "classifier": classifier,
    }


def _test_scores(
    classifier: nn.Module, test: Split, evaluation: Evaluation
) -> Iterator[tuple[Tensor, Tensor]]:
    world, workers = evaluation.world, evaluation.config.data.workers
    share = rank_share(len(test), world)
    for scores in feature_batches(
        classifier, evaluation.spec, test, share, world.device, workers=workers
    ):
        if not scores.values.isfinite().all():
            raise UserError("The fine-tuned scores are not finite. Try a lower --optimizer.lr.")
        yield scores.values, scores.labels(test)
