"""The steps that multiply matrices tile by tile, and the one that ends every loss."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.steps import Projection
from dcfast_kernels.triton_steps.launching import (
    Tiling,
    count_tiles,
    floats,
    fp32_precision,
    launch,
    stack,
    tiling,
)
from dcfast_kernels.triton_steps.tiles import load, own_tile, product, store, store_row

FINISH_TILE = 64


def matmul(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(*a.shape[:-1], b.shape[-1])
    add_product(out, a, b, 1.0, overwrite=True)
    return out


def add_product(out: Tensor, a: Tensor, b: Tensor, weight: float, overwrite: bool = False) -> None:
    _launch(
        tiling(out.shape[-2], out.shape[-1], a, b), out, a, b, weight, int(overwrite), None, None
    )


def add_product_with_dots(
    out: Tensor, a: Tensor, b: Tensor, weight: float, overwrite: bool, against: Tensor
) -> Tensor:
    *views, rows, columns = out.shape
    layout = tiling(rows, columns, a, b)
    dots = floats(out, *views, layout.row_tiles, columns)
    _launch(layout, out, a, b, weight, int(overwrite), stack(against), stack(dots))
    return dots


def _launch(layout: Tiling, out: Tensor, a: Tensor, b: Tensor, *rest: object) -> None:
    grid = (layout.programs, len(out) if out.dim() == 3 else 1)
    operands = map(stack, (out, a, b))
    launch(product_kernel, grid, out, *operands, *rest, layout.row_tiles, **layout.options)


# Flags are integers, because Triton 3.6's interpreter cannot take a bool.
@triton.jit(do_not_specialize=["overwrite", "row_tiles"])
def product_kernel(
    out,
    a,
    b,
    weight,
    overwrite,
    against,
    dots,
    row_tiles,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):
    view = tl.program_id(1)
    row_tile, _, rows, columns = own_tile(row_tiles, TILE)
    total = weight * product(a, b, view, rows, columns, DEPTH, PRECISION)
    if overwrite == 0:
        total += load(out, view, rows, columns).to(tl.float32)
    store(out, view, rows, columns, total)
    if against is not None:
        parts = total * load(against, view, rows, columns).to(tl.float32)
        store_row(dots, view, row_tile, columns, tl.sum(parts, 0))


def grams(own: Tensor, values: Tensor, crossed: bool, scale: float) -> tuple[Tensor, Tensor]:
    views, own_rows, _ = own.shape
    rows = values.shape[1]
    out = values.new_empty(views, own_rows, rows)
    # A program holds a tile of each view, so the largest tile would not fit its registers.
    tiles = tiling(own_rows, rows, own, values, largest=64)
    term = floats(values, tiles.programs)
    launch(
        gram_kernel,
        (tiles.programs,),
        values,
        stack(own),
        stack(values.mT),
        stack(out),
        term,
        scale,
        int(crossed),
        tiles.row_tiles,
        VIEWS=views,
        **tiles.options,
    )
    return out, term


@triton.jit(do_not_specialize=["crossed", "row_tiles"])
def gram_kernel(
    own,
    transposed,
    out,
    term,
    scale,
    crossed,
    row_tiles,
    VIEWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Both views' Gram matrices, with their inner product taken before they are rounded."""
    _, _, rows, columns = own_tile(row_tiles, TILE)
    first = product(own, transposed, 0, rows, columns, DEPTH, PRECISION)
    if VIEWS == 1:
        store(out, 0, rows, columns, first * scale)
        parts = first * first
    else:
        second = product(own, transposed, 1, rows, columns, DEPTH, PRECISION)
        store(out, crossed, rows, columns, first * scale)
        store(out, 1 - crossed, rows, columns, second * scale)
        parts = tl.where(crossed == 1, first * second, first * first + second * second)
    tl.store(term + tl.program_id(0), tl.sum(parts))


def residual(
    x: Tensor, y: Tensor, target: Sequence[Tensor], weights: tuple[float, float]
) -> tuple[Tensor, Tensor, Tensor]:
    width = x.shape[1]
    # A program holds tiles of both R and the target.
    tiles = tiling(width, width, x, y, largest=64)
    out = x.new_empty(width, width)
    term = floats(x, tiles.programs)
    dots = floats(x, 2, tiles.row_tiles, width)
    dense = u = v = None
    if len(target) == 2:
        u, v = stack(target[0].float()), stack(target[1].float().T)
    elif target:
        dense = stack(target[0])
    launch(
        residual_kernel,
        (tiles.programs,),
        x,
        *map(stack, (x.T, y, out, dots)),
        term,
        dense,
        u,
        v,
        *weights,
        tiles.row_tiles,
        FACTOR_PRECISION=fp32_precision(),
        **tiles.options,
    )
    return out, term, dots


@triton.jit(do_not_specialize=["row_tiles"])
def residual_kernel(
    x_transposed,
    y,
    out,
    dots,
    term,
    dense,
    u,
    v_transposed,
    diagonal_weight,
    other_weight,
    row_tiles,
    FACTOR_PRECISION: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """The feature side's forward pass. R stays in registers; only the residual is written."""
    row_tile, column_tile, rows, columns = own_tile(row_tiles, TILE)
    correlation = product(x_transposed, y, 0, rows, columns, DEPTH, PRECISION)
    if dense is not None:
        miss = correlation - load(dense, 0, rows, columns).to(tl.float32)
        weighted = miss
    elif u is not None:
        miss = correlation - product(u, v_transposed, 0, rows, columns, 16, FACTOR_PRECISION)
        weighted = miss
    else:
        on_diagonal = (rows[:, None] == columns[None, :]) & (rows < out[4])[:, None]
        miss = tl.where(on_diagonal, correlation - 1, correlation)
        weighted = miss * tl.where(on_diagonal, diagonal_weight, other_weight)
    tl.store(term + tl.program_id(0), tl.sum(weighted * miss))

    # The dots must cancel the gradient that the rounded residual will give.
    rounded = weighted.to(out[0].dtype.element_ty)
    store(out, 0, rows, columns, rounded)
    parts = 2 * rounded.to(tl.float32) * correlation
    store_row(dots, 0, column_tile, rows, tl.sum(parts, 1))
    store_row(dots, 1, row_tile, columns, tl.sum(parts, 0))


def finish(
    terms: Sequence[tuple[float, Tensor]],
    gradient: Tensor | None = None,
    projection: Projection | None = None,
) -> Tensor:
    loss = floats(terms[0][1])
    grid, row_tiles = (1, 1), 1
    operands: tuple[object, ...] = (None,) * 4
    if gradient is not None and projection is not None and gradient.numel():
        views, rows, width = gradient.shape
        row_tiles = count_tiles(rows, FINISH_TILE)
        grid = (row_tiles * count_tiles(width, FINISH_TILE), views)
        operands = tuple(map(stack, (gradient, *projection)))
    summands = tuple((float(weight), term.contiguous(), term.numel()) for weight, term in terms)
    options = {"TILE": FINISH_TILE, "num_warps": 8}
    launch(finish_kernel, grid, loss, loss, summands, *operands, row_tiles, **options)
    return loss


def finish_with_products(
    term: Tensor, mixers: Sequence[Tensor], projection: Projection
) -> tuple[Tensor, Tensor]:
    values = projection.values
    gradient = floats(values, *values.shape)
    for view, mixer in enumerate(mixers):
        add_product(gradient[view], values[-1 - view], mixer, 2.0, overwrite=True)
    return finish([(1.0, term)], gradient, projection), gradient


@triton.jit
def _weighted_sum(summand):
    weight, parts, count = summand
    total = tl.zeros((2048,), tl.float32)
    for start in range(0, count, 2048):
        index = start + tl.arange(0, 2048)
        total += tl.load(parts + index, index < count, 0.0).to(tl.float32)
    return weight * tl.sum(total)


@triton.jit(do_not_specialize=["row_tiles"])
def finish_kernel(loss, summands, gradient, values, scale, dots, row_tiles, TILE: tl.constexpr):
    """Add up the loss, and carry the gradient back through the standardisation."""
    view = tl.program_id(1)
    if tl.program_id(0) + view == 0:
        total = 0.0
        for index in tl.static_range(len(summands)):
            total += _weighted_sum(summands[index])
        # tl.maximum would turn a NaN into 0.
        tl.store(loss, tl.where(total < 0, 0.0, total))

    if gradient is not None:
        _, _, rows, columns = own_tile(row_tiles, TILE)
        along = tl.zeros((TILE,), tl.float32)
        for start in range(0, dots[4], 16):
            along += tl.sum(load(dots, view, start + tl.arange(0, 16), columns), 0)
        tile = load(gradient, view, rows, columns)
        tile -= load(values, view, rows, columns).to(tl.float32) * along[None, :]
        store(gradient, view, rows, columns, tile * load(scale, view, tl.arange(0, 1), columns))
