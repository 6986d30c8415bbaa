"""Barlow Twins (Zbontar et al., 2021): pull the views' correlation matrix W to the identity."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from dcfast.engine.task import Tensors
from dcfast.methods.method import ManyViewSettings, Method, mean_over_pairs
from dcfast.models.backbone import Backbone
from dcfast.settings import setting
from dcfast_kernels import multiview_loss, whitening_loss

EPS = 1e-5
# The head of `small_cpu`, with which λ was tuned.
TUNED_WIDTH, TUNED_ALPHA = 512, 0.02


def first_loss(width: int, alpha: float) -> float:
    """About what the whitening loss is before any training."""
    return (width + alpha * width**2 / 25) / 2


class BarlowSettings(ManyViewSettings):
    name: Literal["barlow"] = "barlow"
    coloring_weight = 5e-4

    alpha: float = setting(0.0051, "α, the weight of W's off-diagonal entries.", ge=0)
    correlation: Literal["cross", "auto"] = setting(
        "cross",
        "W correlates two views, or the views' mean with itself, as in the paper's variant.",
    )
    auto_views: int = setting(
        2,
        "With 1, `auto` correlates one view and not the mean, so nothing ties the views together.",
        ge=1,
        le=2,
    )
    shared: bool = setting(True, "`false` gives each view an encoder and a head of its own.")

    @model_validator(mode="after")
    def _many_views_fit(self) -> Self:
        if self.views + self.local_views > 2 and (self.full_views == 1 or not self.shared):
            setting = "auto_views is 1" if self.shared else "shared is false"
            raise ValueError(f"{setting}, so views must be 2 and local_views 0")
        return self

    @property
    def full_views(self) -> int:
        return 1 if (self.correlation, self.auto_views) == ("auto", 1) else self.views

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
            count = self.settings.full_views + self.settings.small_views
            return super().forward(features[:count], views)
        embeddings = [self.head(features[0]), self.second_head(features[1])]
        return {"embeddings": torch.stack(embeddings, dim=1)}

    def losses(self, outputs: Tensors) -> Tensors:
        embeddings, alpha = outputs["embeddings"], self.settings.alpha
        options: dict[str, Any] = self.run.loss_options | {"alpha": alpha, "eps": EPS}
        if self.settings.correlation == "cross":
            of_pair = partial(whitening_loss, **options)
            return {"whitening": mean_over_pairs(of_pair, embeddings, self.settings.pairs)}
        if self.settings.auto_views == 1:
            return {"whitening": whitening_loss(embeddings[:, 0], **options)}
        return {"whitening": multiview_loss(embeddings, **options)}
