"""The checkpoints of one stage: whole tensors, so that any rank count and ZeRO stage can resume."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from dcfast.artifacts.files import load_tensors, save_tensors
from dcfast.errors import DamagedFile, UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    step: int
    """The steps taken. With the seed, it fixes the learning rate and the views to come."""
    updates: int
    """The steps that were not skipped, which AdamW's bias correction counts."""
    tensors: Mapping[str, Tensor]
    """`model/NAME` for weights and buffers, and `SLOT/NAME` for the optimiser's state."""


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    stage: str

    def path(self, step: int) -> Path:
        return self.folder / f"{self.stage}-{step:09d}.safetensors"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, newest first."""
        pattern = re.compile(rf"{re.escape(self.stage)}-(\d{{9}})\.safetensors")
        matches = (pattern.fullmatch(path.name) for path in self.folder.glob("*"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def save(self, checkpoint: Checkpoint, *, keep: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for leftover in self.folder.glob(f".{self.stage}-*.partial"):
            leftover.unlink()
        record = {"step": checkpoint.step, "updates": checkpoint.updates, **self._identity()}
        save_tensors(self.path(checkpoint.step), "checkpoint", checkpoint.tensors, record)
        self.prune(keep)

    def prune(self, keep: int) -> None:
        for step in self.steps()[keep:]:
            self.path(step).unlink()

    def load(self, step: int) -> Checkpoint:
        tensors, record = load_tensors(self.path(step), "checkpoint")
        # Format 1 stored no identity.
        if any(record.get(key, value) != value for key, value in self._identity().items()):
            raise UserError(f"{self.path(step)} is another run's checkpoint. Move it away.")
        return Checkpoint(record["step"], record["updates"], tensors)

    def _identity(self) -> dict[str, Any]:
        """What tells these checkpoints from those of other work."""
        return {}

    def newest_whole(self) -> Checkpoint | None:
        """The newest checkpoint that passes its checks. Damaged ones are named and set aside."""
        damaged = []
        for step in self.steps():
            try:
                checkpoint = self.load(step)
            except DamagedFile as error:
                damaged.append((self.path(step), error))
                continue
            for path, fault in damaged:
                # Renamed, so that pruning never counts it as a spare and drops a good one.
                aside = path.rename(path.with_suffix(".damaged"))
                log.warning("%s It is now %s, and step %d is used.", fault, aside.name, step)
            return checkpoint
        if damaged:
            raise UserError(
                f"{damaged[0][1]} No earlier checkpoint is whole. Put a whole copy back in "
                f"{self.folder}, or start again in another folder."
            )
        return None
