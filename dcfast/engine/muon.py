"""Muon (Jordan et al., 2024): each matrix follows its momentum, with the singular values evened.

`torch.optim.Muon` takes neither convolutions nor ZeRO's slices, and works in bf16, which many CPUs
emulate slowly. This one is scaled as that is with `adjust_lr_fn="match_rms_adamw"`, so that one
learning rate and one weight decay serve it and AdamW, which steps the other parameters.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

from dcfast.engine.backend import Shard
from dcfast.engine.settings import OptimizerSettings
from dcfast.runtime.world import World

# A round maps each singular value σ to aσ + bσ³ + cσ⁵.
QUINTIC = 3.4445, -4.775, 2.0315
# The root mean square of AdamW's update, by Liu et al., 2025.
ADAMW_RMS = 0.2
SMALLEST_NORM = 1e-7


@contextmanager
def _full_precision() -> Iterator[None]:
    """A program may allow TF32 or bf16, which are too coarse for XXᵀ's small eigenvalues."""
    libraries: Any = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with ExitStack() as restoring:
        for library in libraries:
            if library.fp32_precision in ("tf32", "bf16"):
                restoring.callback(setattr, library, "fp32_precision", library.fp32_precision)
                library.fp32_precision = "ieee"
        yield


@_full_precision()
def orthogonalised(matrices: Sequence[Tensor], rounds: int) -> list[Tensor]:
    """Each matrix after Newton-Schulz iteration, which moves its singular values towards 1.

    The rounds multiply X by polynomials in XXᵀ, so they need only that, on X's short side. X is
    then read twice in all, and the matrices that share a short side share their launches.
    """
    wide = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    results = list(matrices)
    for side in {len(matrix) for matrix in wide}:
        alike = [n for n, matrix in enumerate(wide) if len(matrix) == side]
        grams = wide[0].new_empty(len(alike), side, side)
        for n, gram in zip(alike, grams, strict=True):
            torch.mm(wide[n], wide[n].T, out=gram)
        for n, mixer in zip(alike, _mixers(grams, rounds), strict=True):
            results[n] = mixer @ matrices[n] if wide[n] is matrices[n] else matrices[n] @ mixer.T
    return results


def _mixers(grams: Tensor, rounds: int) -> Tensor:
    a, b, c = QUINTIC
    squared_norms = grams.diagonal(0, 1, 2).sum(1).clamp_min(SMALLEST_NORM**2)[:, None, None]
    grams = grams / squared_norms
    mixers = None
    for left in reversed(range(rounds)):
        polynomial = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        polynomial.diagonal(0, 1, 2).add_(a)
        mixers = polynomial if mixers is None else polynomial @ mixers
        if left:
            grams = polynomial @ grams @ polynomial.mT
    assert mixers is not None
    return mixers * squared_norms.rsqrt()


class Muon:
    """Turns gradients into Muon's steps, in place. Under ZeRO a rank holds slices of them."""

    def __init__(
        self, momenta: Sequence[tuple[Shard, Tensor]], settings: OptimizerSettings, world: World
    ) -> None:
        self._momenta, self._settings, self._world = momenta, settings, world

    def apply(self, taken: Tensor) -> None:
        """Where `taken` is false the momenta stay as they were. Every rank must call it."""
        decay, held = self._settings.momentum, []
        for shard, momentum in self._momenta:
            gradient = shard.gradient()
            moved = gradient.add(momentum, alpha=decay)
            torch.where(taken, moved, momentum, out=momentum)
            whole = shard.assemble(gradient.add_(moved, alpha=decay), self._world)
            if gradient.numel():
                held.append((shard, gradient, whole))
        matrices = [_as_matrix(whole) for _, _, whole in held]
        updates = orthogonalised(matrices, self._settings.newton_schulz_steps)
        for (shard, gradient, whole), update in zip(held, updates, strict=True):
            scale = ADAMW_RMS * math.sqrt(max(update.shape))
            torch.mul(shard.share_of(_shaped_like(whole, update)), scale, out=gradient)


def _as_matrix(weights: Tensor) -> Tensor:
    """A row for each filter. The columns' order changes nothing, so it is the one in memory."""
    return (weights if weights.is_contiguous() else weights.movedim(1, -1)).flatten(1)


def _shaped_like(weights: Tensor, matrix: Tensor) -> Tensor:
    if weights.is_contiguous():
        return matrix.view(weights.shape)
    return matrix.view(weights.movedim(1, -1).shape).movedim(-1, 1)


class SgdAndAdamW(Optimizer):
    """One optimiser, as DeepSpeed wants. Plain SGD takes the groups whose steps Muon has made."""

    found_inf: Tensor | None = None

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float]) -> None:
        super().__init__(groups, {})
        self._members: dict[bool, Optimizer] = {}
        for by_muon in {group["by_muon"] for group in self.param_groups}:
            own = self._groups(by_muon)
            member = SGD(own, fused=True) if by_muon else AdamW(own, betas=betas, fused=True)
            self._members[by_muon] = member

    def _groups(self, by_muon: bool) -> list[dict[str, Any]]:
        return [group for group in self.param_groups if group["by_muon"] == by_muon]

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for by_muon, member in self._members.items():
            # DeepSpeed shows one group at a time, and puts its own tensors into them.
            shared = {"param_groups": self._groups(by_muon), "state": self.state}
            vars(member).update(shared, found_inf=self.found_inf)
            member.step()
