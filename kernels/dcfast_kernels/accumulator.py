"""The correlation over a whole data set, from one batch at a time."""

import torch
import torch.distributed as dist
from torch import Tensor

from dcfast_kernels import checks, reference
from dcfast_kernels.backends import Backend, check_backend, steps_for
from dcfast_kernels.precision import without_autocast
from dcfast_kernels.ranks import Group, gather


class CorrelationAccumulator:
    """Gives what `reference.correlation` would on all the rows, in memory that stays at d×d.

    Batches are centred on their own means and merged by Chan's pairwise rule, so large means cost
    no accuracy. The state lives on the first batch's device. `backend="reference"` keeps every
    row instead, and applies the formula in float64 at the end.
    """

    def __init__(self, dim: int, *, eps: float = 1e-5, backend: Backend = "auto") -> None:
        if dim < 1:
            raise ValueError(f"dim must be at least 1, not {dim}")
        checks.check_not_negative(eps=eps)
        check_backend(backend)
        self.dim = dim
        self.eps = eps
        self.backend = backend
        self.count = 0
        self._views = 0
        self._kept: list[Tensor] = []
        self._moments = self._comoment = torch.empty(0)

    @torch.no_grad()
    def update(self, z1: Tensor, z2: Tensor | None = None) -> None:
        """Add a batch of any number of rows. Without `z2`, this is the auto-correlation."""
        z1, z2 = checks.checked_views(z1, z2)
        if z1.shape[1] != self.dim:
            raise ValueError(f"z1 has width {z1.shape[1]} but the accumulator's dim is {self.dim}")
        views = [z1] if z2 is None else [z1, z2]
        if not self._views:
            self._views = len(views)
            self._moments, self._comoment = self._zeros(len(views), z1.device)
        if len(views) != self._views:
            raise ValueError("z2 must be given in every update or in none")
        checks.check_same_device("the first batch", self._moments, "z1", z1)
        if len(z1) == 0:
            return

        with without_autocast(z1):
            if self.backend == "reference":
                self._kept.append(torch.stack(views).double())
            else:
                steps = steps_for(self.backend, z1.device, z1.dtype)
                values = steps.center_and_merge(z1, z2, self.count, self._moments).float()
                steps.add_product(self._comoment, values[0].T, values[-1], 1.0)
        self.count += len(z1)

    @torch.no_grad()
    def compute(self, group: Group = None) -> Tensor:
        """The d×d fp32 correlation of the rows so far, or of all ranks' rows with `group`."""
        if self._kept and group is None:
            checks.check_enough_rows(self.count, "the accumulator")
            rows = torch.cat(self._kept, dim=1)
            return reference.correlation(rows[0], rows[-1], self.eps).float()
        count, moments, comoment = self._totals(group)
        scale = (moments[1] + count * self.eps).rsqrt().float()
        return (comoment * scale[0, :, None]).mul_(scale[-1])

    @torch.no_grad()
    def mean_and_covariance(self, group: Group = None) -> tuple[Tensor, Tensor]:
        """The first view's float64 mean, and the d×d fp32 covariance, divided by the row count."""
        count, moments, comoment = self._totals(group)
        return moments[0, 0].clone(), comoment / count

    def _totals(self, group: Group) -> tuple[int, Tensor, Tensor]:
        count, moments, comoment = self.count, self._moments, self._comoment
        if self._kept:
            rows = torch.cat(self._kept, dim=1)
            centered = rows - rows.mean(1, keepdim=True)
            moments = torch.stack([rows.mean(1), centered.square().sum(1)])
            comoment = (centered[0].T @ centered[-1]).float()
        if group is not None:
            count, moments, comoment = self._merged(moments, comoment, group)
        checks.check_enough_rows(count, "the accumulator")
        return count, moments, comoment

    def _zeros(self, views: int, device: torch.device) -> tuple[Tensor, Tensor]:
        moments = torch.zeros(2, views, self.dim, dtype=torch.float64, device=device)
        return moments, moments.new_zeros(self.dim, self.dim, dtype=torch.float32)

    def _merged(
        self, moments: Tensor, comoment: Tensor, group: "dist.ProcessGroup"
    ) -> tuple[int, Tensor, Tensor]:
        device = moments.device if self._views else _device_of(group)
        header = torch.tensor([self.count, self.dim, self._views], device=device)
        counts, dims, views = torch.stack(gather(header, group)).T.tolist()
        if len(set(dims)) > 1 or len(set(views) - {0}) > 1:
            raise ValueError("the ranks of the group disagree on dim, or on whether z2 is given")
        count = sum(counts)
        checks.check_enough_rows(count, "the accumulator, joined over the group,")
        if not self._views:
            moments, comoment = self._zeros(max(views), device)

        mean = moments[0] * (self.count / count)
        dist.all_reduce(mean, group=group)
        move = moments[0] - mean
        squares = moments[1] + self.count * move.square()
        comoment = comoment.clone().addr_(move[0].float(), move[-1].float(), alpha=self.count)
        dist.all_reduce(squares, group=group)
        dist.all_reduce(comoment, group=group)
        return count, torch.stack([mean, squares]), comoment


def _device_of(group: "dist.ProcessGroup") -> torch.device:
    """Where a rank that has seen no batch takes part in the collectives."""
    if "nccl" in dist.get_backend(group):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
