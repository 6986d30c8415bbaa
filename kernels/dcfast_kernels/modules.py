"""The losses as `nn.Module`s."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn

from dcfast_kernels.backends import Backend
from dcfast_kernels.losses import coloring_loss, whitening_loss
from dcfast_kernels.ranks import Group
from dcfast_kernels.target import ColoringTarget


class WhiteningLoss(nn.Module):
    """`whitening_loss` with its settings held."""

    def __init__(
        self,
        *,
        alpha: float = 0.005,
        eps: float = 1e-5,
        group: Group = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self.alpha = alpha
        self.eps = eps
        self.group = group
        self.backend = backend

    def forward(self, z1: Tensor, z2: Tensor | None = None) -> Tensor:
        return whitening_loss(
            z1, z2, alpha=self.alpha, eps=self.eps, group=self.group, backend=self.backend
        )


class ColoringLoss(nn.Module):
    """`coloring_loss` with its target and settings held.

    The target follows the module from device to device. It is not a buffer: `.half()` must not
    round it, and DDP must not broadcast d×d values at every step.
    """

    def __init__(
        self,
        target: Tensor | ColoringTarget,
        *,
        eps: float = 1e-5,
        group: Group = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self.target = target if isinstance(target, ColoringTarget) else ColoringTarget(target)
        self.eps = eps
        self.group = group
        self.backend = backend

    def forward(self, z1: Tensor, z2: Tensor | None = None) -> Tensor:
        return coloring_loss(
            z1, z2, target=self.target, eps=self.eps, group=self.group, backend=self.backend
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = self.target.operands[0].new_empty(0)
        self.target = self.target.to(fn(probe).device)
        return super()._apply(fn, recurse)
