"""Add up the loss, and carry the gradient back through the standardisation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dcfast_kernels.steps import Projection
from dcfast_kernels.torch_steps.columns import CACHED_VALUES


def finish(
    terms: Sequence[tuple[float, Tensor]],
    gradient: Tensor | None = None,
    projection: Projection | None = None,
) -> Tensor:
    if gradient is not None and projection is not None:
        _project(gradient, *projection, out=gradient)
    (weight, term), *others = terms
    loss = term.sum() if weight == 1 else term.sum().mul_(weight)
    for weight, term in others:
        loss.add_(term.sum(), alpha=weight)
    return loss.relu_()


def finish_with_products(
    term: Tensor, mixers: Sequence[Tensor], projection: Projection
) -> tuple[Tensor, Tensor]:
    """Replace the values by their gradient, a block of rows at a time.

    A tall batch needs the same three products as the plain formula does, so memory traffic decides
    which is faster. A block has at least d rows, or packing the mixers again for each would tell.
    """
    values = projection.values
    _, rows, width = values.shape
    step = max(width, CACHED_VALUES // width)
    for block in values.split(step, 1) if rows > step and values.is_cpu else (values,):
        gradient = torch.empty_like(block)
        for out, other, mixer in zip(gradient.unbind(), block.unbind()[::-1], mixers, strict=True):
            out.addmm_(other, mixer, beta=0, alpha=2)
        _project(gradient, block, projection.scale, projection.dots, out=block)
    return finish([(1.0, term)]), values


def _project(gradient: Tensor, values: Tensor, scale: Tensor, dots: Tensor, out: Tensor) -> None:
    if dots.shape[1] > 1:
        dots = dots.sum(1, keepdim=True)
    torch.mul(gradient.addcmul_(values, dots, value=-1), scale, out=out)
