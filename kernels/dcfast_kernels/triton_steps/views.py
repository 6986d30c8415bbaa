"""The steps for many views. Each reads the inputs, since standardised copies would be rounded."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.steps import ManyViews
from dcfast_kernels.triton_steps.launching import (
    TILE_COLUMNS,
    TILE_ROWS,
    floats,
    launch,
    operand_dtype,
    strips,
)
from dcfast_kernels.triton_steps.statistics import (
    centered,
    column_statistics,
    launch_with_statistics,
    unpack,
)
from dcfast_kernels.triton_steps.tiles import layer, load, load_row, own_strip, store, store_row


def merge_views(z: Tensor, views: int, eps: float) -> ManyViews:
    values = z.unflatten(1, (views, -1))
    rows, _, width = values.shape
    statistics = floats(z, 4, views, width)
    launch_with_statistics(moments_kernel, z, None, (statistics,), rows * eps)

    count, parts, span = strips(rows, width)
    mean, agreement = floats(z, rows, width), floats(z, parts, width)
    dtype = operand_dtype(z.dtype)
    rounded = None if dtype == torch.float32 else z.new_empty(rows, width, dtype=dtype)
    pointers, sizes = (z, statistics, mean, rounded, agreement), (*values.stride(), *values.shape)
    launch(mean_kernel, (count, parts), pointers, sizes, span, TILE_ROWS, TILE_COLUMNS)
    return ManyViews(values, statistics, mean, mean if rounded is None else rounded, agreement)


@triton.jit
def moments_kernel(
    first,
    second,
    partial,
    statistics,
    sizes,
    floor,
    VIEWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Each column's first value, its mean's offset from that, its scale, and 1 less its square."""
    z, _, row_count, width, span = unpack(first, second, sizes)
    columns, begin, _ = own_strip(row_count, span, COLUMNS)
    if begin == 0:
        found = column_statistics(z, z, partial, columns, span, ROWS)
        start, offset, squares = found[0], found[1], found[4]
        store_row(statistics, 0, columns, width, start)
        store_row(statistics, 1, columns, width, offset)
        store_row(statistics, 2, columns, width, tl.rsqrt(squares + floor))
        store_row(statistics, 3, columns, width, floor / (squares + floor))


@triton.jit
def _standardized(z, statistics, sizes, view, rows, columns):
    row_stride, view_stride, column_stride, row_count, views, width = sizes
    matrix = z + tl.cast(view, tl.int64) * view_stride, row_stride, column_stride, row_count, width
    first = load_row(statistics, view, columns, width)
    offset = load_row(statistics, views + view, columns, width)
    scale = load_row(statistics, 2 * views + view, columns, width)
    return centered(matrix, rows, columns, first, offset) * scale[None, :]


@triton.jit
def mean_kernel(
    z, statistics, mean, rounded, agreement, sizes, span, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row_count, views, width = sizes[3], sizes[4], sizes[5]
    columns, begin, end = own_strip(row_count, span, COLUMNS)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(begin, end, ROWS):
        rows = start + tl.arange(0, ROWS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for view in range(views):
            tile = _standardized(z, statistics, sizes, view, rows, columns)
            products += tile * total  # With each earlier view, so every pair counts once.
            total += tile
        store(layer(mean, 0, row_count, width), rows, columns, total / views)
        if rounded is not None:
            store(layer(rounded, 0, row_count, width), rows, columns, total / views)
    pairs = views * (views - 1) / 2
    store_row(agreement, tl.program_id(1), columns, width, tl.sum(products, 0) / pairs)


def dots_of_views(own: ManyViews, pull: Tensor) -> Tensor:
    rows, views, width = own.values.shape
    dots = floats(pull, views, strips(rows, width)[1], width)
    _spread(own, pull, None, dots, None)
    return dots


def spread_over_views(
    own: ManyViews, pull: Tensor | None, dots: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    rows, views, width = own.values.shape
    if pull is not None and dots is None and strips(rows, width)[1] > 1:
        dots = dots_of_views(own, pull)
    term = floats(own.mean, width)
    gradient = None if pull is None else floats(pull, 1, rows, views * width)
    _spread(own, pull, term, dots, gradient)
    return term, gradient


def _spread(own: ManyViews, *pointers: Tensor | None) -> None:
    pull, _, dots, _ = pointers
    rows, views, width = own.values.shape
    count, parts, span = strips(rows, width)
    sizes = *own.values.stride(), rows, views, width
    counts = len(own.agreement), 0 if dots is None else dots.shape[1]
    launch(
        spread_kernel,
        (count,) if pull is None else (count, parts, views),
        (own.agreement, own.values, own.statistics, own.mean, *pointers),
        *(sizes, span, *counts, TILE_ROWS, TILE_COLUMNS),
    )


@triton.jit
def _shared(mean, pull, slope, sizes, rows, columns):
    row_count, views, width = sizes[3], sizes[4], sizes[5]
    of_whitening = load(layer(pull, 0, row_count, width), rows, columns) / views
    return of_whitening + load(layer(mean, 0, row_count, width), rows, columns) * (views * slope)


@triton.jit
def spread_kernel(
    agreement,
    z,
    statistics,
    mean,
    pull,
    term,
    dots,
    gradient,
    sizes,
    span,
    agreement_parts,
    dot_parts,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Without `gradient` it writes `dots`. With one it reads them, or else has whole columns."""
    row_count, views, width = sizes[3], sizes[4], sizes[5]
    view, every = tl.program_id(2), tl.arange(0, ROWS)
    columns, begin, end = own_strip(row_count, span, COLUMNS)
    miss = tl.sum(load(layer(agreement, 0, agreement_parts, width), every, columns), 0) - 1
    if term is not None:  # noqa: SIM102 - this test is made when the kernel is compiled
        if begin + view == 0:
            store_row(term, 0, columns, width, miss * miss)

    if pull is not None:
        slope = 4 * miss / (views * (views - 1))
        if gradient is None or dots is None:
            products = tl.zeros((ROWS, COLUMNS), tl.float32)
            for start in range(begin, end, ROWS):
                shared = _shared(mean, pull, slope[None, :], sizes, start + every, columns)
                products += shared * _standardized(
                    z, statistics, sizes, view, start + every, columns
                )
            along = tl.sum(products, 0)
        else:
            along = tl.sum(load(layer(dots, view, dot_parts, width), every, columns), 0)

        if gradient is None:
            store_row(dots, view * dot_parts + tl.program_id(1), columns, width, along)
        else:
            along += slope * load_row(statistics, 3 * views + view, columns, width)
            scale = load_row(statistics, 2 * views + view, columns, width)
            out = gradient + view.to(tl.int64) * width, views * width, 1, row_count, width
            for start in range(begin, end, ROWS):
                tile = _shared(mean, pull, slope[None, :], sizes, start + every, columns)
                tile -= (
                    _standardized(z, statistics, sizes, view, start + every, columns)
                    * along[None, :]
                )
                store(out, start + every, columns, tile * scale[None, :])
