"""Centre a batch and merge its column statistics into the accumulator's."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.triton_steps.centering import centered, column_statistics
from dcfast_kernels.triton_steps.launching import floats, launch_by_columns, stack
from dcfast_kernels.triton_steps.tiles import load, store, store_row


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
