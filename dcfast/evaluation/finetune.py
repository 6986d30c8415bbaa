"""Fine-tuning the whole encoder under a new linear classifier."""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dcfast.data import training_loader
from dcfast.engine.task import Task, Tensors
from dcfast.errors import UserError
from dcfast.evaluation.features import extract_features, no_features
from dcfast.evaluation.labelled import Labelled, accuracy
from dcfast.evaluation.session import Session
from dcfast.runtime.world import World
from dcfast_loaders import Batch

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


def evaluate_finetune(session: Session, data: Labelled) -> dict[str, Any]:
    config, world, spec = session.config, session.world, session.spec
    encoder = session.subject.network
    torch.manual_seed(config.run.seed)
    head = nn.Linear(no_features(encoder, spec, world).values.shape[1], len(data.classes))
    with training_loader(config, data.train, world, views=1) as loader:
        steps = session.total_steps(loader)
        # The loop may shard or wrap what it trains, so the original is the one that is scored.
        task = Finetuning(deepcopy(encoder), deepcopy(head), world)
        weights = session.train(task, loader, warmup_steps=round(WARMUP_SHARE * steps))
    Finetuning(encoder, head, world).load_state_dict(weights)

    classifier = nn.Sequential(encoder, head)
    scores = extract_features(classifier, spec, data.test, world, workers=config.data.workers)
    scores = scores.gathered(world)
    if not len(scores.indices):
        raise UserError(f"None of the test images in {data.test.path} can be read.")
    if not scores.values.isfinite().all():
        raise UserError("The fine-tuned scores are not finite. Try a lower --optimizer.lr.")
    return {
        "protocol": f"fine-tuning, nothing frozen: {steps} steps of {config.optimizer.name}",
        **accuracy(scores.values, scores.labels(data.test)),
    }
