"""The public loss functions, and their `nn.Module` forms.

Each takes (rows, width) embeddings and returns an fp32 scalar, or a float64 one for float64 inputs.
With `group`, every rank returns the loss of all the ranks' rows, and parameter gradients averaged
over ranks equal one process's. `row_counts` gives each rank's number of rows, and spares the call
from asking for them, which makes the host wait for a GPU.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from dcfast_kernels import checks, reference
from dcfast_kernels.backends import Backend, check_backend, steps_for
from dcfast_kernels.operators import fused_loss, is_plain_call
from dcfast_kernels.precision import sum_dtype, without_autocast
from dcfast_kernels.ranks import Group, RowCounts, join_for_autograd
from dcfast_kernels.target import ColoringTarget, check_square

logger = logging.getLogger(__name__)


def whitening_loss(
    z1: Tensor,
    z2: Tensor | None = None,
    *,
    alpha: float = 0.005,
    eps: float = 1e-5,
    group: Group = None,
    row_counts: RowCounts = None,
    backend: Backend = "auto",
) -> Tensor:
    """Barlow Twins' loss, Σᵢ (1 − Wᵢᵢ)² + α Σᵢ≠ⱼ Wᵢⱼ².

    W is the correlation of `z1` with `z2`, or with itself when `z2` is None.
    """
    z1, z2, group = _checked(z1, z2, group, row_counts, backend)
    checks.check_not_negative(alpha=alpha, eps=eps)
    if _takes_formula(backend):
        return _as_written(
            reference.whitening_loss, z1, z2, group, row_counts, alpha=alpha, eps=eps
        )
    return fused_loss("whitening", z1, z2, group, row_counts, backend, float(alpha), float(eps))


def multiview_loss(
    views: Tensor | Sequence[Tensor],
    *,
    alpha: float = 0.005,
    eps: float = 1e-5,
    group: Group = None,
    row_counts: RowCounts = None,
    backend: Backend = "auto",
) -> Tensor:
    """Whitening for two or more views: Σᵢ (1 − aᵢ)², plus `whitening_loss` of their mean.

    `views` is (rows, views, width), or a list of (rows, width). Each view is standardised first,
    and aᵢ is the correlation of column i, averaged over all pairs of views.
    """
    joined, count = checks.side_by_side(views)
    joined, _, group = _checked(joined, None, group, row_counts, backend)
    checks.check_not_negative(alpha=alpha, eps=eps)
    if _takes_formula(backend):

        def formula(rows: Tensor, _: None) -> Tensor:
            return reference.multiview_loss(rows.unflatten(1, (count, -1)), alpha=alpha, eps=eps)

        return _as_written(formula, joined, None, group, row_counts)
    settings = count, float(alpha), float(eps)
    return fused_loss("multiview", joined, None, group, row_counts, backend, *settings)


def coloring_loss(
    z1: Tensor,
    z2: Tensor | None = None,
    *,
    target: Tensor | ColoringTarget,
    eps: float = 1e-5,
    group: Group = None,
    row_counts: RowCounts = None,
    backend: Backend = "auto",
) -> Tensor:
    """Direct Coloring's loss, Σᵢⱼ (Cᵢⱼ − Eᵢⱼ)², for a constant target E.

    C is the correlation of `z1` with `z2`, or with itself when `z2` is None.
    """
    z1, z2, group = _checked(z1, z2, group, row_counts, backend)
    checks.check_not_negative(eps=eps)
    u, v, norm = _checked_target(target, z1)
    if _takes_formula(backend):
        dtype = sum_dtype(z1)
        with without_autocast(z1):
            dense = u.to(dtype) if v is None else u.to(dtype) @ v.to(dtype).T
        return _as_written(
            reference.coloring_loss, z1, z2, group, row_counts, target=dense, eps=eps
        )
    if v is None and isinstance(target, ColoringTarget):
        u = _in_operand_dtype(target, z1, backend)
    return fused_loss("coloring", z1, z2, group, row_counts, backend, u, v, norm, float(eps))


def vicreg_loss(
    z1: Tensor,
    z2: Tensor,
    *,
    invariance_weight: float = 25.0,
    variance_weight: float = 25.0,
    covariance_weight: float = 1.0,
    eps: float = 1e-4,
    group: Group = None,
    row_counts: RowCounts = None,
    backend: Backend = "auto",
) -> Tensor:
    """VICReg in lightly's convention: unbiased variances, and the mean of the views' hinges."""
    checks.check_matrix("z2", z2)
    z1, second, group = _checked(z1, z2, group, row_counts, backend)
    settings = {
        "invariance_weight": invariance_weight,
        "variance_weight": variance_weight,
        "covariance_weight": covariance_weight,
        "eps": eps,
    }
    checks.check_not_negative(**settings)
    if _takes_formula(backend):
        return _as_written(reference.vicreg_loss, z1, second, group, row_counts, **settings)
    return fused_loss(
        "vicreg", z1, second, group, row_counts, backend, *map(float, settings.values())
    )


def _takes_formula(backend: str) -> bool:
    """The fused losses know only their gradient, and a transform needs every operator's rules."""
    if backend == "reference":
        return True
    if not (torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0):
        return False
    if backend == "triton":
        raise RuntimeError(
            'backend="triton" cannot run under torch.func or forward-mode AD; use backend="auto"'
        )
    if not torch.compiler.is_compiling():
        _log_formula()
    return True


@functools.cache
def _log_formula() -> None:
    logger.info("Losses under torch.func or forward-mode AD: the plain formulas.")


def _checked(
    z1: Tensor, z2: Tensor | None, group: Group, row_counts: RowCounts, backend: str
) -> tuple[Tensor, Tensor | None, Group]:
    check_backend(backend)
    z1, z2 = checks.checked_views(z1, z2)
    if row_counts is not None:
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
        if len(row_counts) != ranks or row_counts[rank] != len(z1):
            raise ValueError(
                f"row_counts is {list(row_counts)}, but rank {rank} of {ranks} has {len(z1)} rows"
            )
    if group is not None and group.size() > 1:
        return z1, z2, group
    checks.check_enough_rows(z1.shape[0], "z1")
    return z1, z2, None


def _checked_target(
    target: Tensor | ColoringTarget, z1: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if isinstance(target, ColoringTarget):
        u, v, norm = target.operands
    else:
        check_square("target", target)
        if target.requires_grad:
            raise ValueError("target is a constant and gets no gradient; pass target.detach()")
        u, v, norm = target, None, None
    if u.shape[0] != z1.shape[1]:
        raise ValueError(f"target has width {u.shape[0]} but z1 has width {z1.shape[1]}")
    checks.check_same_device("z1", z1, "target", u)
    return u, v, norm


def _in_operand_dtype(target: ColoringTarget, z1: Tensor, backend: str) -> Tensor:
    """A dense E as the products will read it. The operator rounds one that is not yet so."""
    if torch.compiler.is_compiling() or not is_plain_call(z1, None):
        # A copy made while tracing would belong to the trace.
        whole = target.operands[0]
        return target._copies.get(z1.dtype, whole) if z1.is_cuda and backend != "torch" else whole
    return target._held_in(steps_for(backend, z1.device, z1.dtype).operand_dtype(z1.dtype))


def _as_written(
    formula: Callable[..., Tensor],
    z1: Tensor,
    z2: Tensor | None,
    group: Group,
    row_counts: RowCounts,
    **settings: Any,
) -> Tensor:
    dtype = sum_dtype(z1)
    with without_autocast(z1):
        views = z1.to(dtype), None if z2 is None else z2.to(dtype)
        return formula(*join_for_autograd(*views, group, row_counts), **settings)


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
