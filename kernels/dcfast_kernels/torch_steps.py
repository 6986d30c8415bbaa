"""The steps in torch operators; `steps.Steps` says what each one does.

Half-precision inputs are widened to fp32 first. Most work is in place, because on a CPU a fresh
buffer costs more than a pass over it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dcfast_kernels.precision import squares_by_row, sum_dtype
from dcfast_kernels.steps import ManyViews, Projection, VicregWeights
from dcfast_kernels.torch_products import add_product as add_product
from dcfast_kernels.torch_products import product as product
from dcfast_kernels.torch_products import symmetric_product

# A buffer of this size stays in a CPU's cache. Summing column dots in one takes half the time of
# writing all the products out.
CACHED_VALUES = 2**18


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def standardize(
    z1: Tensor,
    z2: Tensor | None,
    eps: float,
    factors: Sequence[Tensor] = (),
    with_diagonal: bool = False,
) -> tuple[Tensor, Tensor]:
    rows = z1.shape[0]
    values, _ = _center(z1, z2, spare_rows=factors[0].shape[1] if factors else 0)
    for view, factor in enumerate(factors):
        values[view, rows:] = factor.T
    centered = values[:, :rows]
    scale = column_dots(centered, centered).add_(rows * eps).rsqrt_()
    centered.mul_(scale)
    if with_diagonal:
        scale = torch.cat([scale, column_dots(centered[:1], centered[-1:])])
    return values, scale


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


def merge_views(z: Tensor, views: int, eps: float) -> ManyViews:
    """The values are only centred. Their scale joins the passes that are made anyway."""
    floor = len(z) * eps
    centered, _ = _center(z, None)
    values = centered[0].unflatten(1, (views, -1))
    scale = column_dots(centered, centered).view(views, -1).add_(floor).rsqrt_()
    slack = scale.square().mul_(floor)  # 1 less a standardised column's squared length.
    mean = values[:, 0] * (scale[0] / views)
    for view in range(1, views):
        mean.addcmul_(values[:, view], scale[view], value=1 / views)
    agreement = column_dots(mean, mean).mul_(views).add_(slack.mean(0) - 1).div_(views - 1)
    return ManyViews(values, torch.stack([scale, slack]), mean, mean, agreement)


def _shared_gradient(own: ManyViews, pull: Tensor) -> tuple[Tensor, Tensor]:
    views = own.values.shape[1]
    slope = (own.agreement - 1).mul_(2 / math.comb(views, 2))
    return (pull[0] / views).addcmul_(own.mean, slope, value=views), slope


def _dots_with(own: ManyViews, shared: Tensor) -> Tensor:
    dots = [column_dots(view, shared) for view in own.values.unbind(1)]
    return torch.stack(dots).mul_(own.statistics[0, :, None])


def dots_of_views(own: ManyViews, pull: Tensor) -> Tensor:
    return _dots_with(own, _shared_gradient(own, pull)[0])


def spread_over_views(
    own: ManyViews, pull: Tensor | None, dots: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    term = (own.agreement - 1).square_()
    if pull is None:
        return term, None
    (scale, slack), (shared, slope) = own.statistics, _shared_gradient(own, pull)
    along = (_dots_with(own, shared) if dots is None else dots).sum(1).addcmul_(slope, slack)
    factor = along.mul_(scale).mul_(scale).neg_()
    # A gradient in the values' place would keep the other ranks' rows alive.
    gradient = own.values.mul_(factor) if dots is None else own.values * factor
    return term, gradient.addcmul_(shared[:, None], scale).flatten(1)[None]


def grams(
    own: Tensor,
    values: Tensor,
    batch_rows: int,
    crossed: bool,
    scale: float,
    pull: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    views, rows, _ = values.shape
    out = values.new_empty(views, own.shape[1], rows)
    for view in range(views):
        slot = out[views - 1 - view if crossed else view]
        if own.shape[1] == batch_rows:
            symmetric_product(slot, values[view])
        else:
            add_product(slot, own[view], values[view].T, 1.0, overwrite=True)
    term = out[0] * out[-1] if crossed else squares_by_row(out)
    if rows > batch_rows:
        term[:, batch_rows:].mul_(-2)
        out[..., batch_rows:].neg_()
    if pull is not None:
        term = term.sum() + column_dots(pull, own[-1:]).sum()
    return out.mul_(scale), term


def residual(
    x: Tensor, y: Tensor, target: Sequence[Tensor], weights: tuple[float, float]
) -> tuple[Tensor, Tensor, Tensor]:
    correlation = x.new_empty(x.shape[1], x.shape[1])
    if x is y:
        symmetric_product(correlation, x.T)
    else:
        add_product(correlation, x.T, y, 1.0, overwrite=True)

    target = [part.to(x.dtype) for part in target]
    if len(target) == 2:
        miss = product(target[0], target[1].T, -1.0).add_(correlation)
    elif target:
        miss = correlation - target[0]
    else:
        miss = correlation * weights[1]
        diagonal = torch.sub(correlation.diagonal(), 1, out=miss.diagonal())
        if weights[0] != 1:
            diagonal.mul_(weights[0])
    parts = correlation.mul_(miss)
    by_row = parts.sum(1)
    term = squares_by_row(miss) if target else by_row - diagonal
    dots = torch.cat([by_row, parts.sum(0)]).view(2, 1, -1)
    return miss, term, dots.add_(dots)


def finish(
    terms: Sequence[tuple[float, Tensor]],
    gradient: Tensor | None = None,
    projection: Projection | None = None,
) -> Tensor:
    if projection is not None and projection.alpha is not None:
        diagonal = projection.scale[-1]
        terms = [*terms, (1.0, (diagonal - 1).square_()), (-projection.alpha, diagonal.square())]
    if gradient is not None and projection is not None:
        _project(gradient, projection, out=gradient)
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
            add_product(out, other, mixer, 2.0, overwrite=True)
        _project(gradient, projection._replace(values=block), out=block)
    return finish([(1.0, term)]), values


def _project(gradient: Tensor, projection: Projection, out: Tensor) -> None:
    values, scale, dots, alpha = projection
    dots = column_dots(gradient, values) if dots is None else dots.sum(1, keepdim=True)
    if alpha is not None:
        scale, diagonal = scale[:-1], scale[-1]
        slope = (diagonal - 1).sub_(diagonal, alpha=alpha).mul_(4 / len(values))
        dots.addcmul_(slope, diagonal)
        for view, other in zip(gradient.unbind(), values.unbind()[::-1], strict=True):
            view.addcmul_(other, slope)
    torch.mul(gradient.addcmul_(values, dots, value=-1), scale, out=out)
