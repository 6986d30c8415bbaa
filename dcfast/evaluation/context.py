"""One evaluation in progress, and how it trains what it needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from dcfast.artifacts.checkpoints import Checkpoints
from dcfast.config import Config
from dcfast.config.parts import Feeding, Stepping
from dcfast.engine.loggers import Logger
from dcfast.engine.loop import train
from dcfast.engine.task import Batches, Task, Tensors
from dcfast.evaluation.encoders import EvalEncoder
from dcfast.export.classifier_file import Classifier
from dcfast.models.adapter import split_adapter
from dcfast.models.spec import EncoderSpec
from dcfast.runtime.world import World


class Paused(Exception):
    """`run.stop_after_steps` came before the last step, so there is nothing to score yet."""


@dataclass(frozen=True)
class Evaluation:
    task: str
    encoder: EvalEncoder
    config: Config
    world: World
    work: Path
    """A folder for this encoder, data and settings alone, so whatever it holds can be resumed."""
    loggers: Sequence[Logger] = ()

    @property
    def spec(self) -> EncoderSpec:
        return self.encoder.spec.model_copy(update=self.config.data.framing)

    @property
    def feeding(self) -> Feeding:
        return Feeding.of(self.config)

    def classifier(self, head: nn.Linear, classes: tuple[str, ...]) -> Classifier:
        backbone, adapter = split_adapter(self.encoder.network)
        return Classifier(backbone, head, classes, self.spec, self.encoder.spec.image_size, adapter)

    def total_steps(self, batches: Batches) -> int:
        return self.config.eval.steps or self.config.train.epochs * batches.steps_per_epoch

    def train(self, task: Task, batches: Batches, **changes: Any) -> Tensors:
        """The weights after the last step. `changes` are fields of the plan."""
        own = {
            "name": self.task,
            "total_steps": self.total_steps(batches),
            "warmup_steps": 0,
            "checkpoints": Checkpoints(self.work, self.task),
            "metrics": self.work / "metrics.jsonl",
            "loggers": self.loggers,
        }
        plan = Stepping.of(self.config).plan(**own | changes)
        with train(task, batches, plan, self.world) as trainer:
            if trainer.step < plan.total_steps:
                raise Paused(f"Stopped and saved at step {trainer.step} of {plan.total_steps}.")
            weights = trainer.weights()
        if self.world.is_main:
            plan.checkpoints.prune(1)
        return weights
