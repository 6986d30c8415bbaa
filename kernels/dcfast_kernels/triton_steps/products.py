"""The matrix products. cuBLAS makes each, and a kernel takes all that is needed in one pass."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.triton_steps.launching import (
    ENOUGH_PROGRAMS,
    ON_AMD,
    count_tiles,
    floats,
    launch,
)
from dcfast_kernels.triton_steps.tiles import layer, load, load_row, store, store_row

# The outputs of one of cuBLAS's programs, and the least depth that keeps one busy.
LIBRARY_TILE, SHALLOWEST_SLICE = 64 * 128, 512
GRAM_BLOCK = 512


def sums_halves_in_fp32(out: Tensor) -> bool:
    """Whether the library can multiply half-precision operands into `out`. Only cuBLAS does."""
    return out.is_cuda and not ON_AMD


def add_product(out: Tensor, a: Tensor, b: Tensor, weight: float, overwrite: bool = False) -> None:
    if b.dtype != a.dtype:
        b = b.to(a.dtype)
    if out.dim() == 2:
        # In some releases of torch, addmm will not add a product of halves to an fp32 matrix.
        out, a, b = out[None], a[None], b[None]
    beta = 0 if overwrite else 1
    if a.dtype == out.dtype:
        torch.baddbmm(out, a, b, beta=beta, alpha=weight, out=out)
    elif sums_halves_in_fp32(out):
        torch.baddbmm(out, a, b, out.dtype, beta=beta, alpha=weight, out=out)
    else:
        torch.baddbmm(out, a.float(), b.float(), beta=beta, alpha=weight, out=out)


def product(a: Tensor, b: Tensor, weight: float = 1.0) -> Tensor:
    out = floats(a, *a.shape[:-1], b.shape[-1])
    add_product(out, a, b, weight, overwrite=True)
    return out


@functools.lru_cache
def count_slices(outputs: int, width: int) -> int:
    """Into how many slices to cut the width, so that a product of few outputs fills the card."""
    slices = 1
    while (
        slices * outputs < ENOUGH_PROGRAMS * LIBRARY_TILE
        and width >= 2 * slices * SHALLOWEST_SLICE
        and width % (16 * slices) == 0  # Each slice must begin on 16 bytes.
    ):
        slices *= 2
    return slices


def grams(
    own: Tensor,
    values: Tensor,
    batch_rows: int,
    crossed: bool,
    scale: float,
    pull: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    views, own_rows, width = own.shape
    rows = values.shape[1]
    slices = count_slices(views * own_rows * rows, width)
    count, depth = views * slices, width // slices
    partial = floats(own, count, own_rows, rows)
    left = own.as_strided((count, own_rows, depth), (depth, views * width, 1))
    right = values.as_strided((count, depth, rows), (depth, 1, views * width))
    add_product(partial, left, right, 1.0, overwrite=True)

    out, term = own.new_empty((views, own_rows, rows)), floats(own, own_rows)
    numbers = scale, rows, batch_rows, width, int(crossed), views, slices, GRAM_BLOCK
    launch(gram_kernel, (own_rows,), (partial, out, term, pull, own), *numbers)
    return out, term


@triton.jit
def gram_kernel(
    partial,
    out,
    term,
    pull,
    own,
    scale,
    length,
    batch_rows,
    width,
    CROSSED: tl.constexpr,
    VIEWS: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Add up the slices of one row of each Gram matrix, and take the term before rounding."""
    row, size = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64) * length
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        at, inside = row * length + columns, columns < length
        first, second = tl.zeros_like(total), tl.zeros_like(total)
        for index in tl.static_range(SLICES):
            first += tl.load(partial + index * size + at, inside, 0.0)
            if VIEWS == 2:
                second += tl.load(partial + (SLICES + index) * size + at, inside, 0.0)
        signed = tl.where(columns < batch_rows, scale, -scale)
        if VIEWS == 2:
            tl.store(out + CROSSED * size + at, first * signed, inside)
            tl.store(out + (1 - CROSSED) * size + at, second * signed, inside)
        else:
            tl.store(out + at, first * signed, inside)
        if CROSSED * VIEWS == 2:
            total += first * second * tl.where(columns < batch_rows, 1.0, -2.0)
        else:
            total += first * first + second * second
    result = tl.sum(total)
    if pull is not None:
        parts = tl.zeros((8 * BLOCK,), tl.float32)
        for start in range(0, width, 8 * BLOCK):
            span = start + tl.arange(0, 8 * BLOCK)
            last_view = load_row(own, (row + 1) * VIEWS - 1, span, width).to(tl.float32)
            parts += load_row(pull, row, span, width) * last_view
        result += tl.sum(parts)
    tl.store(term + row, result)


def residual(
    x: Tensor, y: Tensor, target: Sequence[Tensor], weights: tuple[float, float]
) -> tuple[Tensor, Tensor, Tensor]:
    width = x.shape[1]
    correlation = product(x.T, y)
    goal = target[0].to(x.dtype) if target else None
    if goal is not None and len(target) == 2:
        goal = product(goal, target[1].T)
    tile = 64
    while tile > 8 and count_tiles(width, tile) ** 2 < ENOUGH_PROGRAMS:
        tile //= 2
    count = count_tiles(width, tile)
    outputs = x.new_empty(width, width), floats(x, count, count), floats(x, 2, count, width)
    numbers = *weights, width, *((0, 0) if goal is None else goal.stride()), tile
    launch(residual_kernel, (count, count), (correlation, goal, *outputs), *numbers)
    return outputs


@triton.jit
def residual_kernel(
    correlation,
    goal,
    out,
    term,
    dots,
    diagonal_weight,
    other_weight,
    width,
    row_stride,
    column_stride,
    TILE: tl.constexpr,
):
    """The feature side's residual, with its term and both sums of it, from one reading of R."""
    column_tile, row_tile, count = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    rows = row_tile * TILE + tl.arange(0, TILE)
    columns = column_tile * TILE + tl.arange(0, TILE)
    tile = load(layer(correlation, 0, width, width), rows, columns)
    if goal is not None:
        miss = tile - load((goal, row_stride, column_stride, width, width), rows, columns)
        weighted = miss
    else:
        on_diagonal = (rows[:, None] == columns[None, :]) & (rows < width)[:, None]
        miss = tl.where(on_diagonal, tile - 1, tile)
        weighted = miss * tl.where(on_diagonal, diagonal_weight, other_weight)
    tl.store(term + row_tile * count + column_tile, tl.sum(weighted * miss))

    # The dots must cancel the gradient that the rounded residual will give.
    rounded = weighted.to(out.dtype.element_ty)
    store(layer(out, 0, width, width), rows, columns, rounded)
    parts = 2 * rounded.to(tl.float32) * tile
    store_row(dots, column_tile, rows, width, tl.sum(parts, 1))
    store_row(dots, count + row_tile, columns, width, tl.sum(parts, 0))
