"""Each loss with its hand-derived gradient, written once for both back ends.

X and Y are the standardised views over √M, so the correlation is R = XᵀY. The feature side builds
R. The batch side never does: it uses ‖R‖² = ⟨XXᵀ, YYᵀ⟩, from two M×M Gram matrices.

Every function returns the loss of the joined batch and, if asked, its (views, rows, width) gradient
in this rank's rows.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dcfast_kernels.precision import squares_by_row, sum_dtype
from dcfast_kernels.ranks import JoinedBatch
from dcfast_kernels.steps import Projection, Steps, VicregWeights

Result = tuple[Tensor, Tensor | None]


def batch_side_is_cheaper(batch: JoinedBatch, target: Sequence[Tensor] = ()) -> bool:
    """Compare one rank's FLOPs, over 2·m·d, from sizes that all ranks agree on.

    A tie goes to the batch side, which makes no pass over a d×d matrix.
    """
    rows, width = batch.z1.shape
    target_cost = 2 * sum(part.shape[1] for part in target)
    return 4 * rows + target_cost <= (batch.ranks + 2) * width


def largest_useful_rank(rows: int, width: int) -> int:
    """Up to this rank, factors cost one process fewer FLOPs than a dense target on either side."""
    return (min(2 * width, 3 * width - 4 * rows) - 1) // 4


def squared_norm(
    steps: Steps, batch: JoinedBatch, values: Tensor, own: Tensor, pull: Tensor | None = None
) -> tuple[Tensor, Tensor, float]:
    """This rank's share of ‖R‖², then the two parts of its gradient, weight · mixers @ values.

    That gradient is 2(YYᵀ)X in X and 2(XXᵀ)Y in Y. With Uᵀ below X and Vᵀ below Y in `values`, the
    same two products give ‖R‖² − 2⟨R, UVᵀ⟩, which is ⟨XXᵀ, YYᵀ⟩ − 2⟨XU, YV⟩.
    """
    views, _, width = values.shape
    # A Gram matrix's entries reach d, which can be past the range of fp16.
    shrink = 1 / math.sqrt(width)
    mixers, term = steps.grams(own, values, batch.z1.shape[0], True, shrink, pull)
    return term, mixers, 4 / views / shrink


def joined_over_ranks(
    steps: Steps, batch: JoinedBatch, term: Tensor, gradient: Tensor | None, own: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The term and the gradient's column dots. One process leaves the dots to `finish`."""
    if batch.group is None:
        return term, None
    return batch.add_up(term, None if gradient is None else steps.column_dots(gradient, own))


def feature_side(
    steps: Steps,
    batch: JoinedBatch,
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
        values = batch.own_rows(values).clone(memory_format=torch.contiguous_format)
    return steps.finish_with_products(term, mixers, Projection(values, scale, dots))


def whitening(
    steps: Steps, batch: JoinedBatch, with_gradient: bool, alpha: float, eps: float
) -> Result:
    """Whitening: α‖R‖² + Σ (1 − c)² − αc², where c is the diagonal of R."""
    if not batch_side_is_cheaper(batch):
        return feature_side(steps, batch, eps, (), (1.0, alpha), with_gradient)

    values, scale = steps.standardize(batch.z1, batch.z2, eps, with_diagonal=True)
    own = batch.own_rows(values)
    norm, mixers, weight = squared_norm(steps, batch, values, own)
    gradient = steps.product(mixers, values, alpha * weight) if with_gradient else None
    norm, dots = joined_over_ranks(steps, batch, norm, gradient, own)
    return steps.finish([(alpha, norm)], gradient, Projection(own, scale, dots, alpha)), gradient


def multiview(
    steps: Steps, batch: JoinedBatch, with_gradient: bool, views: int, alpha: float, eps: float
) -> Result:
    """Σ (1 − agreement)² and the whitening of the views' mean. They lie side by side in z1."""
    merged = steps.merge_views(batch.z1, views, eps)
    # The mean is of columns of length 1, and not of variance 1, so ε shrinks with it.
    of_mean, small_eps = batch._replace(z1=merged.operand), eps / len(batch.z1)
    whitened, pull = whitening(steps, of_mean, with_gradient, alpha, small_eps)
    own, dots = merged.rows(batch.own), None
    if batch.group is not None and pull is not None:
        _, dots = batch.add_up(whitened, steps.dots_of_views(own, pull))
    term, gradient = steps.spread_over_views(own, pull, dots)
    return steps.finish([(1.0, whitened), (1.0, term)]), gradient


def coloring(
    steps: Steps,
    batch: JoinedBatch,
    with_gradient: bool,
    u: Tensor,
    v: Tensor | None,
    target_norm: Tensor | None,
    eps: float,
) -> Result:
    """Coloring: ‖R − E‖² = ‖R‖² − 2⟨XE, Y⟩ + ‖E‖², with E dense or as factors UVᵀ.

    E is u @ v.T, or `u` itself without `v`. `target_norm` is ‖E‖², which factors must bring.
    """
    target = (u,) if v is None else (u, v)
    if not batch_side_is_cheaper(batch, target):
        return feature_side(steps, batch, eps, target, (1.0, 1.0), with_gradient)

    if v is not None and batch.z2 is not None:
        # Each view carries its own factor, and E needs no product of its own.
        values, scale = steps.standardize(batch.z1, batch.z2, eps, target)
        own = values[:, batch.own]
        term, mixers, weight = squared_norm(steps, batch, values, own)
        gradient = steps.product(mixers, values, weight) if with_gradient else None
    else:
        values, scale = steps.standardize(batch.z1, batch.z2, eps)
        own = batch.own_rows(values)
        term, gradient = _with_products_by_target(steps, batch, values, own, u, v, with_gradient)
    term, dots = joined_over_ranks(steps, batch, term, gradient, own)
    terms = [(1.0, term), (1.0, squares_by_row(u) if target_norm is None else target_norm)]
    return steps.finish(terms, gradient, Projection(own, scale, dots)), gradient


def _with_products_by_target(
    steps: Steps,
    batch: JoinedBatch,
    values: Tensor,
    own: Tensor,
    u: Tensor,
    v: Tensor | None,
    with_gradient: bool,
) -> Result:
    """‖R‖² − 2⟨XE, Y⟩. The second part's gradient is −2YEᵀ in X and −2XE in Y."""
    gradient = own.new_empty(own.shape, dtype=sum_dtype(own))
    # As stacks of one matrix, which is what cuBLAS is given.
    ones = [1] * own.shape[0]
    views, pulls = own.split_with_sizes(ones), gradient.split_with_sizes(ones)
    x, y, u = views[0], views[-1], u.to(own.dtype)[None]
    operands = (x, u) if v is None else (steps.product(x, u).to(x.dtype), v.T[None])
    steps.add_product(pulls[-1], *operands, -2.0, overwrite=True)
    term, mixers, weight = squared_norm(steps, batch, values, own, pulls[-1])
    if not with_gradient:
        return term, None
    y = y if v is None else steps.product(y, v[None]).to(y.dtype)
    steps.add_product(pulls[0], y, u.mT, -2.0, overwrite=batch.z2 is not None)
    steps.add_product(gradient, mixers, values, weight)
    return term, gradient


# The batch side takes the squared diagonal off ‖SSᵀ‖². VICReg's columns are not standardised, so
# one of 1000 times the others' spread would leave only rounding error. With this many of the
# largest columns set aside and done directly, what is taken off is at most about M / 32 times
# what remains.
HEAVY_COLUMNS = 16

Terms = list[tuple[float, Tensor]]


def vicreg(
    steps: Steps,
    batch: JoinedBatch,
    with_gradient: bool,
    invariance_weight: float,
    variance_weight: float,
    covariance_weight: float,
    eps: float,
) -> Result:
    """VICReg. For a centred view S, its covariance term is the off-diagonal part of ‖SᵀS‖²."""
    assert batch.z2 is not None
    rows, width = batch.z1.shape
    weights = VicregWeights(invariance_weight, variance_weight, covariance_weight)
    values, squares, column_term, column_gradient = steps.center_with_hinge(
        batch.z1, batch.z2, eps, weights, batch.own
    )
    gradient = column_gradient if with_gradient else None
    weight = covariance_weight / (width * math.pow(rows - 1, 2))
    if width > HEAVY_COLUMNS and batch_side_is_cheaper(batch):
        terms = _vicreg_batch_side(steps, batch, values, squares, weight, gradient)
    else:
        terms = _vicreg_feature_side(steps, batch, values, weight, gradient)
    return steps.finish([*terms, (1.0, column_term)]), gradient


def _vicreg_feature_side(
    steps: Steps, batch: JoinedBatch, values: Tensor, weight: float, gradient: Tensor | None
) -> Terms:
    terms = []
    for index, view in enumerate(values.unbind()):
        off_diagonal, term, _ = steps.residual(view, view, (), (0.0, 1.0))
        terms.append((weight, term))
        if gradient is not None:
            steps.add_product(gradient[index], view[batch.own], off_diagonal, 4 * weight)
    return terms


def _vicreg_batch_side(
    steps: Steps,
    batch: JoinedBatch,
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
    heavy_rows = steps.product(heavy_values.mT, values).scatter_(2, heavy.mT, 0)
    direct = squares_by_row(heavy_rows).sum()
    if gradient is not None:
        gradient.scatter_add_(2, heavy_in(own), steps.product(own, heavy_rows.mT, 4 * weight))

    # From here on, only the light columns are left.
    for views in (values, heavy_rows, squares):
        views.scatter_(2, heavy_in(views), 0)
    direct += squares_by_row(heavy_rows).sum() - squares.square().sum()
    grams, norm = steps.grams(own, values, values.shape[1], False, 1.0)
    if gradient is not None:
        gradient.addcmul_(own, squares, value=-4 * weight)
        steps.add_product(gradient, grams, values, 4 * weight)
        steps.add_product(gradient, batch.own_rows(heavy_values), heavy_rows, 4 * weight)
    norm, _ = batch.add_up(norm, None)
    return [(weight, norm), (weight, direct)]
