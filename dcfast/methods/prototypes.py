"""Learnt directions that embeddings are scored against, for SwAV and DINO."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from dcfast.methods.method import MethodSettings, Temperature
from dcfast.models.heads import MAX_WIDTH
from dcfast.settings import setting

LONGEST_FREEZE = 0.1

PrototypeCount = Annotated[int, Field(ge=2, le=4 * MAX_WIDTH, description="How many are learnt.")]
TargetTemperature = Annotated[
    float, Field(ge=0.015, description="The same for the targets: DINO's teacher, and SwAV's ε.")
]


class PrototypeSettings(MethodSettings):
    prototypes: PrototypeCount = 4096
    frozen_epochs: float = setting(
        1.0, "How long the prototypes wait to be trained: a tenth of the run at most.", ge=0
    )
    temperature: Temperature = 0.1
    target_temperature: TargetTemperature = 0.04
    local_views: int = setting(0, "Small views besides the two full ones.", ge=0, le=16)

    @property
    def small_views(self) -> int:
        return self.local_views


class Prototypes(nn.Module):
    learning: Tensor

    def __init__(self, method: PrototypeSettings, epochs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(F.normalize(torch.randn(method.prototypes, method.width)))
        self._frozen_share = min(method.frozen_epochs / epochs, LONGEST_FREEZE)
        self.register_buffer("learning", torch.ones(()), persistent=False)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Cosines, in fp32: a temperature of 0.04 would magnify bf16's rounding 25 times."""
        directions = F.normalize(self.weight)
        # Frozen by a factor and not by a branch, so that one compiled graph serves every step.
        directions = directions.detach() + self.learning * (directions - directions.detach())
        with torch.autocast("cuda" if embeddings.is_cuda else "cpu", enabled=False):
            return F.linear(F.normalize(embeddings.float(), dim=-1), directions)

    def schedule(self, progress: float) -> None:
        self.learning.fill_(progress >= self._frozen_share)
