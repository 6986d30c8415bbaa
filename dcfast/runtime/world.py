"""The ranks of a job, the collectives that dcfast needs from them, and their shared seeds."""

import hashlib
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")
# 32,768 rows of 512 features are 64 MB on the device.
SUMMED_ROWS = 2**15


@dataclass(frozen=True)
class World:
    """This process's place in its job. The default is one process on the CPU."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 - a device is immutable
    host_group: dist.ProcessGroup | None = None
    """Where ranks agree on numbers without touching the device. On CPUs the default group does."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def group(self) -> dist.ProcessGroup | None:
        """What the losses take as `group`: None where there is no one to talk to."""
        return dist.group.WORLD if self.size > 1 else None

    def row_counts(self, batch_size: int) -> list[int] | None:
        """What the losses take as `row_counts`: each rank's share of a batch."""
        if self.size == 1:
            return None
        return [len(range(rank, batch_size, self.size)) for rank in range(self.size)]

    def barrier(self) -> None:
        if self.size > 1:
            self.all_reduce_max(0)

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks. Its gradient is summed too, which averaging over ranks undoes."""
        return _AllReduceSum.apply(tensor) if self.size > 1 else tensor

    def sum_in_place(self, *tables: Tensor) -> None:
        """For tables on the host, of which each rank has filled in its own rows."""
        for table in tables if self.size > 1 else ():
            for block in table.split(SUMMED_ROWS):
                block.copy_(self.all_reduce_sum(block.to(self.device, torch.float32)))

    def from_main(self, value: Value) -> Value:
        held = [value]
        if self.size > 1:
            dist.broadcast_object_list(held, 0, self.host_group)
        return held[0]

    def mean_of_rows(self, rows: Tensor) -> Tensor:
        """The mean of a value for each sample, over the samples of every rank."""
        total, count = self.all_reduce_sum(torch.stack([rows.sum(), rows.new_full((), len(rows))]))
        return total / count

    def all_gather_batch(self, rows: Tensor, batch_size: int) -> Tensor:
        """Every rank's rows with their gradient, in the order that one process would have them."""
        if self.size == 1:
            return rows
        whole = rows.new_zeros(batch_size, *rows.shape[1:])
        whole[self.rank :: self.size] = rows
        return self.all_reduce_sum(whole)

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """The largest of each number over ranks, which is how they agree on a flag or a step."""
        if self.size == 1:
            return list(numbers)
        agreed = torch.tensor(numbers)
        dist.all_reduce(agreed, dist.ReduceOp.MAX, self.host_group)
        return agreed.tolist()

    def all_gather_rows(self, rows: Tensor) -> Tensor:
        """Every rank's rows, in rank order and without a gradient. Their numbers may differ."""
        if self.size == 1:
            return rows
        counts = self.all_reduce_max(
            *(len(rows) * (rank == self.rank) for rank in range(self.size))
        )
        padded = rows.new_zeros((max(counts), *rows.shape[1:]), device=self.device)
        padded[: len(rows)] = rows.detach()
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        joined = torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
        return joined.to(rows.device)


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AllReduceSum.apply(gradient)


def derive_seed(*parts: int | str) -> int:
    """A seed that is a pure function of where it is used, so no generator is ever saved."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
