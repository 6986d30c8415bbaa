"""The constant matrix E that the coloring loss pulls a correlation towards."""

import copy
import math
import os
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from dcfast_kernels import target_file
from dcfast_kernels.checks import check_alike, check_matrix
from dcfast_kernels.precision import sum_dtype, without_autocast

Provenance = dict[str, Any]


def check_square(name: str, matrix: Tensor) -> None:
    check_matrix(name, matrix)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} must be square, but its shape is {tuple(matrix.shape)}")


class ColoringTarget:
    """A d×d target, dense or as the factors of u @ v.T, with its squared norm worked out once.

    `provenance` is any JSON-able record of what made it. `truncation_error` is ‖E − E′‖ / ‖E‖ for
    a target E′ that `truncated` made from E, and 0 otherwise.
    """

    def __init__(self, matrix: Tensor, *, provenance: Provenance | None = None) -> None:
        check_square("matrix", matrix)
        self._hold({"matrix": matrix}, provenance)

    @classmethod
    def from_factors(cls, u: Tensor, v: Tensor, *, provenance: Provenance | None = None) -> Self:
        """The target u @ v.T, for `u` and `v` of shape (d, rank)."""
        check_matrix("u", u)
        check_matrix("v", v)
        check_alike("u", u, "v", v)
        target = cls.__new__(cls)
        target._hold({"u": u, "v": v}, provenance)
        return target

    def _hold(self, tensors: dict[str, Tensor], provenance: Provenance | None) -> None:
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise ValueError(f"{name} holds values that are not finite")
        # Copies, so that a later write to the caller's tensor cannot leave the norm stale.
        self._tensors = {
            name: tensor.detach().to(sum_dtype(tensor), copy=True).contiguous()
            for name, tensor in tensors.items()
        }
        parts = [tensor.double() for tensor in self._tensors.values()]
        first, second = [part.T @ part for part in parts] if len(parts) == 2 else parts * 2
        self._squared_norm = torch.dot(first.flatten(), second.flatten())
        self.provenance = target_file.as_stored(provenance or {})
        self.truncation_error = 0.0

    @property
    def operands(self) -> tuple[Tensor, Tensor | None, Tensor]:
        """(u, v, ‖E‖²) for a factored target, and (E, None, ‖E‖²) for a dense one."""
        held = self._tensors
        return held["u" if "u" in held else "matrix"], held.get("v"), self._squared_norm

    @property
    def dim(self) -> int:
        return self.operands[0].shape[0]

    @property
    def rank(self) -> int | None:
        """The number of columns in each factor, or None for a dense target."""
        v = self.operands[1]
        return None if v is None else v.shape[1]

    @property
    def device(self) -> torch.device:
        return self._squared_norm.device

    def dense(self) -> Tensor:
        """E as a new d×d tensor."""
        u, v, _ = self.operands
        with without_autocast(u):
            return u.clone() if v is None else u @ v.to(u.dtype).T

    def to(self, device: torch.device | str | int) -> Self:
        device = torch.device(device)
        moved = copy.copy(self)
        moved._tensors = {name: tensor.to(device) for name, tensor in self._tensors.items()}
        moved._squared_norm = self._squared_norm.to(device)
        return moved

    def truncated(self, rank: int) -> Self:
        """The nearest target of the given rank, as factors. It is a different objective."""
        if not 1 <= rank <= self.dim:
            raise ValueError(f"rank must be between 1 and {self.dim}, not {rank}")
        left, spectrum, right = torch.linalg.svd(self.dense())
        root = spectrum[:rank].sqrt()
        target = self.from_factors(
            left[:, :rank] * root, right[:rank].T * root, provenance=self.provenance
        )
        energy = spectrum.double().square()
        lost = float(energy[rank:].sum() / energy.sum()) if energy.any() else 0.0
        # What an earlier truncation dropped is orthogonal to what this one drops.
        earlier = self.truncation_error**2
        target.truncation_error = math.sqrt(earlier + (1 - earlier) * lost)
        return target

    def save(self, path: str | os.PathLike[str]) -> None:
        contents = target_file.Contents(self._tensors, self.provenance, self.truncation_error)
        target_file.write(Path(path), contents)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a target onto the CPU. A file that cannot be used raises ValueError."""
        try:
            tensors, provenance, truncation_error = target_file.read(Path(path))
            build = cls if "matrix" in tensors else cls.from_factors
            target = build(**tensors, provenance=provenance)
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load the coloring target {path}: {error}") from error
        target.truncation_error = truncation_error
        return target

    def __repr__(self) -> str:
        form = "dense" if self.rank is None else f"rank={self.rank}"
        return f"ColoringTarget(dim={self.dim}, {form}, device={self.device})"
