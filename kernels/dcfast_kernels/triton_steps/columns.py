"""The steps that centre two views, and do what else they can while the columns are at hand."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.steps import VicregWeights
from dcfast_kernels.triton_steps.launching import floats, operand_dtype, strips
from dcfast_kernels.triton_steps.statistics import (
    centered,
    column_statistics,
    launch_with_statistics,
    unpack,
)
from dcfast_kernels.triton_steps.tiles import (
    layer,
    load,
    load_row,
    own_strip,
    store,
    store_row,
    view_in,
)


def _new_values(z1: Tensor, shape: tuple[int, int, int], dtype: torch.dtype) -> Tensor:
    """The views' rows alternate, so that one stride steps through slices of both in `grams`."""
    views, _, width = shape
    return z1.new_empty_strided(shape, (width, views * width, 1), dtype=dtype)


def standardize(
    z1: Tensor,
    z2: Tensor | None,
    eps: float,
    factors: Sequence[Tensor] = (),
    with_diagonal: bool = False,
) -> tuple[Tensor, Tensor]:
    (rows, width), views = z1.shape, 1 if z2 is None else 2
    rank = factors[0].shape[1] if factors else 0
    u, v = [factor.contiguous() for factor in factors] or (None, None)
    values = _new_values(z1, (views, rows + rank, width), operand_dtype(z1.dtype))
    scale = floats(z1, views + with_diagonal, 1, width)
    # A flag is an integer, because Triton 3.6's interpreter cannot take a bool.
    numbers = rows * eps, rank, int(with_diagonal)
    launch_with_statistics(standardize_kernel, z1, z2, (values, scale, u, v), *numbers)
    return values, scale


@triton.jit
def standardize_kernel(
    first,
    second,
    partial,
    values,
    scale,
    u,
    v,
    sizes,
    floor,
    rank,
    DIAGONAL: tl.constexpr,
    VIEWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    z1, z2, row_count, width, span = unpack(first, second, sizes)
    columns, begin, end = own_strip(row_count, span, COLUMNS)
    first1, offset1, first2, offset2, xx, yy, xy = column_statistics(
        z1, z2, partial, columns, span, ROWS
    )
    scale1, scale2 = tl.rsqrt(xx + floor), tl.rsqrt(yy + floor)
    if begin == 0:
        for view in tl.static_range(VIEWS):
            store_row(scale, view, columns, width, scale2 if view else scale1)
        if DIAGONAL:
            store_row(scale, VIEWS, columns, width, xy * scale1 * scale2)

    for start in range(begin, end, ROWS):
        rows = start + tl.arange(0, ROWS)
        x = centered(z1, rows, columns, first1, offset1) * scale1[None, :]
        y = centered(z2, rows, columns, first2, offset2) * scale2[None, :]
        for view in tl.static_range(VIEWS):
            store(view_in(values, view, row_count, width, VIEWS), rows, columns, y if view else x)

    if u is not None:
        for start in range(tl.program_id(1) * COLUMNS, rank, tl.num_programs(1) * COLUMNS):
            index = start + tl.arange(0, COLUMNS)
            for view in tl.static_range(VIEWS):
                tile = load((v if view else u, 1, rank, rank, width), index, columns)
                below = view_in(values, view, row_count + rank, width, VIEWS)
                store(below, row_count + index, columns, tile)


def center_with_hinge(
    z1: Tensor, z2: Tensor, eps: float, weights: VicregWeights, own: slice
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, width = z1.shape
    own_rows = own.stop - own.start
    # Nothing bounds these values, so their products would overflow fp16.
    dtype = torch.float32 if z1.dtype == torch.float16 else operand_dtype(z1.dtype)
    outputs = (
        _new_values(z1, (2, rows, width), dtype),
        floats(z1, 2, 1, width),
        floats(z1, strips(rows, width)[1], width),
        floats(z1, 2, own_rows, width),
    )
    scaled = weights.invariance / (rows * width), weights.variance / (2 * width)
    launch_with_statistics(hinge_kernel, z1, z2, outputs, eps, *scaled, own.start, own_rows)
    return outputs


@triton.jit
def _hinge(squares, degrees, eps):
    """max(1 − σ, 0), and its derivative in a centred value over that value."""
    deviation = tl.sqrt(squares / degrees + eps)
    # Asked this way round, a NaN takes the branch that keeps it.
    flat = deviation >= 1
    return tl.where(flat, 0.0, 1 - deviation), tl.where(flat, 0.0, -1 / (deviation * degrees))


@triton.jit(do_not_specialize=["own_start", "own_rows"])
def hinge_kernel(
    first,
    second,
    partial,
    values,
    squares,
    term,
    gradient,
    sizes,
    eps,
    gap_weight,
    hinge_weight,
    own_start,
    own_rows,
    VIEWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Centre both views, and work out VICReg's invariance and variance terms on the way."""
    tl.static_assert(VIEWS == 2)
    z1, z2, row_count, width, span = unpack(first, second, sizes)
    columns, begin, end = own_strip(row_count, span, COLUMNS)
    first1, offset1, first2, offset2, xx, yy, _ = column_statistics(
        z1, z2, partial, columns, span, ROWS
    )
    hinge1, slope1 = _hinge(xx, row_count - 1, eps)
    hinge2, slope2 = _hinge(yy, row_count - 1, eps)

    gap_squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(begin, end, ROWS):
        rows = start + tl.arange(0, ROWS)
        x = centered(z1, rows, columns, first1, offset1)
        y = centered(z2, rows, columns, first2, offset2)
        gap = load(z1, rows, columns) - load(z2, rows, columns)
        gap_squares += gap * gap
        for view in tl.static_range(2):
            store(view_in(values, view, row_count, width, 2), rows, columns, y if view else x)
            pull = hinge_weight * (slope2[None, :] * y if view else slope1[None, :] * x)
            pull += (-2 if view else 2) * gap_weight * gap
            store(layer(gradient, view, own_rows, width), rows - own_start, columns, pull)

    total = gap_weight * tl.sum(gap_squares, 0)
    if begin == 0:
        store_row(squares, 0, columns, width, xx)
        store_row(squares, 1, columns, width, yy)
        total += hinge_weight * (hinge1 + hinge2)
    store_row(term, tl.program_id(1), columns, width, total)


def center_and_merge(z1: Tensor, z2: Tensor | None, seen: int, moments: Tensor) -> Tensor:
    values = _new_values(z1, (moments.shape[1], len(z1) + 1, z1.shape[1]), torch.float32)
    launch_with_statistics(merge_kernel, z1, z2, (values, moments), seen)
    return values


@triton.jit
def _merge(moments, view, columns, width, first, offset, squares, seen, rows, VIEWS: tl.constexpr):
    """Update one view's running mean and sum of squares, and return its extra row."""
    mean = load_row(moments, view, columns, width)
    move = first.to(tl.float64) - mean + offset.to(tl.float64)
    share = rows / (seen + rows)
    extra = move * tl.sqrt(seen * share)
    total = load_row(moments, VIEWS + view, columns, width) + squares.to(tl.float64) + extra * extra
    # Several threads may hold a column, and each must read it before one of them writes it.
    tl.debug_barrier()
    store_row(moments, view, columns, width, mean + move * share)
    store_row(moments, VIEWS + view, columns, width, total)
    return extra


@triton.jit(do_not_specialize=["seen"])
def merge_kernel(
    first,
    second,
    partial,
    values,
    moments,
    sizes,
    seen,
    VIEWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Centre a batch and merge its column statistics into the accumulator's."""
    z1, z2, row_count, width, span = unpack(first, second, sizes)
    columns, begin, end = own_strip(row_count, span, COLUMNS)
    first1, offset1, first2, offset2, xx, yy, _ = column_statistics(
        z1, z2, partial, columns, span, ROWS
    )
    if begin == 0:
        before = seen.to(tl.float64)
        extra = _merge(moments, 0, columns, width, first1, offset1, xx, before, row_count, VIEWS)
        store_row(values, VIEWS * row_count, columns, width, extra)
        if VIEWS == 2:
            extra = _merge(moments, 1, columns, width, first2, offset2, yy, before, row_count, 2)
            store_row(values, 2 * row_count + 1, columns, width, extra)

    for start in range(begin, end, ROWS):
        rows = start + tl.arange(0, ROWS)
        x = centered(z1, rows, columns, first1, offset1)
        y = centered(z2, rows, columns, first2, offset2)
        for view in tl.static_range(VIEWS):
            store(view_in(values, view, row_count, width, VIEWS), rows, columns, y if view else x)
