"""Device functions that the kernels share.

A `matrix` is a tuple of a pointer, two strides, and the numbers of rows and columns. Offsets are
64-bit, so views may lie anywhere in a large tensor.
"""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def layer(pointer, index, row_count, width):
    """One matrix of a contiguous stack."""
    return pointer + tl.cast(index, tl.int64) * row_count * width, width, 1, row_count, width


@triton.jit
def view_in(values, view, row_count, width, VIEWS: tl.constexpr):
    """One view of the values, which lie as (rows, views, width) in memory."""
    return values + view * width, VIEWS * width, 1, row_count, width


@triton.jit
def own_strip(row_count, span, COLUMNS: tl.constexpr):
    """This program's columns, and the start and end of its rows."""
    begin = tl.program_id(1) * span
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    return columns, begin, tl.minimum(begin + span, row_count)


@triton.jit
def _locate(matrix, rows, columns):
    pointer, row_stride, column_stride, row_count, column_count = matrix
    pointer += rows.to(tl.int64)[:, None] * row_stride
    pointer += columns.to(tl.int64)[None, :] * column_stride
    return pointer, (rows < row_count)[:, None] & (columns < column_count)[None, :]


@triton.jit
def load(matrix, rows, columns):
    """A tile in fp32, with zeros where it overhangs."""
    pointers, inside = _locate(matrix, rows, columns)
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def store(matrix, rows, columns, tile):
    """Write what falls inside the matrix. Rows may be negative."""
    pointers, inside = _locate(matrix, rows, columns)
    tl.store(pointers, tile, inside & (rows >= 0)[:, None])


@triton.jit
def load_row(pointer, row, columns, width):
    return tl.load(pointer + tl.cast(row, tl.int64) * width + columns, columns < width, 0.0)


@triton.jit
def store_row(pointer, row, columns, width, vector):
    tl.store(pointer + tl.cast(row, tl.int64) * width + columns, vector, columns < width)
