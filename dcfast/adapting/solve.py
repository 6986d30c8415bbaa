"""From covariances to an adapter, in float64. docs/adapter.md has the formulas."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, Self

import scipy.linalg
import torch
from torch import Tensor

from dcfast.models.adapter import Adapter, Block
from dcfast_kernels import Backend, CorrelationAccumulator

Emphasis = Literal["early", "late"]
# The weight of a standardised column. ImageNet's classes have shaped the last stage the most, so
# it says the most about everyday photographs, and the least about anything else.
WEIGHTS = {
    "early": {"features": 0.5, "mean": 1.0, "spread": 1.0, "peak": 0.5, "layout": 0.5},
    "late": {"features": 1.0, "mean": 0.4, "spread": 0.4, "peak": 0.2, "layout": 0.2},
}
# This share of a block's mean deviation is added to each, or a dead column would be blown up.
DEVIATION_FLOOR = 0.1
# This share of the views' mean variance is added to every direction, for those that they missed.
SHRINKAGE = 0.5
# The ridge on the map to the teachers is the columns' mean variance at this many images.
RIDGE_IMAGES = 800
# Of the leading direction's variance. Below this a direction is the accumulator's rounding.
ROUNDING = 1e-6
TINY = 1e-12


class Shares(NamedTuple):
    """How the variance of the adapted features is divided."""

    invariant: float
    """The directions that an image and its views agree on."""
    teacher: float
    """The best linear guess at the teachers' features."""
    own: float
    """The encoder's own features. They hold what too few images could not show."""


class Choice(NamedTuple):
    shares: Shares
    turns: float
    """The weight of the turned view, beside 1 for the cropped one."""
    emphasis: Emphasis


@dataclass(frozen=True)
class Rows:
    """What is known of some images, with a row for each."""

    pooled: Tensor
    teacher: Tensor
    cropped: Tensor
    """The pooled statistics of a view, or no columns where that view was not needed."""
    turned: Tensor

    def __len__(self) -> int:
        return len(self.pooled)

    def cut(self, rows: Tensor, columns: int) -> "Rows":
        views = self.cropped[rows, :columns], self.turned[rows, :columns]
        return Rows(self.pooled[rows, :columns], self.teacher[rows], *views)


@dataclass(frozen=True)
class Moments:
    images: int
    mean: Tensor
    covariance: Tensor
    with_teacher: Tensor
    """The covariance of each column with each of the teachers' features."""
    crop_noise: Tensor | float
    """The covariance of the difference between an image and its view."""
    turn_noise: Tensor | float

    @classmethod
    def of(cls, rows: Rows, backend: Backend) -> Self:
        joint = torch.cat([rows.pooled, rows.teacher], 1)
        return cls.joined(len(rows), *_covariance(joint, backend), rows, backend)

    @classmethod
    def joined(cls, images: int, mean: Tensor, joint: Tensor, rows: Rows, backend: Backend) -> Self:
        """`mean` and `joint` are of the pooled statistics and then the teachers' features."""
        width, joint = rows.pooled.shape[1], joint.cpu().double()
        crop_noise, turn_noise = (
            _covariance(rows.pooled - view, backend)[1].cpu().double() if view.numel() else 0.0
            for view in (rows.cropped, rows.turned)
        )
        own, with_teacher = joint[:width, :width], joint[:width, width:]
        return cls(images, mean[:width].cpu(), own, with_teacher, crop_noise, turn_noise)


def _covariance(rows: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
    accumulator = CorrelationAccumulator(rows.shape[1], backend=backend)
    accumulator.update(rows)
    return accumulator.mean_and_covariance()


class Solver:
    """Each part is solved once, however many choices are tried."""

    def __init__(self, moments: Moments, blocks: Sequence[Block], rank: int) -> None:
        self._moments, self._blocks = moments, blocks
        self._rank = min(rank, moments.images - 1, len(moments.mean))
        self.invariant, self.teacher = cache(self._invariant), cache(self._teacher)

    def parts(self, choice: Choice) -> list[Tensor]:
        """Matrices with a row for each column of the input, whose outputs have their shares."""
        invariant, teacher, own = choice.shares
        parts = []
        if invariant:
            parts.append(invariant**0.5 * self.invariant(choice.turns, choice.emphasis))
        if teacher:
            parts.append(teacher**0.5 * self.teacher())
        if own or not any(part.numel() for part in parts):  # Copies of one image vary in nothing.
            parts.append((own or 1) ** 0.5 * self._own())
        return parts

    def adapter(self, choice: Choice) -> Adapter:
        # A probe standardises each feature, which would undo the spectrum if each direction were
        # one. The Hartley transform is a rotation that gives every feature a like share of each.
        waves = torch.fft.fft(torch.cat(self.parts(choice), 1), norm="ortho")
        weight = (waves.real - waves.imag).T * waves.shape[1] ** 0.5
        return Adapter(self._blocks, self._moments.mean.float(), weight.float().contiguous())

    def _invariant(self, turns: float, emphasis: Emphasis) -> Tensor:
        """Whiten the views' differences, and keep the leading directions with their variances."""
        moments, scale = self._moments, self._scale(emphasis)
        noise = (moments.crop_noise + turns * moments.turn_noise) * scale.outer(scale)
        noise.diagonal().add_(SHRINKAGE * noise.diagonal().mean() + TINY)
        return scale[:, None] * self._leading(moments.covariance * scale.outer(scale), noise)

    def _teacher(self) -> Tensor:
        moments, scale = self._moments, self._scale("late")
        gram = moments.covariance * scale.outer(scale)
        gram.diagonal().add_(RIDGE_IMAGES / moments.images * gram.diagonal().mean() + TINY)
        targets = scale[:, None] * moments.with_teacher
        guess = scale[:, None] * torch.cholesky_solve(targets, torch.linalg.cholesky(gram))
        return guess @ self._leading(guess.T @ moments.covariance @ guess)

    def _own(self) -> Tensor:
        width, variances = self._blocks[0].width, self._moments.covariance.diagonal()
        scale = self._scale("late")[:width]
        total = (variances[:width] * scale.square()).sum().clamp(min=TINY)
        return torch.eye(len(variances), width, dtype=torch.float64) * scale / total.sqrt()

    def _leading(self, signal: Tensor, noise: Tensor | None = None) -> Tensor:
        """The leading eigenvectors, scaled so that the variances along them sum to 1."""
        size = len(signal)
        wanted = [max(0, size - self._rank), size - 1]
        found = scipy.linalg.eigh(signal, noise, subset_by_index=wanted, check_finite=False)
        variances, directions = (torch.from_numpy(each).flip(-1) for each in found)
        kept = variances > ROUNDING * variances[0] + TINY
        # An eigenvector's sign is arbitrary, and must not turn on rounding.
        fixed = torch.randn(size, generator=torch.Generator().manual_seed(0)).double()
        signs = torch.where(fixed @ directions < 0, -1, 1)
        return (directions * signs)[:, kept] / variances[kept].sum().sqrt()

    def _scale(self, emphasis: Emphasis) -> Tensor:
        deviations = self._moments.covariance.diagonal().sqrt()
        by_block = deviations.split([block.width for block in self._blocks])
        scales = []
        for block, own in zip(self._blocks, by_block, strict=True):
            floored = own + DEVIATION_FLOOR * own.mean()
            scales.append(WEIGHTS[emphasis][block.statistic] / floored.where(floored > TINY, 1))
        return torch.cat(scales)
