"""How one stage is trained, and where it keeps its work."""

from dataclasses import dataclass
from pathlib import Path

from dcfast.artifacts.checkpoints import Checkpoints
from dcfast.config.schema import CheckpointSettings, OptimizerSettings, TrainSettings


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
    zero_stage: int = 0
    stop_after_steps: int = 0
    decay_to: float = 0.0
    """Above 0, the rate falls exponentially to this share of its peak, in place of the cosine."""

    @property
    def last_step(self) -> int:
        return min(self.stop_after_steps or self.total_steps, self.total_steps)
