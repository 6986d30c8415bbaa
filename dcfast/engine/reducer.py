"""Sending each slice of the gradient to the rank that owns it, while the backward pass goes on.

DeepSpeed's own overlap drains the GPU around every reduction, and copies each gradient three times.
This uses torch's asynchronous collectives alone, so CPUs and GPUs run the same code. They go on the
default group, as the norms' and the losses' do, and every rank starts them all in one order.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

# With fewer buckets, too little of the traffic overlaps the backward pass.
FEWEST_BUCKETS = 4
BUCKET_VALUES = 32_000_000
# Each of these holds a buffer, so this bounds a rank's memory for other ranks' gradients.
MOST_IN_FLIGHT = 2


class FlatGroup(NamedTuple):
    """Parameters laid end to end, of which each rank owns `slice_size` values."""

    parameters: Sequence[Tensor]
    offsets: Sequence[int]
    slice_size: int


@dataclass(eq=False)
class Bucket:
    """A run of one rank's slice, which is reduced at one go."""

    owner: int
    size: int
    home: Tensor | None
    """On the owner, its place in that slice."""
    pieces: dict[Tensor, tuple[slice, slice]] = field(default_factory=dict)
    """For each parameter, the values that lie in this bucket, and where."""
    missing: set[Tensor] = field(default_factory=set)
    buffer: Tensor | None = None


class GradientReducer:
    """Sums gradients over ranks into `slices`, which has this rank's part of each group."""

    def __init__(
        self, groups: Sequence[FlatGroup], order: Sequence[Tensor], *, overlaps: bool
    ) -> None:
        """`order` is that of the forward pass. Without `overlaps`, buckets go once a pass ends."""
        self._overlaps = overlaps
        self.slices = [group.parameters[0].new_zeros(group.slice_size) for group in groups]
        buckets = [b for pair in zip(groups, self.slices, strict=True) for b in self._cut(*pair)]
        # Every rank sends in this order, whatever order its own gradients come in.
        place = {parameter: number for number, parameter in enumerate(order)}
        self._buckets = sorted(buckets, key=lambda bucket: -min(place[p] for p in bucket.pieces))
        self._buckets_of = {p: [b for b in buckets if p in b.pieces] for p in order}
        self._unsent: deque[Bucket] = deque()
        self._in_flight: deque[tuple[Any, Tensor | None]] = deque()
        self._spares: dict[int, list[Tensor]] = defaultdict(list)
        self._adds = False
        self._hooks = [p.register_post_accumulate_grad_hook(self._take) for p in order]

    def backward(self, outputs: list[Tensor], gradients: list[Tensor], *, sends: bool) -> None:
        """Without `sends`, the gradients add up whole on each rank until a pass that has it."""
        if sends and self._overlaps:
            self._open_buckets()
        torch.autograd.backward(outputs, gradients)
        if sends and not self._overlaps:
            self._open_buckets()
        while self._unsent:  # What this pass did not use has an earlier gradient, or zero.
            parameter = next(iter(self._unsent[0].missing))
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            self._take(parameter)
        while self._in_flight:
            self._finish_oldest()
        self._adds |= sends

    def end_step(self) -> None:
        self._adds = False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _open_buckets(self) -> None:
        for bucket in self._buckets:
            bucket.missing = set(bucket.pieces)
            self._unsent.append(bucket)

    def _cut(self, group: FlatGroup, own: Tensor) -> list[Bucket]:
        size, count = group.slice_size, dist.get_world_size()
        parts = max(-(-FEWEST_BUCKETS // count), -(-size // BUCKET_VALUES))
        buckets = []
        for owner in range(count):
            for start, end in pairwise(size * part // parts for part in range(parts + 1)):
                home = own[start:end] if owner == dist.get_rank() else None
                bucket, first = Bucket(owner, end - start, home), owner * size + start
                for parameter, offset in zip(group.parameters, group.offsets, strict=True):
                    low = max(first, offset)
                    high = min(first + bucket.size, offset + parameter.numel())
                    if low < high:
                        source = slice(low - offset, high - offset)
                        place = slice(low - first, high - first)
                        bucket.pieces[parameter] = source, place
                if bucket.pieces:
                    buckets.append(bucket)
        return buckets

    def _take(self, parameter: Tensor) -> None:
        if not self._unsent or parameter.grad is None:
            return
        gradient, parameter.grad = parameter.grad.reshape(-1), None
        for bucket in self._buckets_of[parameter]:
            bucket.missing.remove(parameter)
            source, place = bucket.pieces[parameter]
            if bucket.buffer is None:
                bucket.buffer = (
                    self._spare(bucket.size, gradient) if bucket.home is None else bucket.home
                )
            if bucket.home is not None and self._adds:
                bucket.buffer[place] += gradient[source]
            else:
                bucket.buffer[place] = gradient[source]
        while self._unsent and not self._unsent[0].missing:
            self._send(self._unsent.popleft())

    def _send(self, bucket: Bucket) -> None:
        buffer, bucket.buffer = bucket.buffer, None
        assert buffer is not None
        work = dist.reduce(buffer, bucket.owner, async_op=True)
        self._in_flight.append((work, buffer if bucket.home is None else None))

    def _spare(self, size: int, like: Tensor) -> Tensor:
        while sum(buffer is not None for _, buffer in self._in_flight) >= MOST_IN_FLIGHT:
            self._finish_oldest()
        spares = self._spares[size]
        return spares.pop() if spares else like.new_zeros(size)

    def _finish_oldest(self) -> None:
        work, buffer = self._in_flight.popleft()
        work.wait()  # Under NCCL this orders the streams, and the host goes on.
        if buffer is not None:
            self._spares[len(buffer)].append(buffer)
