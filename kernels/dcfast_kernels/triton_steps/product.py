"""A matrix product that can add to its output, and take column dots of the result as it goes."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.triton_steps import tiles
from dcfast_kernels.triton_steps.launching import Tiling, floats, launch, stack, tiling


def matmul(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(*a.shape[:-1], b.shape[-1])
    add_product(out, a, b, 1.0, overwrite=True)
    return out


def add_product(out: Tensor, a: Tensor, b: Tensor, weight: float, overwrite: bool = False) -> None:
    _launch(
        tiling(out.shape[-2], out.shape[-1], a, b), out, a, b, weight, int(overwrite), None, None
    )


def add_product_with_dots(
    out: Tensor, a: Tensor, b: Tensor, weight: float, overwrite: bool, against: Tensor
) -> Tensor:
    *views, rows, columns = out.shape
    layout = tiling(rows, columns, a, b)
    dots = floats(out, *views, layout.row_tiles, columns)
    _launch(layout, out, a, b, weight, int(overwrite), stack(against), stack(dots))
    return dots


def _launch(layout: Tiling, out: Tensor, a: Tensor, b: Tensor, *rest: object) -> None:
    grid = (layout.programs, len(out) if out.dim() == 3 else 1)
    operands = map(stack, (out, a, b))
    launch(product_kernel, grid, out, *operands, *rest, layout.row_tiles, **layout.options)


# Flags are integers, because Triton 3.6's interpreter cannot take a bool.
@triton.jit(do_not_specialize=["overwrite", "row_tiles"])
def product_kernel(
    out,
    a,
    b,
    weight,
    overwrite,
    against,
    dots,
    row_tiles,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
):
    view = tl.program_id(1)
    row_tile, _, rows, columns = tiles.own_tile(row_tiles, TILE)
    total = weight * tiles.product(a, b, view, rows, columns, DEPTH, PRECISION)
    if overwrite == 0:
        total += tiles.load(out, view, rows, columns).to(tl.float32)
    tiles.store(out, view, rows, columns, total)
    if against is not None:
        parts = total * tiles.load(against, view, rows, columns).to(tl.float32)
        tiles.store_row(dots, view, row_tile, columns, tl.sum(parts, 0))
