"""Add up the loss, and in the same launch carry the gradient back through the standardisation."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from dcfast_kernels.steps import Projection
from dcfast_kernels.triton_steps.launching import count_tiles, floats, launch, stack
from dcfast_kernels.triton_steps.product import add_product
from dcfast_kernels.triton_steps.tiles import load, own_tile, store

TILE = 64


def finish(
    terms: Sequence[tuple[float, Tensor]],
    gradient: Tensor | None = None,
    projection: Projection | None = None,
) -> Tensor:
    loss = floats(terms[0][1])
    grid, row_tiles = (1, 1), 1
    operands: tuple[object, ...] = (None,) * 4
    if gradient is not None and projection is not None and gradient.numel():
        views, rows, width = gradient.shape
        row_tiles = count_tiles(rows, TILE)
        grid = (row_tiles * count_tiles(width, TILE), views)
        operands = tuple(map(stack, (gradient, *projection)))
    summands = tuple((float(weight), term.contiguous(), term.numel()) for weight, term in terms)
    launch(finish_kernel, grid, loss, loss, summands, *operands, row_tiles, TILE=TILE, num_warps=8)
    return loss


def finish_with_products(
    term: Tensor, mixers: Sequence[Tensor], projection: Projection
) -> tuple[Tensor, Tensor]:
    values = projection.values
    gradient = floats(values, *values.shape)
    for view, mixer in enumerate(mixers):
        add_product(gradient[view], values[-1 - view], mixer, 2.0, overwrite=True)
    return finish([(1.0, term)], gradient, projection), gradient


@triton.jit
def _weighted_sum(summand):
    weight, parts, count = summand
    total = tl.zeros((2048,), tl.float32)
    for start in range(0, count, 2048):
        index = start + tl.arange(0, 2048)
        total += tl.load(parts + index, index < count, 0.0).to(tl.float32)
    return weight * tl.sum(total)


@triton.jit(do_not_specialize=["row_tiles"])
def finish_kernel(loss, summands, gradient, values, scale, dots, row_tiles, TILE: tl.constexpr):
    view = tl.program_id(1)
    if tl.program_id(0) + view == 0:
        total = 0.0
        for index in tl.static_range(len(summands)):
            total += _weighted_sum(summands[index])
        # tl.maximum would turn a NaN into 0.
        tl.store(loss, tl.where(total < 0, 0.0, total))

    if gradient is not None:
        _, _, rows, columns = own_tile(row_tiles, TILE)
        along = tl.zeros((TILE,), tl.float32)
        for start in range(0, dots[4], 16):
            along += tl.sum(load(dots, view, start + tl.arange(0, 16), columns), 0)
        tile = load(gradient, view, rows, columns)
        tile -= load(values, view, rows, columns).to(tl.float32) * along[None, :]
        store(gradient, view, rows, columns, tile * load(scale, view, tl.arange(0, 1), columns))
