"""Whitening: α‖R‖² + Σ (1 − c)² − αc², where c is the diagonal of R."""

from dcfast_kernels.algorithms import sides
from dcfast_kernels.ranks import Batch
from dcfast_kernels.steps import Projection, Steps


def whitening(
    steps: Steps, batch: Batch, with_gradient: bool, alpha: float, eps: float
) -> sides.Result:
    if not sides.batch_side_is_cheaper(batch):
        return sides.feature_side(steps, batch, eps, (), (1.0, alpha), with_gradient)

    values, scale, diagonal_term, diagonal_gradient = steps.standardize_with_diagonal(
        batch.z1, batch.z2, eps, alpha, batch.own
    )
    own = batch.own_rows(values)
    gradient = diagonal_gradient if with_gradient else None
    norm, dots = sides.add_squared_norm(steps, values, own, alpha, gradient)
    (norm,), dots = batch.add_up([norm], dots)
    projection = None if dots is None else Projection(own, scale, dots)
    return steps.finish([(1.0, diagonal_term), (alpha, norm)], gradient, projection), gradient
