"""The constant matrix E that the coloring loss pulls a correlation towards."""

import copy
import math
import os
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from dcfast_kernels import target_file
from dcfast_kernels.algorithms import largest_useful_rank
from dcfast_kernels.checks import check_alike, check_matrix, check_not_negative
from dcfast_kernels.precision import squares_by_row, sum_dtype, without_autocast

Provenance = dict[str, Any]

# Tensor cores run at full speed on sizes that are multiples of this.
RANK_STEP = 8
FIRST_SEARCH = 64


def check_square(name: str, matrix: Tensor) -> None:
    check_matrix(name, matrix)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} must be square, but its shape is {tuple(matrix.shape)}")


def _leading_directions(matrix: Tensor, count: int) -> Tensor:
    """Orthonormal columns near the first left singular vectors (Halko et al., 2011).

    `torch.svd_lowrank` would draw from the global generator, which is the caller's.
    """
    basis = torch.randn(len(matrix), count, generator=torch.Generator().manual_seed(0)).to(matrix)
    for operand in (matrix, matrix.T, matrix):
        basis = torch.linalg.qr(operand @ basis).Q
    return basis


class ColoringTarget:
    """A d×d target, dense or as the factors of u @ v.T, with its squared norm worked out once.

    `provenance` is any JSON-able record of what made it. `truncation_error` is ‖E − E′‖ / ‖E‖ for
    a target E′ that `truncated` or `compressed` made from E, and 0 otherwise.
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
        self._copies: dict[torch.dtype, Tensor] = {}
        self.provenance = target_file.as_stored(provenance or {})
        self.truncation_error = 0.0

    @property
    def operands(self) -> tuple[Tensor, Tensor | None, Tensor]:
        """(u, v, ‖E‖²) for a factored target, and (E, None, ‖E‖²) for a dense one."""
        held = self._tensors
        return held["u" if "u" in held else "matrix"], held.get("v"), self._squared_norm

    def _held_in(self, dtype: torch.dtype) -> Tensor:
        """A dense E in `dtype`. It is rounded once, so that a step reads half the bytes."""
        if dtype in self._copies:
            return self._copies[dtype]
        matrix = self._tensors["matrix"].to(dtype)
        # While a CUDA graph is captured nothing runs, so the copy has no values yet.
        if not (matrix.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._copies[dtype] = matrix
        return matrix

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
        moved._copies = {dtype: matrix.to(device) for dtype, matrix in self._copies.items()}
        moved._squared_norm = self._squared_norm.to(device)
        return moved

    def truncated(self, rank: int) -> Self:
        """The nearest target of the given rank, as factors. It is a different objective."""
        if not 1 <= rank <= self.dim:
            raise ValueError(f"rank must be between 1 and {self.dim}, not {rank}")
        left, spectrum, right = torch.linalg.svd(self.dense())
        lost = float(spectrum[rank:].double().square().sum())
        return self._factored(left[:, :rank], spectrum[:rank], right[:rank], lost)

    def compressed(self, rows: int, tolerance: float = 1e-3) -> Self:
        """Factors that lose under `tolerance` of the norm and are faster for a batch of `rows`.

        Where there are none, this returns the target itself.
        """
        check_not_negative(rows=rows, tolerance=tolerance)
        most = largest_useful_rank(rows, self.dim)
        allowed = tolerance**2 * float(self._squared_norm)
        if self.rank is not None or most < RANK_STEP:
            return self
        matrix, size = self.operands[0], 0
        with without_autocast(matrix):
            # A whole SVD takes most of a minute at a width of 4096, so ever more of the leading
            # directions are found, until the last half of them is not needed.
            while size < most:
                size = min(2 * size or FIRST_SEARCH, self.dim)
                basis = _leading_directions(matrix, size)
                core = basis.T @ matrix
                outside = float(squares_by_row(torch.addmm(matrix, basis, core, alpha=-1)).sum())
                if outside >= allowed:
                    continue
                left, spectrum, right = torch.linalg.svd(core, full_matrices=False)
                energy = spectrum.double().square()
                for rank in range(RANK_STEP, 1 + (size // 2 if size < most else most), RANK_STEP):
                    if (lost := outside + float(energy[rank:].sum())) < allowed:
                        left = basis @ left[:, :rank]
                        return self._factored(left, spectrum[:rank], right[:rank], lost)
        return self

    def _factored(self, left: Tensor, spectrum: Tensor, right: Tensor, lost: float) -> Self:
        """The target of these singular vectors and values, which lack `lost` of ‖E‖²."""
        root = spectrum.sqrt()
        target = self.from_factors(left * root, right.T * root, provenance=self.provenance)
        lost = lost and lost / float(self._squared_norm)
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
