"""Both views' Gram matrices, with their inner product taken before they are rounded."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.triton_steps.launching import floats, launch, stack, tiling
from dcfast_kernels.triton_steps.tiles import own_tile, product, store


def grams(own: Tensor, values: Tensor, crossed: bool, scale: float) -> tuple[Tensor, Tensor]:
    views, own_rows, _ = own.shape
    rows = values.shape[1]
    out = values.new_empty(views, own_rows, rows)
    # A program holds a tile of each view, so the largest tile would not fit its registers.
    tiles = tiling(own_rows, rows, own, values, largest=64)
    term = floats(values, tiles.programs)
    launch(
        gram_kernel,
        (tiles.programs,),
        values,
        stack(own),
        stack(values.mT),
        stack(out),
        term,
        scale,
        int(crossed),
        tiles.row_tiles,
        VIEWS=views,
        **tiles.options,
    )
    return out, term


@triton.jit(do_not_specialize=["crossed", "row_tiles"])
def gram_kernel(
    own,
    transposed,
    out,
    term,
    scale,
    crossed,
    row_tiles,
    VIEWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):
    _, _, rows, columns = own_tile(row_tiles, TILE)
    first = product(own, transposed, 0, rows, columns, DEPTH, PRECISION)
    if VIEWS == 1:
        store(out, 0, rows, columns, first * scale)
        parts = first * first
    else:
        second = product(own, transposed, 1, rows, columns, DEPTH, PRECISION)
        store(out, crossed, rows, columns, first * scale)
        store(out, 1 - crossed, rows, columns, second * scale)
        parts = tl.where(crossed == 1, first * second, first * first + second * second)
    tl.store(term + tl.program_id(0), tl.sum(parts))
