"""The steps in torch operators; `steps.Steps` says what each one does.

Half-precision inputs are widened to fp32 first. Most work is in place, because on a CPU a fresh
buffer costs more than a pass over it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dcfast_kernels.precision import squares_by_row, sum_dtype
from dcfast_kernels.steps import Projection, VicregWeights

# A buffer of this size stays in a CPU's cache. Summing column dots in one takes half the time of
# writing all the products out.
CACHED_VALUES = 2**18


def standardize(z1: Tensor, z2: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    values, _ = _center(z1, z2)
    scale = column_dots(values, values).add_(z1.shape[0] * eps).rsqrt_()
    return values.mul_(scale), scale


def standardize_with_diagonal(
    z1: Tensor, z2: Tensor | None, eps: float, alpha: float, own: slice
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    values, scale = standardize(z1, z2, eps)
    diagonal = column_dots(values[0], values[-1])
    miss = diagonal - 1
    term = torch.addcmul(miss * miss, diagonal, diagonal, value=-alpha)
    slope = miss.sub_(diagonal, alpha=alpha).mul_(4 if z2 is None else 2)
    return values, scale, term, values[:, own].flip(0).mul_(slope)


def center_with_hinge(
    z1: Tensor, z2: Tensor, eps: float, weights: VicregWeights, own: slice
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, width = z1.shape
    values, _ = _center(z1, z2)
    squares = column_dots(values, values)
    deviation = (squares / (rows - 1)).add_(eps).sqrt_()
    hinge = (1 - deviation).relu_()
    hinge_weight = weights.variance / (2 * width)
    gradient = values[:, own] * hinge.sign().div_(deviation).mul_(-hinge_weight / (rows - 1))

    gap = z1.to(values.dtype) - z2
    gap_weight = weights.invariance / (rows * width)
    gradient[0].add_(gap[own], alpha=2 * gap_weight)
    gradient[1].sub_(gap[own], alpha=2 * gap_weight)
    term = hinge.sum().mul_(hinge_weight).add_(squares_by_row(gap).sum(), alpha=gap_weight)
    return values, squares, term, gradient


def center_and_merge(z1: Tensor, z2: Tensor | None, seen: int, moments: Tensor) -> Tensor:
    rows = z1.shape[0]
    values, offset = _center(z1, z2, spare_rows=1)
    means, squares = moments
    first_rows = z1[0] if z2 is None else torch.stack([z1[0], z2[0]])
    move = first_rows.double() - means + offset[:, 0]
    values[:, rows] = move * math.sqrt(seen * rows / (seen + rows))
    means.add_(move, alpha=rows / (seen + rows))
    squares.add_(column_dots(values, values)[:, 0])
    return values


def column_dots(a: Tensor, b: Tensor) -> Tensor:
    if a.numel() <= 2 * CACHED_VALUES or not a.is_cpu:
        return (a * b).sum(-2, keepdim=True)
    rows = max(1, CACHED_VALUES * a.shape[-2] // a.numel())
    (left, right), *others = zip(a.split(rows, -2), b.split(rows, -2), strict=True)
    total = left * right
    for left, right in others:
        total[..., : left.shape[-2], :].addcmul_(left, right)
    return total.sum(-2, keepdim=True)


def _center(z1: Tensor, z2: Tensor | None, spare_rows: int = 0) -> tuple[Tensor, Tensor]:
    """The views less their column means, and how far those lie from each view's first row.

    Taking the first row off is exact where the mean dwarfs the spread, and leaves a mean that
    fp32 can hold to the last digit that matters.
    """
    rows, width = z1.shape
    views = (z1,) if z2 is None else (z1, z2)
    values = z1.new_empty(len(views), rows + spare_rows, width, dtype=sum_dtype(z1))
    centered = values[:, :rows] if spare_rows else values
    for z, slot in zip(views, centered.unbind(), strict=True):
        torch.sub(z, z[0] if z.dtype == slot.dtype else z[0].to(slot.dtype), out=slot)
    offset = centered.mean(1, keepdim=True)
    centered.sub_(offset)
    return values, offset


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


def finish(
    terms: Sequence[tuple[float, Tensor]],
    gradient: Tensor | None = None,
    projection: Projection | None = None,
) -> Tensor:
    if gradient is not None and projection is not None:
        _project(gradient, *projection, out=gradient)
    (weight, term), *others = terms
    loss = term.sum() if weight == 1 else term.sum().mul_(weight)
    for weight, term in others:
        loss.add_(term.sum(), alpha=weight)
    return loss.relu_()


def finish_with_products(
    term: Tensor, mixers: Sequence[Tensor], projection: Projection
) -> tuple[Tensor, Tensor]:
    """Replace the values by their gradient, a block of rows at a time.

    A tall batch needs the same three products as the plain formula does, so memory traffic decides
    which is faster. A block has at least d rows, or packing the mixers again for each would tell.
    """
    values = projection.values
    _, rows, width = values.shape
    step = max(width, CACHED_VALUES // width)
    for block in values.split(step, 1) if rows > step and values.is_cpu else (values,):
        gradient = torch.empty_like(block)
        for out, other, mixer in zip(gradient.unbind(), block.unbind()[::-1], mixers, strict=True):
            out.addmm_(other, mixer, beta=0, alpha=2)
        _project(gradient, block, projection.scale, projection.dots, out=block)
    return finish([(1.0, term)]), values


def _project(gradient: Tensor, values: Tensor, scale: Tensor, dots: Tensor, out: Tensor) -> None:
    if dots.shape[1] > 1:
        dots = dots.sum(1, keepdim=True)
    torch.mul(gradient.addcmul_(values, dots, value=-1), scale, out=out)
