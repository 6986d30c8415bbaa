"""The losses under lightly's and solo-learn's names, arguments and conventions.

Across ranks these give the exact loss of the joined batch. Both libraries standardise Barlow Twins
rank by rank, so their result changes with the number of GPUs and ours does not.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dcfast_kernels.losses import vicreg_loss, whitening_loss
from dcfast_kernels.ranks import Group

__all__ = ["BarlowTwinsLoss", "VICRegLoss", "barlow_loss_func", "vicreg_loss_func"]


class BatchShapeError(ValueError, AssertionError):
    """lightly asserts what the other losses here raise ValueError for, so callers catch either."""


class BarlowTwinsLoss(nn.Module):
    """Stands in for `lightly.loss.BarlowTwinsLoss`."""

    def __init__(self, lambda_param: float = 5e-3, gather_distributed: bool = False) -> None:
        super().__init__()
        _check_distributed(gather_distributed)
        self.lambda_param = lambda_param
        self.gather_distributed = gather_distributed

    def forward(self, z_a: Tensor, z_b: Tensor) -> Tensor:
        group = _all_ranks() if self.gather_distributed else None
        return whitening_loss(z_a, z_b, alpha=self.lambda_param, group=group)


class VICRegLoss(nn.Module):
    """Stands in for `lightly.loss.VICRegLoss`."""

    def __init__(
        self,
        lambda_param: float = 25.0,
        mu_param: float = 25.0,
        nu_param: float = 1.0,
        gather_distributed: bool = False,
        eps: float = 1e-4,
    ) -> None:
        super().__init__()
        _check_distributed(gather_distributed)
        self.lambda_param = lambda_param
        self.mu_param = mu_param
        self.nu_param = nu_param
        self.gather_distributed = gather_distributed
        self.eps = eps

    def forward(self, z_a: Tensor, z_b: Tensor) -> Tensor:
        """Inputs of shape (rows, ..., width) give the mean of the loss at each inner position."""
        group = _all_ranks() if self.gather_distributed else None
        if z_a.shape != z_b.shape or (group is None and len(z_a) < 2):
            raise BatchShapeError(
                "z_a and z_b must have one shape and at least 2 rows, "
                f"but their shapes are {tuple(z_a.shape)} and {tuple(z_b.shape)}"
            )
        if z_a.dim() > 2:
            positions = (z.flatten(1, -2).unbind(1) for z in (z_a, z_b))
            return torch.stack([self.forward(a, b) for a, b in zip(*positions, strict=True)]).mean()
        return vicreg_loss(
            z_a,
            z_b,
            invariance_weight=self.lambda_param,
            variance_weight=self.mu_param,
            covariance_weight=self.nu_param,
            eps=self.eps,
            group=group,
        )


def barlow_loss_func(
    z1: Tensor, z2: Tensor, lamb: float = 5e-3, scale_loss: float = 0.025
) -> Tensor:
    """Stands in for solo-learn's function, and like it always spans all ranks."""
    return scale_loss * whitening_loss(z1, z2, alpha=lamb, group=_all_ranks())


def vicreg_loss_func(
    z1: Tensor,
    z2: Tensor,
    sim_loss_weight: float = 25.0,
    var_loss_weight: float = 25.0,
    cov_loss_weight: float = 1.0,
) -> Tensor:
    """Stands in for solo-learn's function, which sums the views' variance terms over all ranks."""
    return vicreg_loss(
        z1,
        z2,
        invariance_weight=sim_loss_weight,
        variance_weight=2 * var_loss_weight,
        covariance_weight=cov_loss_weight,
        group=_all_ranks(),
    )


def _check_distributed(wanted: bool) -> None:
    if wanted and not dist.is_available():
        raise ValueError("gather_distributed needs torch.distributed, which this torch lacks")


def _all_ranks() -> Group:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
