"""The steps that the algorithms are made of.

With Triton each step is one launch. Shapes below use V for the number of views (1 for
auto-correlation), M for the rows of the joined batch, m for this rank's rows and d for the width.
A loss term is handed on as a tensor of partial sums, of any shape, until `finish` adds them up.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class VicregWeights(NamedTuple):
    invariance: float
    variance: float
    covariance: float


class Projection(NamedTuple):
    """What carries a gradient G in the standardised values back to the inputs.

    The result is scale · (G − values · dots). Batch norm's backward also removes G's column means;
    here they are zero already, because G is a combination of centred columns.
    """

    values: Tensor  # (V, m, d)
    scale: Tensor  # (V, 1, d)
    dots: Tensor  # (V, parts, d): partial sums of G · values down each column


class Steps(Protocol):
    def standardize(self, z1: Tensor, z2: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
        """Centred columns of length just under 1, (V, M, d), and the scale that made them so."""

    def standardize_with_diagonal(
        self, z1: Tensor, z2: Tensor | None, eps: float, alpha: float, own: slice
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Also the term Σ (1 − c)² − αc² of the correlation's diagonal c, and its gradient."""

    def center_with_hinge(
        self, z1: Tensor, z2: Tensor, eps: float, weights: VicregWeights, own: slice
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Centred views, their columns' sums of squares (2, 1, d), VICReg's weighted invariance
        and variance terms, and the gradient of those."""

    def center_and_merge(self, z1: Tensor, z2: Tensor | None, seen: int, moments: Tensor) -> Tensor:
        """Merge a batch into the float64 (2, V, d) column means and sums of squares of `seen` rows.

        Returns the centred batch and one more row, which accounts for the move of the means: the
        product of the two (m + 1, d) views is what the batch adds to the co-moment.
        """

    def grams(
        self, own: Tensor, values: Tensor, crossed: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        """This rank's rows of each view's Gram matrix, times `scale`, (V, m, M), and a term.

        If `crossed`, the two views' matrices change places and the term is their inner product.
        Otherwise it is the sum of their squares.
        """

    def residual(
        self, x: Tensor, y: Tensor, target: Sequence[Tensor], weights: tuple[float, float]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """D = w · (R − T) for R = xᵀy, the term Σ w · (R − T)², and the sums of 2D · R along
        rows and along columns, (2, parts, d).

        T is given as (matrix,) or as factors (u, v), and w is then 1. Without either, T is the
        identity and `weights` holds w on and off the diagonal.
        """

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """a @ b in the dtype of `a`. Here and below, operands are matrices or stacks of them."""

    def add_product(
        self, out: Tensor, a: Tensor, b: Tensor, weight: float, overwrite: bool = False
    ) -> None:
        """out += weight · a @ b, or out = that."""

    def add_product_with_dots(
        self, out: Tensor, a: Tensor, b: Tensor, weight: float, overwrite: bool, against: Tensor
    ) -> Tensor:
        """Also the sums of out · against down each column, (..., parts, d)."""

    def finish(
        self,
        terms: Sequence[tuple[float, Tensor]],
        gradient: Tensor | None = None,
        projection: Projection | None = None,
    ) -> Tensor:
        """The weighted sum of up to three terms, at least 0. Projects `gradient` in place."""

    def finish_with_products(
        self, term: Tensor, mixers: Sequence[Tensor], projection: Projection
    ) -> tuple[Tensor, Tensor]:
        """`finish` for one term, whose gradient in each view is 2 · the other view @ its mixer.

        Returns the loss and the projected gradient, which may take the place of the values.
        """
