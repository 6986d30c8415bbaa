"""The column statistics of two views, taken in two passes in fp32.

A column's mean is held as its first value and an offset from that. Their sum would round away the
digits that matter where the mean dwarfs the spread.
"""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.triton_steps.launching import (
    TILE_COLUMNS,
    TILE_ROWS,
    Pointers,
    floats,
    launch,
    strips,
)
from dcfast_kernels.triton_steps.tiles import layer, load, own_strip, store_row


def launch_with_statistics(
    kernel: Any, z1: Tensor, z2: Tensor | None, pointers: Pointers, *numbers: Any
) -> None:
    """Launch a kernel that begins with `column_statistics`.

    Where several programs share a strip, a launch before it finds the statistics of each part.
    """
    rows, width = z1.shape
    count, parts, span = strips(rows, width)
    grid = count, parts
    views, second = (1, z1) if z2 is None else (2, z2)
    partial = floats(z1, 5, parts, width) if parts > 1 else None
    inputs, sizes = (z1, second, partial), (*z1.stride(), *second.stride(), rows, width, span)
    if partial is not None:
        launch(statistics_kernel, grid, inputs, sizes, TILE_ROWS, TILE_COLUMNS)
    launch(kernel, grid, inputs + pointers, sizes, *numbers, views, TILE_ROWS, TILE_COLUMNS)


@triton.jit
def unpack(z1, z2, sizes):
    """Both views as matrices, then their rows and width, and the rows of a part."""
    row_stride1, column_stride1, row_stride2, column_stride2, row_count, width, span = sizes
    first = z1, row_stride1, column_stride1, row_count, width
    second = z2, row_stride2, column_stride2, row_count, width
    return first, second, row_count, width, span


@triton.jit
def centered(z, rows, columns, first, offset):
    tile = load(z, rows, columns) - first[None, :] - offset[None, :]
    return tl.where((rows < z[3])[:, None], tile, 0.0)


@triton.jit
def _first_row(z, columns):
    return tl.load(z[0] + columns.to(tl.int64) * z[2], columns < z[4], 0.0).to(tl.float32)


@triton.jit
def _walk(z1, z2, columns, begin, end, first1, first2, ROWS: tl.constexpr):
    """Each view's offset over these rows, then the centred sums Σx², Σy² and Σxy."""
    zero = tl.zeros_like(first1)
    # Sums stay in tiles until a loop ends, since adding across threads stops them all.
    empty = tl.zeros((ROWS, columns.shape[0]), tl.float32)
    sum1, sum2 = empty, empty
    for start in range(begin, end, ROWS):
        rows = start + tl.arange(0, ROWS)
        sum1 += centered(z1, rows, columns, first1, zero)
        sum2 += centered(z2, rows, columns, first2, zero)
    offset1, offset2 = tl.sum(sum1, 0) / (end - begin), tl.sum(sum2, 0) / (end - begin)

    xx, yy, xy = empty, empty, empty
    for start in range(begin, end, ROWS):
        rows = start + tl.arange(0, ROWS)
        x = centered(z1, rows, columns, first1, offset1)
        y = centered(z2, rows, columns, first2, offset2)
        xx += x * x
        yy += y * y
        xy += x * y
    return offset1, offset2, tl.sum(xx, 0), tl.sum(yy, 0), tl.sum(xy, 0)


@triton.jit
def _join(partial, columns, row_count, width, span, ROWS: tl.constexpr):
    """What `_walk` would give for all the rows, from the parts' own, by Chan's rule."""
    parts, index = tl.num_programs(1), tl.arange(0, ROWS)
    counts = tl.minimum(tl.maximum(row_count - index * span, 0), span).to(tl.float32)[:, None]
    x = load(layer(partial, 0, parts, width), index, columns)
    y = load(layer(partial, 1, parts, width), index, columns)
    offset1, offset2 = tl.sum(counts * x, 0) / row_count, tl.sum(counts * y, 0) / row_count
    x, y = x - offset1[None, :], y - offset2[None, :]
    xx = tl.sum(load(layer(partial, 2, parts, width), index, columns) + counts * x * x, 0)
    yy = tl.sum(load(layer(partial, 3, parts, width), index, columns) + counts * y * y, 0)
    xy = tl.sum(load(layer(partial, 4, parts, width), index, columns) + counts * x * y, 0)
    return offset1, offset2, xx, yy, xy


@triton.jit
def column_statistics(z1, z2, partial, columns, span, ROWS: tl.constexpr):
    """Each view's first value and offset, then the centred sums Σx², Σy² and Σxy."""
    first1, first2 = _first_row(z1, columns), _first_row(z2, columns)
    if partial is None:
        offset1, offset2, xx, yy, xy = _walk(z1, z2, columns, 0, z1[3], first1, first2, ROWS)
    else:
        offset1, offset2, xx, yy, xy = _join(partial, columns, z1[3], z1[4], span, ROWS)
    return first1, offset1, first2, offset2, xx, yy, xy


@triton.jit
def statistics_kernel(first, second, partial, sizes, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    z1, z2, row_count, width, span = unpack(first, second, sizes)
    columns, begin, end = own_strip(row_count, span, COLUMNS)
    sums = _walk(
        z1, z2, columns, begin, end, _first_row(z1, columns), _first_row(z2, columns), ROWS
    )
    for index in tl.static_range(5):
        row = index * tl.num_programs(1) + tl.program_id(1)
        store_row(partial, row, columns, width, sums[index])
