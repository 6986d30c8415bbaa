"""W-MSE (Ermolov et al., 2021): whiten each view's embeddings, then pull the views together."""

from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dcfast.engine.task import Tensors
from dcfast.methods.method import Method, MethodSettings
from dcfast.models.heads import HiddenWidth, Layers, Width
from dcfast.settings import setting


class WmseSettings(MethodSettings):
    name: Literal["wmse"] = "wmse"
    coloring_weight = 2e-6

    width: Width = 64
    hidden_width: HiddenWidth = 1024
    layers: Layers = 2
    views: int = setting(4, "Full-size views of each image.", ge=2, le=16)

    @property
    def full_views(self) -> int:
        return self.views

    def for_batch(self, batch_size: int) -> Self:
        # A small batch cannot be whitened at the published width.
        fitted = self.with_derived(width=max(2, min(self.width, batch_size // 2)))
        if batch_size < 2 * fitted.width:
            raise ValueError(
                f"W-MSE needs twice as many samples as method.width, {fitted.width}, "
                f"to whiten them, but train.batch_size is {batch_size}"
            )
        return fitted


class Wmse(Method):
    settings: WmseSettings
    fast_paths = True

    def losses(self, outputs: Tensors) -> Tensors:
        embeddings = self.gather_rows(outputs["embeddings"].float())
        batch_size, views, width = embeddings.shape
        # The batch is already shuffled, so runs of rows are the random slices that W-MSE asks for.
        slices = embeddings.transpose(0, 1).tensor_split(batch_size // (2 * width), dim=1)
        directions = F.normalize(torch.cat([whiten(rows) for rows in slices], dim=1), dim=2)
        # The square of a sum holds every pair's product twice, and each view's own square.
        pairs = directions.sum(0).square().sum(1) - directions.square().sum((0, 2))
        return {"distance": 2 - 2 * pairs.mean() / (views * (views - 1))}


def whiten(embeddings: Tensor) -> Tensor:
    """Give each view of (views, rows, width) zero mean and the identity as its covariance."""
    # A covariance squares the condition number, which can then be past what fp32 holds.
    centred = embeddings.double() - embeddings.double().mean(1, keepdim=True)
    covariance = centred.mT @ centred / (centred.shape[1] - 1)
    factor, failed = torch.linalg.cholesky_ex(covariance)
    white = torch.linalg.solve_triangular(factor, centred.mT, upper=False).mT
    # A singular covariance makes the step one that is skipped, with no wait on the host.
    return white.masked_fill(failed.bool().view(-1, 1, 1), torch.nan).to(embeddings.dtype)
