"""Workers that decode and crop into memory that the trainer shares."""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from dcfast_kernels.augment import Size, sides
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
        sizes: Sequence[Size],
        rows: int,
        workers: int,
        spare: int = 0,
    ) -> None:
        self._split = split
        self._slots = slots = [
            [_shared_crops(rows, size, split) for size in sizes] for _ in range(SLOTS)
        ]
        for slot in slots if spare else ():
            slot.append(shared_zeros((rows, spare), np.uint8))

        def work(slot: int, start: int, indices: Indices, *context: Any) -> Any:
            crops = [view[start : start + len(indices)] for view in slots[slot]]
            return fill(crops, indices, *context)

        self._workers = Workers(work, min(workers, rows))
        self.kill, self.close = self._workers.kill, self._workers.close

    def run(
        self, batches: Iterable[Indices], *context: Any
    ) -> Iterator[tuple[Indices, list[Tensor]]]:
        """Yield the rows' integers and crops. The crops last until the next are asked for."""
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


def shared_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
    """Zeros that forked workers share. A container's small /dev/shm does not limit them."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize))
    return torch.from_numpy(np.frombuffer(memory, dtype, count).reshape(shape))


def _shared_crops(rows: int, size: Size, split: Split) -> Tensor:
    crops = shared_zeros((rows, *sides(size), split.channels), split.format.dtype)
    return crops.permute(0, 3, 1, 2)
