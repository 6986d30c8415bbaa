"""The matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dcfast_kernels.precision import squares_by_row
from dcfast_kernels.torch_steps.columns import column_dots

# A symmetric product is split in two only while each half still runs at full BLAS speed.
SMALLEST_SPLIT = 128


def grams(own: Tensor, values: Tensor, crossed: bool, scale: float) -> tuple[Tensor, Tensor]:
    views, rows, _ = values.shape
    out = values.new_empty(views, own.shape[1], rows)
    for view in range(views):
        slot = out[views - 1 - view if crossed else view]
        if own is values:
            _times_own_transpose(values[view], slot)
        else:
            torch.mm(own[view], values[view].T, out=slot)
    term = (out[0] * out[-1]).sum() if crossed else squares_by_row(out)
    return out.mul_(scale), term


def residual(
    x: Tensor, y: Tensor, target: Sequence[Tensor], weights: tuple[float, float]
) -> tuple[Tensor, Tensor, Tensor]:
    product = x.new_empty(x.shape[1], x.shape[1])
    if x is y:
        _times_own_transpose(x.T, product)
    else:
        torch.mm(x.T, y, out=product)

    target = [part.to(x.dtype) for part in target]
    if len(target) == 2:
        miss = torch.addmm(product, target[0], target[1].T, alpha=-1)
    elif target:
        miss = product - target[0]
    else:
        miss = product * weights[1]
        diagonal = torch.sub(product.diagonal(), 1, out=miss.diagonal())
        if weights[0] != 1:
            diagonal.mul_(weights[0])
    product.mul_(miss)
    by_row = product.sum(1)
    term = squares_by_row(miss) if target else by_row - diagonal
    dots = torch.cat([by_row, product.sum(0)]).view(2, 1, -1)
    return miss, term, dots.add_(dots)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b.to(a.dtype)


def add_product(out: Tensor, a: Tensor, b: Tensor, weight: float, overwrite: bool = False) -> None:
    accumulate = out.addmm_ if out.dim() == 2 else out.baddbmm_
    accumulate(a, b.to(a.dtype), alpha=weight, beta=0 if overwrite else 1)


def add_product_with_dots(
    out: Tensor, a: Tensor, b: Tensor, weight: float, overwrite: bool, against: Tensor
) -> Tensor:
    add_product(out, a, b, weight, overwrite)
    return column_dots(out, against)


def _times_own_transpose(a: Tensor, out: Tensor) -> None:
    """out = a @ aᵀ, with the lower blocks copied from the upper ones."""
    half = a.shape[0] // 2
    if half < SMALLEST_SPLIT:
        torch.mm(a, a.T, out=out)
        return
    top, bottom = a[:half], a[half:]
    _times_own_transpose(top, out[:half, :half])
    _times_own_transpose(bottom, out[half:, half:])
    out[half:, :half] = torch.mm(top, bottom.T, out=out[:half, half:]).T
