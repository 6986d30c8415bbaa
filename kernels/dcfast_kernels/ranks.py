"""Join the rows of several ranks into one batch.

Each rank receives all the rows, so the statistics are those of one process, and then does the
matrix products of its own rows only. Nothing of size d×d is sent.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from dcfast_kernels.checks import FLOAT_DTYPES, check_enough_rows

Group: TypeAlias = "dist.ProcessGroup | None"
RowCounts: TypeAlias = Sequence[int] | None


class JoinedBatch(NamedTuple):
    """The rows of every rank in `group`, of which this rank supplied those in `own`."""

    z1: Tensor
    z2: Tensor | None
    own: slice
    group: Group

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()

    def own_rows(self, views: Tensor) -> Tensor:
        """This rank's part of a (views, rows, width) tensor."""
        return views if self.group is None else views[:, self.own]

    def add_up(self, term: Tensor, dots: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Sum a partial loss term and (views, parts, width) column sums over ranks, at one go."""
        if self.group is None:
            return term, dots
        packed = term.sum().view(1)
        if dots is not None:
            packed = torch.cat([packed, dots.sum(1).flatten()])
        dist.all_reduce(packed, group=self.group)
        return packed[:1], None if dots is None else packed[1:].view(len(dots), 1, -1)


def join(
    z1: Tensor, z2: Tensor | None, group: Group, with_gradient: bool, counts: RowCounts = None
) -> JoinedBatch:
    if group is None:
        return JoinedBatch(z1, z2, slice(0, z1.shape[0]), None)
    views = [z1] if z2 is None else [z1, z2]
    counts = counts or _row_counts(views, group, with_gradient)
    check_enough_rows(sum(counts), "z1, joined over the group,")

    padded = z1.new_zeros(len(views), max(counts), z1.shape[1])
    for slot, view in zip(padded, views, strict=True):
        slot[: len(view)] = view.detach()
    shares = gather(padded, group)
    joined = torch.cat([share[:, :n] for share, n in zip(shares, counts, strict=True)], dim=1)
    start = sum(counts[: group.rank()])
    own = slice(start, start + len(z1))
    return JoinedBatch(joined[0], None if z2 is None else joined[1], own, group)


def join_for_autograd(
    z1: Tensor, z2: Tensor | None, group: Group, counts: RowCounts
) -> tuple[Tensor, Tensor | None]:
    """The joined views, with this rank's rows still in the graph at world-size weight."""
    if group is None:
        return z1, z2
    batch = join(z1, z2, group, with_gradient=False, counts=counts)

    def attach(joined: Tensor, z: Tensor) -> Tensor:
        own = z.detach() + batch.ranks * (z - z.detach())
        return torch.cat([joined[: batch.own.start], own, joined[batch.own.stop :]])

    return attach(batch.z1, z1), None if batch.z2 is None or z2 is None else attach(batch.z2, z2)


def gather(tensor: Tensor, group: "dist.ProcessGroup") -> list[Tensor]:
    shares = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(shares, tensor, group=group)
    return shares


def _row_counts(views: list[Tensor], group: "dist.ProcessGroup", with_gradient: bool) -> list[int]:
    """Every rank's row count. Ranks that differ in anything else would hang or mix up bytes."""
    z1 = views[0]
    agreed = {
        "the width of z1": z1.shape[1],
        "the dtype of z1": FLOAT_DTYPES.index(z1.dtype),
        "whether z2 is given": len(views),
        "whether z1 or z2 needs a gradient": int(with_gradient),
    }
    header = torch.tensor([len(z1), *agreed.values()], device=z1.device)
    counts, *columns = torch.stack(gather(header, group)).T.tolist()
    for subject, values in zip(agreed, columns, strict=True):
        if len(set(values)) > 1:
            raise ValueError(f"the ranks of the group disagree on {subject}")
    return counts
