"""The steps that the algorithms are made of.

Shapes below use V for the number of views (1 for auto-correlation), M for the rows of the joined
batch, m for this rank's rows and d for the width. A loss term is handed on as a contiguous tensor
of partial sums, of any shape, until `finish` adds them up.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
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
    dots: Tensor | None
    """Partial sums of G · values down each column, (V, parts, d). None leaves them to `finish`."""
    alpha: float | None = None
    """Whitening's α. `scale` then ends with a row for the correlation's diagonal c, and `finish`
    adds the term Σ (1 − c)² − αc² and its gradient."""


class ManyViews(NamedTuple):
    values: Tensor
    """(M, V, d). What these and `statistics` hold is the back end's own affair."""
    statistics: Tensor
    mean: Tensor
    """Of the standardised views, (M, d)."""
    operand: Tensor
    """The mean in the dtype that it is multiplied in."""
    agreement: Tensor
    """Each column's correlation, averaged over pairs of views, as partial sums (parts, d)."""

    def rows(self, own: slice) -> "ManyViews":
        return self._replace(values=self.values[own], mean=self.mean[own])


class Steps(Protocol):
    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which inputs of `dtype` are multiplied."""

    def standardize(
        self,
        z1: Tensor,
        z2: Tensor | None,
        eps: float,
        factors: Sequence[Tensor] = (),
        with_diagonal: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Centred columns of length just under 1, (V, M, d), and the scale that made them so.

        With `factors`, a (d, r) matrix for each view, their transposes are r more rows of values.
        `with_diagonal` adds the correlation's diagonal to the scale, as one more row.
        """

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

    def merge_views(self, z: Tensor, views: int, eps: float) -> ManyViews:
        """Standardise views that lie side by side in (M, V·d), and take their mean."""

    def dots_of_views(self, own: ManyViews, pull: Tensor) -> Tensor:
        """Partial sums down each column of the shared gradient times a view, (V, parts, d).

        `pull` is whitening's gradient in the mean, (1, m, d). With s = 4(agreement − 1) / V(V − 1),
        the whole gradient in a standardised view X is pull / V + s · V · mean − s · X. All but the
        last part is shared by the views. The standardisation leaves only ε's share of that.
        """

    def spread_over_views(
        self, own: ManyViews, pull: Tensor | None, dots: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The term Σ (1 − agreement)², and with `pull` the gradient in the inputs, (1, m, V·d).

        `dots` are needed only where other ranks have rows too. It may overwrite `own`.
        """

    def grams(
        self,
        own: Tensor,
        values: Tensor,
        batch_rows: int,
        crossed: bool,
        scale: float,
        pull: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """This rank's rows of each view's Gram matrix, times `scale`, (V, m, M), and a term.

        If `crossed`, the two views' matrices change places and the term is their inner product.
        Otherwise it is the sum of their squares. Rows of `values` after `batch_rows` are factors.
        Their columns are negated, and count −2 times in the inner product. With `pull`, which is
        (1, m, d), the term also takes in its inner product with the last view's own rows.
        """

    def residual(
        self, x: Tensor, y: Tensor, target: Sequence[Tensor], weights: tuple[float, float]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """D = w · (R − T) for R = xᵀy, the term Σ w · (R − T)², and the sums of 2D · R along
        rows and along columns, (2, parts, d).

        T is given as (matrix,) or as factors (u, v), and w is then 1. Without either, T is the
        identity and `weights` holds w on and off the diagonal.
        """

    def product(self, a: Tensor, b: Tensor, weight: float = 1.0) -> Tensor:
        """weight · a @ b, multiplied in the dtype of `a` and summed in fp32 at least.

        Here and below, operands are matrices or stacks of them.
        """

    def add_product(
        self, out: Tensor, a: Tensor, b: Tensor, weight: float, overwrite: bool = False
    ) -> None:
        """out += weight · a @ b, or out = that."""

    def column_dots(self, a: Tensor, b: Tensor) -> Tensor:
        """Partial sums of a · b down each column, (V, parts, d), for a contiguous `a`."""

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
