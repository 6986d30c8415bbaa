"""VICReg. For a centred view S, its covariance term is the off-diagonal part of ‖SᵀS‖²."""

import math

from torch import Tensor

from dcfast_kernels.algorithms import sides
from dcfast_kernels.precision import squares_by_row
from dcfast_kernels.ranks import Batch
from dcfast_kernels.steps import Steps, VicregWeights

# The batch side takes the squared diagonal off ‖SSᵀ‖². VICReg's columns are not standardised, so
# one of 1000 times the others' spread would leave only rounding error. With this many of the
# largest columns set aside and done directly, what is taken off is at most about M / 32 times
# what remains.
HEAVY_COLUMNS = 16

Terms = list[tuple[float, Tensor]]


def vicreg(
    steps: Steps,
    batch: Batch,
    with_gradient: bool,
    invariance_weight: float,
    variance_weight: float,
    covariance_weight: float,
    eps: float,
) -> sides.Result:
    assert batch.z2 is not None
    rows, width = batch.z1.shape
    weights = VicregWeights(invariance_weight, variance_weight, covariance_weight)
    values, squares, column_term, column_gradient = steps.center_with_hinge(
        batch.z1, batch.z2, eps, weights, batch.own
    )
    gradient = column_gradient if with_gradient else None
    weight = covariance_weight / (width * math.pow(rows - 1, 2))
    if width > HEAVY_COLUMNS and sides.batch_side_is_cheaper(batch):
        terms = _batch_side(steps, batch, values, squares, weight, gradient)
    else:
        terms = _feature_side(steps, batch, values, weight, gradient)
    return steps.finish([*terms, (1.0, column_term)]), gradient


def _feature_side(
    steps: Steps, batch: Batch, values: Tensor, weight: float, gradient: Tensor | None
) -> Terms:
    terms = []
    for index, view in enumerate(values.unbind()):
        off_diagonal, term, _ = steps.residual(view, view, (), (0.0, 1.0))
        terms.append((weight, term))
        if gradient is not None:
            steps.add_product(gradient[index], view[batch.own], off_diagonal, 4 * weight)
    return terms


def _batch_side(
    steps: Steps,
    batch: Batch,
    values: Tensor,
    squares: Tensor,
    weight: float,
    gradient: Tensor | None,
) -> Terms:
    own = batch.own_rows(values)
    heavy = squares.topk(HEAVY_COLUMNS).indices

    def heavy_in(views: Tensor) -> Tensor:
        return heavy.expand(-1, views.shape[1], -1)

    heavy_values = values.gather(2, heavy_in(values))
    heavy_rows = steps.matmul(heavy_values.mT, values).scatter_(2, heavy.mT, 0)
    direct = squares_by_row(heavy_rows).sum()
    if gradient is not None:
        pull = steps.matmul(own, heavy_rows.mT).to(gradient.dtype)
        gradient.scatter_add_(2, heavy_in(own), pull.mul_(4 * weight))

    # From here on, only the light columns are left.
    for views in (values, heavy_rows, squares):
        views.scatter_(2, heavy_in(views), 0)
    direct += squares_by_row(heavy_rows).sum() - squares.square().sum()
    grams, norm = steps.grams(own, values, False, 1.0)
    if gradient is not None:
        gradient.addcmul_(own, squares, value=-4 * weight)
        steps.add_product(gradient, grams, values, 4 * weight)
        steps.add_product(gradient, batch.own_rows(heavy_values), heavy_rows, 4 * weight)
    (norm,), _ = batch.add_up([norm], None)
    return [(weight, norm), (weight, direct)]
