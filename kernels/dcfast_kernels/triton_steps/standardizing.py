"""Standardise both views, and work out whitening's diagonal term while they are at hand."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.triton_steps.centering import centered, column_statistics
from dcfast_kernels.triton_steps.launching import floats, launch_by_columns, operand_dtype, stack
from dcfast_kernels.triton_steps.tiles import store, store_row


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
