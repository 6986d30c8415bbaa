"""Coloring: ‖R − E‖² = ‖R‖² − 2⟨XE, Y⟩ + ‖E‖², with E dense or as factors UVᵀ."""

from torch import Tensor

from dcfast_kernels.algorithms import sides
from dcfast_kernels.precision import squares_by_row, sum_dtype
from dcfast_kernels.ranks import Batch
from dcfast_kernels.steps import Projection, Steps


def coloring(
    steps: Steps,
    batch: Batch,
    with_gradient: bool,
    u: Tensor,
    v: Tensor | None,
    target_norm: Tensor | None,
    eps: float,
) -> sides.Result:
    """E is u @ v.T, or `u` itself without `v`. `target_norm` is ‖E‖², which factors must bring."""
    target = (u,) if v is None else (u, v)
    if not sides.batch_side_is_cheaper(batch, target):
        return sides.feature_side(steps, batch, eps, target, (1.0, 1.0), with_gradient)

    values, scale = steps.standardize(batch.z1, batch.z2, eps)
    own = batch.own_rows(values)
    x, y = own[0], own[-1]
    pull = own.new_empty(own.shape, dtype=sum_dtype(own))
    operands = (x, u) if v is None else (steps.matmul(x, u), v.T)
    overlap = steps.add_product_with_dots(pull[-1], *operands, -2.0, True, y)
    if with_gradient:
        operands = (y, u.T) if v is None else (steps.matmul(y, v), u.T)
        steps.add_product(pull[0], *operands, -2.0, overwrite=batch.z2 is not None)

    gradient = pull if with_gradient else None
    norm, dots = sides.add_squared_norm(steps, values, own, 1.0, gradient)
    (norm, overlap), dots = batch.add_up([norm, overlap], dots)
    if target_norm is None:
        target_norm = squares_by_row(u)
    projection = None if dots is None else Projection(own, scale, dots)
    terms = [(1.0, norm), (1.0, overlap), (1.0, target_norm)]
    return steps.finish(terms, gradient, projection), gradient
