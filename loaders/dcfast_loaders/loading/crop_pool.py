"""Workers that decode and crop into memory that the trainer shares."""

import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dcfast_loaders.dataset.split import Split
from dcfast_loaders.system.workers import Workers

Indices = NDArray[np.int64]
Fill = Callable[..., tuple[list[Any], dict[int, str]]]
"""(crops for each view, indices, *context) -> (integers for each row, the bad samples)."""

SLOTS = 3


class CropPool:
    """Workers that decode and crop straight into shared memory, a few batches ahead.

    All workers share each batch, so memory does not grow with their number. With `spare`, the
    crops are followed by a tensor that has so many bytes for each row.
    """

    def __init__(
        self,
        split: Split,
        fill: Fill,
        sizes: Sequence[int],
        rows: int,
        workers: int,
        spare: int = 0,
    ) -> None:
        self._split = split
        self._slots = slots = [
            [_shared_crops(rows, size, split.channels) for size in sizes] for _ in range(SLOTS)
        ]
        for slot in slots if spare else ():
            slot.append(shared_bytes(rows * spare).view(rows, spare))

        def work(slot: int, start: int, indices: Indices, *context: Any) -> Any:
            crops = [view[start : start + len(indices)] for view in slots[slot]]
            return fill(crops, indices, *context)

        self._workers = Workers(work, min(workers, rows))
        self.kill, self.close = self._workers.kill, self._workers.close

    def run(
        self, batches: Iterable[Indices], *context: Any
    ) -> Iterator[tuple[Indices, list[Tensor]]]:
        """Yield the rows' integers and uint8 crops. The crops last until the next are asked for."""
        while self._workers.pending:  # Left by an iterator that was abandoned.
            self._workers.collect()
        upcoming = enumerate(batches)
        step = 0
        while True:
            for number, indices in islice(upcoming, SLOTS - self._workers.pending):
                self._submit(number % SLOTS, indices, context)
            if not self._workers.pending:
                return
            read: list[Any] = []
            for part, faults in self._workers.collect():
                read += part
                self._split.report(faults)
            yield np.array(read, np.int64), [v[: len(read)] for v in self._slots[step % SLOTS]]
            step += 1

    def _submit(self, slot: int, indices: Indices, context: tuple) -> None:
        parts = np.array_split(indices, self._workers.width)
        starts = np.cumsum([0, *map(len, parts)]).tolist()
        self._workers.submit(
            [(slot, start, part, *context) for start, part in zip(starts, parts, strict=False)]
        )


def shared_bytes(count: int) -> Tensor:
    """Zeros that forked workers share. A container's small /dev/shm does not limit them."""
    return torch.frombuffer(mmap.mmap(-1, max(1, count)), dtype=torch.uint8)[:count]


def _shared_crops(rows: int, size: int, channels: int) -> Tensor:
    crops = shared_bytes(rows * size * size * channels).view(rows, size, size, channels)
    return crops.permute(0, 3, 1, 2)
