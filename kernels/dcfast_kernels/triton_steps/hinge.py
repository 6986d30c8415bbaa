"""Centre both views, and work out VICReg's invariance and variance terms while they are at hand."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.steps import VicregWeights
from dcfast_kernels.triton_steps.centering import centered, column_statistics
from dcfast_kernels.triton_steps.launching import floats, launch_by_columns, operand_dtype, stack
from dcfast_kernels.triton_steps.tiles import load, store, store_row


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
