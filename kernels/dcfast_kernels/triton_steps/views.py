"""The steps between many standardised views, which lie side by side, and their mean."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.triton_steps.launching import TILE_COLUMNS, TILE_ROWS, floats, launch, strips
from dcfast_kernels.triton_steps.tiles import layer, load, own_strip, store, store_row


@triton.jit
def _view(values, view, views, row_count, width):
    return values + tl.cast(view, tl.int64) * width, views * width, 1, row_count, width


def mean_of_views(values: Tensor) -> tuple[Tensor, Tensor]:
    rows, views, width = values.shape
    count, parts, span = strips(rows, width)
    mean, agreement = values.new_empty(rows, width), floats(values, parts, width)
    numbers = rows, width, span, views, TILE_ROWS, TILE_COLUMNS
    launch(mean_kernel, (count, parts), (values, mean, agreement), *numbers)
    return mean, agreement


@triton.jit
def mean_kernel(
    values,
    mean,
    agreement,
    row_count,
    width,
    span,
    views,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    columns, begin, end = own_strip(row_count, span, COLUMNS)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(begin, end, ROWS):
        rows = start + tl.arange(0, ROWS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for view in range(views):
            tile = load(_view(values, view, views, row_count, width), rows, columns)
            products += tile * total  # With each earlier view, so every pair counts once.
            total += tile
        store(layer(mean, 0, row_count, width), rows, columns, total / views)
    pairs = views * (views - 1) / 2
    store_row(agreement, tl.program_id(1), columns, width, tl.sum(products, 0) / pairs)


def spread_over_views(
    values: Tensor, mean: Tensor, agreement: Tensor, mean_gradient: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    rows, views, width = values.shape
    count, parts, span = strips(rows, width)
    term = floats(values, width)
    gradient = None if mean_gradient is None else floats(values, 1, rows, views * width)
    grid = (count,) if gradient is None else (count, parts, views)
    pointers = agreement, term, values, mean, mean_gradient, gradient
    numbers = len(agreement), rows, width, span, views, TILE_ROWS, TILE_COLUMNS
    launch(spread_kernel, grid, pointers, *numbers)
    return term, gradient


@triton.jit
def spread_kernel(
    agreement,
    term,
    values,
    mean,
    mean_gradient,
    gradient,
    parts,
    row_count,
    width,
    span,
    views,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    view = tl.program_id(2)
    columns, begin, end = own_strip(row_count, span, COLUMNS)
    miss = tl.sum(load(layer(agreement, 0, parts, width), tl.arange(0, ROWS), columns), 0) - 1
    if begin + view == 0:
        store_row(term, 0, columns, width, miss * miss)

    if gradient is not None:
        slope = 4 * miss / (views * (views - 1))
        for start in range(begin, end, ROWS):
            rows = start + tl.arange(0, ROWS)
            own = load(_view(values, view, views, row_count, width), rows, columns)
            others = views * load(layer(mean, 0, row_count, width), rows, columns) - own
            tile = load(layer(mean_gradient, 0, row_count, width), rows, columns) / views
            tile += others * slope[None, :]
            store(_view(gradient, view, views, row_count, width), rows, columns, tile)
