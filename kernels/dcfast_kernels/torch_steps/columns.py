"""Centring, scaling and the loss terms that belong to single columns."""

import math

import torch
from torch import Tensor

from dcfast_kernels.precision import squares_by_row, sum_dtype
from dcfast_kernels.steps import VicregWeights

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
