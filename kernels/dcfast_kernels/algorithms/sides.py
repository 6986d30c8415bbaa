"""The two algorithms that whitening and coloring share, and the choice between them."""

import math
from collections.abc import Sequence

from torch import Tensor

from dcfast_kernels.ranks import Batch
from dcfast_kernels.steps import Projection, Steps

Result = tuple[Tensor, Tensor | None]


def batch_side_is_cheaper(batch: Batch, target: Sequence[Tensor] = ()) -> bool:
    """Compare one rank's FLOPs, over 2·m·d, from sizes that all ranks agree on."""
    rows, width = batch.z1.shape
    target_cost = 2 * sum(part.shape[1] for part in target)
    return 4 * rows + target_cost < (batch.ranks + 2) * width


def add_squared_norm(
    steps: Steps, values: Tensor, own: Tensor, weight: float, gradient: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """This rank's share of ‖R‖², and the column dots of `gradient` once weight · ∇‖R‖² is added.

    That gradient is 2(YYᵀ)X in X and 2(XXᵀ)Y in Y.
    """
    views, _, width = values.shape
    # A Gram matrix's entries reach d, which can be past the range of fp16.
    shrink = 1 / math.sqrt(width)
    grams, term = steps.grams(own, values, True, shrink)
    if gradient is None:
        return term, None
    weight *= 4 / views / shrink
    return term, steps.add_product_with_dots(gradient, grams, values, weight, False, own)


def feature_side(
    steps: Steps,
    batch: Batch,
    eps: float,
    target: Sequence[Tensor],
    weights: tuple[float, float],
    with_gradient: bool,
) -> Result:
    """Σ w · (R − T)², whose gradient is 2YDᵀ in X and 2XD in Y for D = w · (R − T).

    Every rank builds all of R: on a GPU that costs less than sending it would.
    """
    values, scale = steps.standardize(batch.z1, batch.z2, eps)
    views = values.unbind()
    miss, term, dots = steps.residual(views[0], views[-1], target, weights)
    if not with_gradient:
        return steps.finish([(1.0, term)]), None

    mixers: tuple[Tensor, ...] = (miss.T, miss)
    if batch.z2 is None:
        # One view plays both parts, so its two gradients add up.
        mixers = (miss + miss.T if target else miss.mul_(2),)
        dots = dots.view(1, -1, dots.shape[2])
    if batch.group is not None:
        # The gradient may take these rows' place, and must not keep the other ranks' alive.
        values = batch.own_rows(values).clone()
    return steps.finish_with_products(term, mixers, Projection(values, scale, dots))
