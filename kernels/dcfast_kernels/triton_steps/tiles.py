"""Device functions that the kernels share.

A `stack` is the tuple that `launching.stack` makes: a pointer, three strides, and the numbers of
rows and columns. Offsets are 64-bit, so views may lie anywhere in a large tensor.
"""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _locate(stack, view, rows, columns):
    pointer, view_stride, row_stride, column_stride, row_count, column_count = stack
    pointer += tl.cast(view, tl.int64) * view_stride
    pointer += rows.to(tl.int64)[:, None] * row_stride
    pointer += columns.to(tl.int64)[None, :] * column_stride
    return pointer, (rows < row_count)[:, None] & (columns < column_count)[None, :]


@triton.jit
def load(stack, view, rows, columns):
    """A tile, with zeros where it overhangs."""
    pointers, inside = _locate(stack, view, rows, columns)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store(stack, view, rows, columns, tile):
    """Write what falls inside the matrix. Rows may be negative."""
    pointers, inside = _locate(stack, view, rows, columns)
    tl.store(pointers, tile, inside & (rows >= 0)[:, None])


@triton.jit
def store_row(stack, view, row, columns, vector):
    store(stack, view, row + tl.arange(0, 1), columns, vector[None, :])


@triton.jit
def own_tile(row_tiles, TILE: tl.constexpr):
    """This program's tile numbers, rows and columns. Neighbours share columns, and so L2 lines."""
    row_tile = tl.program_id(0) % row_tiles
    column_tile = tl.program_id(0) // row_tiles
    span = tl.arange(0, TILE)
    return row_tile, column_tile, row_tile * TILE + span, column_tile * TILE + span


@triton.jit
def product(a, b, view, rows, columns, DEPTH: tl.constexpr, PRECISION: tl.constexpr):
    """A tile of a @ b, multiplied in the dtype of `a` and summed in fp32."""
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, a[5], DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = load(a, view, rows, inner)
        right = load(b, view, inner, columns)
        if right.dtype != left.dtype:
            right = right.to(tl.float32).to(left.dtype)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total
