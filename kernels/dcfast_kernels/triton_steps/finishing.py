"""The steps that end a loss: its total, and the gradient's way back through the standardisation."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.steps import Projection
from dcfast_kernels.triton_steps.launching import TILE_COLUMNS, TILE_ROWS, floats, launch, strips
from dcfast_kernels.triton_steps.products import add_product
from dcfast_kernels.triton_steps.tiles import layer, load, load_row, own_strip, store, store_row


def _by_strips(values: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The grid and the sizes for (views, rows, width) values, and a contiguous gradient in them."""
    views, rows, width = values.shape
    count, parts, span = strips(rows, width)
    return (count, parts, views), (*values.stride()[:2], rows, width, span)


def column_dots(a: Tensor, b: Tensor) -> Tensor:
    grid, sizes = _by_strips(b)
    dots = floats(a, grid[2], grid[1], a.shape[2])
    launch(dots_kernel, grid, (a, b, dots), sizes, TILE_ROWS, TILE_COLUMNS)
    return dots


@triton.jit
def _view_of(values, view, sizes):
    return values + view.to(tl.int64) * sizes[0], sizes[1], 1, sizes[2], sizes[3]


@triton.jit
def _dots(a, b, columns, begin, end, ROWS: tl.constexpr):
    total = tl.zeros((ROWS, columns.shape[0]), tl.float32)
    for start in range(begin, end, ROWS):
        rows = start + tl.arange(0, ROWS)
        total += load(a, rows, columns) * load(b, rows, columns)
    return tl.sum(total, 0)


@triton.jit
def dots_kernel(a, b, dots, sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    _, _, row_count, width, span = sizes
    view = tl.program_id(2)
    columns, begin, end = own_strip(row_count, span, COLUMNS)
    left, right = layer(a, view, row_count, width), _view_of(b, view, sizes)
    part = view * tl.num_programs(1) + tl.program_id(1)
    store_row(dots, part, columns, width, _dots(left, right, columns, begin, end, ROWS))


def finish(
    terms: Sequence[tuple[float, Tensor]],
    gradient: Tensor | None = None,
    projection: Projection | None = None,
) -> Tensor:
    loss = floats(terms[0][1])
    summands = [term for _, term in terms] + [None] * (3 - len(terms))
    weighing = tuple([(weight, term.numel()) for weight, term in terms])
    if projection is None:
        launch(finish_kernel, (1,), (loss, *summands, *(None,) * 4), weighing, *(None,) * 6)
        return loss
    values, scale, dots, alpha = projection
    grid, sizes = _by_strips(values)
    if gradient is not None and dots is None and grid[1] > 1:
        dots = column_dots(gradient, values)
    pointers = loss, *summands, gradient, values, scale, dots
    parts = 0 if dots is None else dots.shape[1]
    numbers = weighing, parts, alpha, sizes, grid[2], TILE_ROWS, TILE_COLUMNS
    launch(finish_kernel, (1,) if gradient is None else grid, pointers, *numbers)
    return loss


def finish_with_products(
    term: Tensor, mixers: Sequence[Tensor], projection: Projection
) -> tuple[Tensor, Tensor]:
    values = projection.values
    gradient = floats(values, *values.shape)
    ones = [1] * len(mixers)
    outs, others = gradient.split_with_sizes(ones), values.split_with_sizes(ones)[::-1]
    for out, other, mixer in zip(outs, others, mixers, strict=True):
        add_product(out, other, mixer[None], 2.0, overwrite=True)
    return finish([(1.0, term)], gradient, projection), gradient


@triton.jit
def _weighted_sum(parts, weight, count):
    total = tl.zeros((2048,), tl.float32)
    for start in range(0, count, 2048):
        index = start + tl.arange(0, 2048)
        total += tl.load(parts + index, index < count, 0.0).to(tl.float32)
    return weight * tl.sum(total)


@triton.jit
def _diagonal_term(diagonal, width, alpha):
    total = tl.zeros((2048,), tl.float32)
    for start in range(0, width, 2048):
        columns = start + tl.arange(0, 2048)
        c = load_row(diagonal, 0, columns, width)
        total += tl.where(columns < width, (c - 1) * (c - 1) - alpha * c * c, 0.0)
    return tl.sum(total)


@triton.jit
def finish_kernel(
    loss,
    term1,
    term2,
    term3,
    gradient,
    values,
    scale,
    dots,
    weighing,
    dot_parts,
    alpha,
    sizes,
    VIEWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Add up the loss, and project the gradient. Without `dots`, a program has whole columns."""
    view = tl.program_id(2)
    if tl.program_id(0) + tl.program_id(1) + view == 0:
        total = _weighted_sum(term1, weighing[0][0], weighing[0][1])
        if term2 is not None:
            total += _weighted_sum(term2, weighing[1][0], weighing[1][1])
        if term3 is not None:
            total += _weighted_sum(term3, weighing[2][0], weighing[2][1])
        if alpha is not None:
            total += _diagonal_term(scale + VIEWS * sizes[3], sizes[3], alpha)
        # tl.maximum would turn a NaN into 0.
        tl.store(loss, tl.where(total < 0, 0.0, total))

    if gradient is not None:
        row_count, width = sizes[2], sizes[3]
        columns, begin, end = own_strip(row_count, sizes[4], COLUMNS)
        out, same = layer(gradient, view, row_count, width), _view_of(values, view, sizes)
        if dots is None:
            along = _dots(out, same, columns, begin, end, ROWS)
            # Threads may hold other values in the second pass, which overwrites them.
            tl.debug_barrier()
        else:
            parts, along = layer(dots, view, dot_parts, width), tl.zeros((COLUMNS,), tl.float32)
            for start in range(0, dot_parts, ROWS):
                along += tl.sum(load(parts, start + tl.arange(0, ROWS), columns), 0)
        if alpha is not None:
            c = load_row(scale, VIEWS, columns, width)
            slope = (c - 1 - alpha * c) * (4 / VIEWS)
            along += slope * c
            other = _view_of(values, VIEWS - 1 - view, sizes)
        factor = load_row(scale, view, columns, width)

        for start in range(begin, end, ROWS):
            rows = start + tl.arange(0, ROWS)
            tile = load(out, rows, columns) - load(same, rows, columns) * along[None, :]
            if alpha is not None:
                tile += load(other, rows, columns) * slope[None, :]
            store(out, rows, columns, tile * factor[None, :])
