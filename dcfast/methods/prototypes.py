"""Learnt directions that embeddings are scored against, for SwAV and DINO."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dcfast.config import Config

LONGEST_FREEZE = 0.1


class Prototypes(nn.Module):
    learning: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        method = config.method
        self.weight = nn.Parameter(F.normalize(torch.randn(method.prototypes, method.width)))
        self._frozen_share = min(method.frozen_epochs / config.train.epochs, LONGEST_FREEZE)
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
