"""The steps that walk down the columns of two views, from statistics taken in two passes in fp32.

A column's mean is held as its first value and an offset from that. Their sum would round away the
digits that matter where the mean dwarfs the spread.
"""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.steps import VicregWeights
from dcfast_kernels.triton_steps.launching import floats, launch_by_columns, operand_dtype, stack
from dcfast_kernels.triton_steps.tiles import load, store, store_row


@triton.jit
def centered(z, rows, columns, first, offset):
    tile = load(z, 0, rows, columns).to(tl.float32) - first[None, :] - offset[None, :]
    return tl.where((rows < z[4])[:, None], tile, 0.0)


@triton.jit
def column_statistics(z1, z2, columns, ROWS: tl.constexpr):
    """Each view's first value and offset, then the centred sums Σx², Σy² and Σxy."""
    first1 = tl.sum(load(z1, 0, tl.arange(0, 1), columns).to(tl.float32), 0)
    first2 = tl.sum(load(z2, 0, tl.arange(0, 1), columns).to(tl.float32), 0)
    zero = tl.zeros_like(first1)
    sum1, sum2 = zero, zero
    for start in range(0, z1[4], ROWS):
        rows = start + tl.arange(0, ROWS)
        sum1 += tl.sum(centered(z1, rows, columns, first1, zero), 0)
        sum2 += tl.sum(centered(z2, rows, columns, first2, zero), 0)
    offset1, offset2 = sum1 / z1[4], sum2 / z1[4]

    xx, yy, xy = zero, zero, zero
    for start in range(0, z1[4], ROWS):
        rows = start + tl.arange(0, ROWS)
        x = centered(z1, rows, columns, first1, offset1)
        y = centered(z2, rows, columns, first2, offset2)
        xx += tl.sum(x * x, 0)
        yy += tl.sum(y * y, 0)
        xy += tl.sum(x * y, 0)
    return first1, offset1, first2, offset2, xx, yy, xy


def standardize(z1: Tensor, z2: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    return _launch(z1, z2, eps, None, None, 0.0, 0)


def standardize_with_diagonal(
    z1: Tensor, z2: Tensor | None, eps: float, alpha: float, own: slice
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    term = floats(z1, 1, z1.shape[1])
    gradient = floats(z1, 1 if z2 is None else 2, own.stop - own.start, z1.shape[1])
    return *_launch(z1, z2, eps, stack(term), stack(gradient), alpha, own.start), term, gradient


def _launch(z1: Tensor, z2: Tensor | None, eps: float, *diagonal: object) -> tuple[Tensor, Tensor]:
    views = 1 if z2 is None else 2
    values = z1.new_empty(views, *z1.shape, dtype=operand_dtype(z1))
    scale = floats(z1, views, 1, z1.shape[1])
    launch_by_columns(
        standardize_kernel, z1, z2, stack(values), stack(scale), len(z1) * eps, *diagonal
    )
    return values, scale


@triton.jit(do_not_specialize=["own_start"])
def standardize_kernel(
    z1,
    z2,
    values,
    scale,
    floor,
    term,
    gradient,
    alpha,
    own_start,
    VIEWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Standardise both views, and work out whitening's diagonal term while they are at hand."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    first1, offset1, first2, offset2, xx, yy, xy = column_statistics(z1, z2, columns, ROWS)
    scale1, scale2 = tl.rsqrt(xx + floor), tl.rsqrt(yy + floor)
    store_row(scale, 0, 0, columns, scale1)
    if VIEWS == 2:
        store_row(scale, 1, 0, columns, scale2)

    diagonal = xy * scale1 * scale2
    miss = diagonal - 1
    slope = (miss - alpha * diagonal)[None, :] * (4 / VIEWS)
    if term is not None:
        store_row(term, 0, 0, columns, miss * miss - alpha * diagonal * diagonal)

    for start in range(0, z1[4], ROWS):
        rows = start + tl.arange(0, ROWS)
        x = centered(z1, rows, columns, first1, offset1) * scale1[None, :]
        y = centered(z2, rows, columns, first2, offset2) * scale2[None, :]
        for view in tl.static_range(VIEWS):
            store(values, view, rows, columns, y if view else x)
            if gradient is not None:
                store(gradient, view, rows - own_start, columns, slope * (x if view else y))


def center_with_hinge(
    z1: Tensor, z2: Tensor, eps: float, weights: VicregWeights, own: slice
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, width = z1.shape
    # Nothing bounds these values, so their products would overflow fp16.
    dtype = torch.float32 if z1.dtype == torch.float16 else operand_dtype(z1)
    outputs = (
        z1.new_empty(2, rows, width, dtype=dtype),
        floats(z1, 2, 1, width),
        floats(z1, 1, width),
        floats(z1, 2, own.stop - own.start, width),
    )
    gap_weight = weights.invariance / (rows * width)
    hinge_weight = weights.variance / (2 * width)
    launch_by_columns(
        hinge_kernel, z1, z2, *map(stack, outputs), eps, gap_weight, hinge_weight, own.start
    )
    return outputs


@triton.jit
def _hinge(squares, degrees, eps):
    """max(1 − σ, 0), and its derivative in a centred value over that value."""
    deviation = tl.sqrt(squares / degrees + eps)
    # Asked this way round, a NaN takes the branch that keeps it.
    flat = deviation >= 1
    return tl.where(flat, 0.0, 1 - deviation), tl.where(flat, 0.0, -1 / (deviation * degrees))


@triton.jit(do_not_specialize=["own_start"])
def hinge_kernel(
    z1,
    z2,
    values,
    squares,
    term,
    gradient,
    eps,
    gap_weight,
    hinge_weight,
    own_start,
    VIEWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Centre both views, and work out VICReg's invariance and variance terms on the way."""
    tl.static_assert(VIEWS == 2)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    first1, offset1, first2, offset2, xx, yy, _ = column_statistics(z1, z2, columns, ROWS)
    store_row(squares, 0, 0, columns, xx)
    store_row(squares, 1, 0, columns, yy)
    hinge1, slope1 = _hinge(xx, z1[4] - 1, eps)
    hinge2, slope2 = _hinge(yy, z1[4] - 1, eps)

    gap_squares = tl.zeros_like(xx)
    for start in range(0, z1[4], ROWS):
        rows = start + tl.arange(0, ROWS)
        x = centered(z1, rows, columns, first1, offset1)
        y = centered(z2, rows, columns, first2, offset2)
        store(values, 0, rows, columns, x)
        store(values, 1, rows, columns, y)
        gap = load(z1, 0, rows, columns).to(tl.float32) - load(z2, 0, rows, columns).to(tl.float32)
        gap_squares += tl.sum(gap * gap, 0)
        pull = 2 * gap_weight * gap
        store(gradient, 0, rows - own_start, columns, hinge_weight * slope1[None, :] * x + pull)
        store(gradient, 1, rows - own_start, columns, hinge_weight * slope2[None, :] * y - pull)
    store_row(term, 0, 0, columns, hinge_weight * (hinge1 + hinge2) + gap_weight * gap_squares)


def center_and_merge(z1: Tensor, z2: Tensor | None, seen: int, moments: Tensor) -> Tensor:
    rows, width = z1.shape
    values = floats(z1, moments.shape[1], rows + 1, width)
    launch_by_columns(merge_kernel, z1, z2, stack(values), stack(moments), seen)
    return values


@triton.jit
def _merge(moments, view, columns, first, offset, squares, seen, rows):
    """Update one view's running mean and sum of squares, and return its extra row."""
    row = view + tl.arange(0, 1)
    mean = load(moments, 0, row, columns)
    move = first.to(tl.float64)[None, :] - mean + offset.to(tl.float64)[None, :]
    share = rows / (seen + rows)
    extra = move * tl.sqrt(seen * share)
    total = load(moments, 1, row, columns) + squares.to(tl.float64)[None, :] + extra * extra
    # Several threads may hold a column, and each must read it before one of them writes it.
    tl.debug_barrier()
    store(moments, 0, row, columns, mean + move * share)
    store(moments, 1, row, columns, total)
    return tl.sum(extra, 0)


@triton.jit(do_not_specialize=["seen"])
def merge_kernel(
    z1, z2, values, moments, seen, VIEWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Centre a batch and merge its column statistics into the accumulator's."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    first1, offset1, first2, offset2, xx, yy, _ = column_statistics(z1, z2, columns, ROWS)
    extra1 = _merge(moments, 0, columns, first1, offset1, xx, seen.to(tl.float64), z1[4])
    store_row(values, 0, z1[4], columns, extra1)
    if VIEWS == 2:
        extra2 = _merge(moments, 1, columns, first2, offset2, yy, seen.to(tl.float64), z1[4])
        store_row(values, 1, z1[4], columns, extra2)

    for start in range(0, z1[4], ROWS):
        rows = start + tl.arange(0, ROWS)
        # The last tile overhangs the extra row, which must be left as it is.
        kept = tl.where(rows < z1[4], rows, -1)
        store(values, 0, kept, columns, centered(z1, rows, columns, first1, offset1))
        if VIEWS == 2:
            store(values, 1, kept, columns, centered(z2, rows, columns, first2, offset2))
