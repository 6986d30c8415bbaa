"""Device functions for the column statistics of two views, in two passes and in fp32.

A column's mean is held as its first value and an offset from that. Their sum would round away the
digits that matter where the mean dwarfs the spread.
"""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from dcfast_kernels.triton_steps.tiles import load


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
