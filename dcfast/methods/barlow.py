"""Barlow Twins (Zbontar et al., 2021): pull the views' correlation matrix W to the identity."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from dcfast.engine.task import Tensors
from dcfast.methods.method import Method, MethodSettings
from dcfast.models.backbone import Backbone
from dcfast.settings import setting
from dcfast_kernels import whitening_loss


class BarlowSettings(MethodSettings):
    name: Literal["barlow"] = "barlow"
    coloring_weight = 5e-4

    alpha: float = setting(0.0051, "α, the weight of W's off-diagonal entries.", ge=0)
    correlation: Literal["cross", "auto"] = setting(
        "cross", "W correlates two views, or one view with itself."
    )
    shared: bool = setting(True, "`false` gives each view an encoder and a head of its own.")

    @property
    def full_views(self) -> int:
        return 1 if self.correlation == "auto" else 2

    @property
    def shares_networks(self) -> bool:
        return self.shared

    @property
    def loss_scale(self) -> float:
        # The first loss is near (d + α d² / 25) / 2.
        return float(f"{2 / (self.width + self.alpha * self.width**2 / 25):.2g}")


class Barlow(Method):
    settings: BarlowSettings

    def build(self, encoder: Backbone) -> None:
        twinned = not self.settings.shared and self.settings.full_views == 2
        self.second_head = self.build_head(encoder) if twinned else None

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        if self.second_head is None:
            return super().forward(features[: self.settings.full_views], views)
        embeddings = [self.head(features[0]), self.second_head(features[1])]
        return {"embeddings": torch.stack(embeddings, dim=1)}

    def losses(self, outputs: Tensors) -> Tensors:
        views, alpha = outputs["embeddings"].unbind(1), self.settings.alpha
        return {"whitening": whitening_loss(*views, alpha=alpha, **self.run.loss_options)}
