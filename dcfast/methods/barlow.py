"""Barlow Twins (Zbontar et al., 2021): pull the views' correlation matrix W to the identity."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dcfast.config import Config
from dcfast.engine.task import Tensors
from dcfast.methods.method import Method
from dcfast.models.backbone import Backbone
from dcfast.runtime.world import World
from dcfast_kernels import whitening_loss


class Barlow(Method):
    def __init__(self, encoder: Backbone, config: Config, world: World) -> None:
        super().__init__(encoder, config, world)
        twinned = not self.settings.shared and self.settings.full_views == 2
        self.second_head = self.build_head(encoder) if twinned else None

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        if self.second_head is None:
            return super().forward(features[: self.settings.full_views], views)
        embeddings = [self.head(features[0]), self.second_head(features[1])]
        return {"embeddings": torch.stack(embeddings, dim=1)}

    def losses(self, outputs: Tensors) -> Tensors:
        loss = whitening_loss(
            *outputs["embeddings"].unbind(1),
            alpha=self.settings.alpha,
            group=self.world.group,
            row_counts=self.row_counts,
            backend=self.config.engine.kernels,
        )
        return {"whitening": loss}
