"""Barlow Twins (Zbontar et al., 2021): pull the views' correlation matrix W to the identity."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from dcfast.engine.task import Tensors
from dcfast.methods.method import Method, MethodSettings
from dcfast.models.backbone import Backbone
from dcfast.settings import setting
from dcfast_kernels import whitening_loss

EPS = 1e-5
# The head of `small_cpu`, with which λ was tuned.
TUNED_WIDTH, TUNED_ALPHA = 512, 0.02


def first_loss(width: int, alpha: float) -> float:
    """About what the whitening loss is before any training."""
    return (width + alpha * width**2 / 25) / 2


class BarlowSettings(MethodSettings):
    name: Literal["barlow"] = "barlow"
    coloring_weight = 5e-4

    alpha: float = setting(0.0051, "α, the weight of W's off-diagonal entries.", ge=0)
    correlation: Literal["cross", "auto"] = setting(
        "cross", "W correlates two views, or one output with itself, as in the paper's variant."
    )
    auto_views: int = setting(
        2,
        "The views whose mean `auto` correlates. With 1, nothing ties the views together.",
        ge=1,
        le=2,
    )
    shared: bool = setting(True, "`false` gives each view an encoder and a head of its own.")

    @property
    def full_views(self) -> int:
        return self.auto_views if self.correlation == "auto" else 2

    @property
    def shares_networks(self) -> bool:
        return self.shared

    @property
    def loss_scale(self) -> float:
        return float(f"{1 / first_loss(self.width, self.alpha):.2g}")

    @property
    def relative_loss(self) -> float:
        return first_loss(self.width, self.alpha) / first_loss(TUNED_WIDTH, TUNED_ALPHA)


class Barlow(Method):
    settings: BarlowSettings
    fast_paths = True

    def build(self, encoder: Backbone) -> None:
        twinned = not self.settings.shared and self.settings.full_views == 2
        self.second_head = self.build_head(encoder) if twinned else None

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        if self.second_head is None:
            return super().forward(features[: self.settings.full_views], views)
        embeddings = [self.head(features[0]), self.second_head(features[1])]
        return {"embeddings": torch.stack(embeddings, dim=1)}

    def losses(self, outputs: Tensors) -> Tensors:
        embeddings, alpha = outputs["embeddings"], self.settings.alpha
        options: dict[str, Any] = self.run.loss_options | {"alpha": alpha, "eps": EPS}
        if self.settings.correlation == "cross" or self.settings.auto_views == 1:
            return {"whitening": whitening_loss(*embeddings.unbind(1), **options)}
        mean, agreement = self._mean_of_views(embeddings)
        # An auto-correlation's diagonal is 1 whatever the views do, so their agreement stands in.
        return {"whitening": (1 - agreement).square().sum() + whitening_loss(mean, **options)}

    def _mean_of_views(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of two standardised views, and each column's correlation between them."""
        rows, total = self.run.train.batch_size, self.sum_over_ranks
        views = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
        first, second = (views - total(views.sum(0)) / rows).unbind(1)
        products = [first.square(), second.square(), first * second]
        moments = total(torch.stack([product.sum(0) for product in products])) / rows
        first_scale, second_scale = (moments[:2] + EPS).rsqrt()
        mean = (first * first_scale + second * second_scale) / 2
        return mean.to(embeddings.dtype), moments[2] * first_scale * second_scale
