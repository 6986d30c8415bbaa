"""The losses as their formulas are written: plain autograd through the d×d matrix.

Everything runs in the inputs' own dtype, so float64 inputs give the values that the fast paths are
tested against.
"""

import torch
from torch import Tensor


def standardize(z: Tensor, eps: float = 1e-5) -> Tensor:
    """Give each column mean 0 and, but for `eps`, biased variance 1."""
    centered = z - z.mean(0)
    return centered / torch.sqrt(centered.square().mean(0) + eps)


def correlation(z1: Tensor, z2: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """The d×d correlation over the batch. Rows index the features of `z1`."""
    x = standardize(z1, eps)
    y = x if z2 is None else standardize(z2, eps)
    return x.T @ y / len(z1)


def whitening_loss(
    z1: Tensor, z2: Tensor | None = None, *, alpha: float = 0.005, eps: float = 1e-5
) -> Tensor:
    w = correlation(z1, z2, eps)
    return (1 - w.diagonal()).square().sum() + alpha * _off_diagonal(w).square().sum()


def multiview_loss(views: Tensor, *, alpha: float = 0.005, eps: float = 1e-5) -> Tensor:
    """`views` is (rows, views, width)."""
    x, count = standardize(views, eps), views.shape[1]
    agreement = (x.sum(1).square() - x.square().sum(1)).mean(0) / (count * (count - 1))
    return (1 - agreement).square().sum() + whitening_loss(x.mean(1), alpha=alpha, eps=eps)


def coloring_loss(
    z1: Tensor, z2: Tensor | None = None, *, target: Tensor, eps: float = 1e-5
) -> Tensor:
    return (correlation(z1, z2, eps) - target).square().sum()


def vicreg_loss(
    z1: Tensor,
    z2: Tensor,
    *,
    invariance_weight: float = 25.0,
    variance_weight: float = 25.0,
    covariance_weight: float = 1.0,
    eps: float = 1e-4,
) -> Tensor:
    rows, width = z1.shape
    loss = invariance_weight * (z1 - z2).square().mean()
    for z in (z1, z2):
        centered = z - z.mean(0)
        covariance = centered.T @ centered / (rows - 1)
        hinge = torch.relu(1 - torch.sqrt(covariance.diagonal() + eps))
        loss = loss + variance_weight * hinge.mean() / 2
        loss = loss + covariance_weight * _off_diagonal(covariance).square().sum() / width
    return loss


def _off_diagonal(matrix: Tensor) -> Tensor:
    return matrix - torch.diag(matrix.diagonal())
