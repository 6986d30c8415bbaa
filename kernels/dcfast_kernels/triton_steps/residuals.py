"""The feature side's forward pass. R stays in registers; only the weighted residual is written."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.triton_steps.launching import floats, fp32_precision, launch, stack, tiling
from dcfast_kernels.triton_steps.tiles import load, own_tile, product, store, store_row


def residual(
    x: Tensor, y: Tensor, target: Sequence[Tensor], weights: tuple[float, float]
) -> tuple[Tensor, Tensor, Tensor]:
    width = x.shape[1]
    # A program holds tiles of both R and the target.
    tiles = tiling(width, width, x, y, largest=64)
    out = x.new_empty(width, width)
    term = floats(x, tiles.programs)
    dots = floats(x, 2, tiles.row_tiles, width)
    dense = u = v = None
    if len(target) == 2:
        u, v = stack(target[0].float()), stack(target[1].float().T)
    elif target:
        dense = stack(target[0])
    launch(
        residual_kernel,
        (tiles.programs,),
        x,
        *map(stack, (x.T, y, out, dots)),
        term,
        dense,
        u,
        v,
        *weights,
        tiles.row_tiles,
        FACTOR_PRECISION=fp32_precision(),
        **tiles.options,
    )
    return out, term, dots


@triton.jit(do_not_specialize=["row_tiles"])
def residual_kernel(
    x_transposed,
    y,
    out,
    dots,
    term,
    dense,
    u,
    v_transposed,
    diagonal_weight,
    other_weight,
    row_tiles,
    FACTOR_PRECISION: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):
    row_tile, column_tile, rows, columns = own_tile(row_tiles, TILE)
    correlation = product(x_transposed, y, 0, rows, columns, DEPTH, PRECISION)
    if dense is not None:
        miss = correlation - load(dense, 0, rows, columns).to(tl.float32)
        weighted = miss
    elif u is not None:
        miss = correlation - product(u, v_transposed, 0, rows, columns, 16, FACTOR_PRECISION)
        weighted = miss
    else:
        on_diagonal = (rows[:, None] == columns[None, :]) & (rows < out[4])[:, None]
        miss = tl.where(on_diagonal, correlation - 1, correlation)
        weighted = miss * tl.where(on_diagonal, diagonal_weight, other_weight)
    tl.store(term + tl.program_id(0), tl.sum(weighted * miss))

    # The dots must cancel the gradient that the rounded residual will give.
    rounded = weighted.to(out[0].dtype.element_ty)
    store(out, 0, rows, columns, rounded)
    parts = 2 * rounded.to(tl.float32) * correlation
    store_row(dots, 0, column_tile, rows, tl.sum(parts, 1))
    store_row(dots, 1, row_tile, columns, tl.sum(parts, 0))
