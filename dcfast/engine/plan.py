"""How one stage is trained, and where it keeps its work."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from torch.optim import Optimizer

from dcfast.artifacts.checkpoints import Checkpoints
from dcfast.engine.callables import describe_callable as describe_callable
from dcfast.engine.loggers import Logger
from dcfast.engine.settings import (
    CheckpointSettings,
    EngineSettings,
    OptimizerSettings,
    TrainSettings,
)

MakeOptimizer = Callable[..., Optimizer]
"""Called as `torch.optim.RMSprop` would be, with parameter groups and `lr`."""
Transform = Callable[[Tensor], Tensor]
"""Maps a batch of finished views, on the device, to another of the same shape."""


@dataclass(frozen=True)
class Plan:
    name: str
    """The stage, as the log calls it."""
    total_steps: int
    warmup_steps: int
    train: TrainSettings
    """For the batch sizes, the precision and activation checkpointing."""
    optimizer: OptimizerSettings
    checkpoints: Checkpoints
    metrics: Path
    saving: CheckpointSettings
    seed: int
    log_every: int
    engine: EngineSettings = EngineSettings()  # noqa: RUF009 - settings are frozen
    stop_after_steps: int = 0
    decay_to: float = 0.0
    """Above 0, the learning rate falls exponentially to this share of its peak."""
    static_shapes: bool = False
    """Whether every input is a tensor whose shape seldom changes, as compiling and graphs need."""
    trace: Path | None = None
    """Where a profile of a few steps goes, if one is wanted."""
    loggers: Sequence[Logger] = ()
    make_optimizer: MakeOptimizer | None = None
    """Takes the place of the optimiser that `optimizer` names."""
    transform: Transform | None = None

    @property
    def zero_stage(self) -> int:
        """ZeRO's flat slices would mislead a user's optimiser that takes norms or shapes."""
        return self.engine.zero_stage if self.make_optimizer is None else 0

    def logs(self, step: int) -> bool:
        return step % self.log_every == 0 or step in (1, self.total_steps)

    @property
    def effective_warmup_steps(self) -> int:
        return min(self.warmup_steps, self.total_steps // 2)

    @property
    def last_step(self) -> int:
        return min(self.stop_after_steps or self.total_steps, self.total_steps)


BASE_BATCH_SIZE = 256


def peak_learning_rate(plan: Plan) -> float:
    batches = plan.train.batch_size / BASE_BATCH_SIZE
    return plan.optimizer.lr * batches**plan.optimizer.batch_power


def learning_rate(plan: Plan, step: int) -> float:
    """A linear rise, then half a cosine towards zero. `step` counts from 0."""
    peak, warmup = peak_learning_rate(plan), plan.effective_warmup_steps
    if step < warmup:
        return peak * (step + 1) / warmup
    if plan.decay_to:
        return peak * plan.decay_to ** ((step - warmup) / max(1, plan.total_steps - warmup - 1))
    return peak * cosine_fall((step - warmup) / (plan.total_steps - warmup))


def cosine_fall(progress: float) -> float:
    """From 1 to 0, as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2
