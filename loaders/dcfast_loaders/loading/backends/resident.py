"""The whole split lives on the device, as uint8 or, where it keeps its depth, as float32."""

from collections.abc import Generator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dcfast_loaders.dataset import memory
from dcfast_loaders.loading.feeder import to_device
from dcfast_loaders.loading.loader import Loader, LoaderSpec, RawBatch
from dcfast_loaders.loading.order import read_or_replace
from dcfast_loaders.system.errors import BadImageError, DataError
from dcfast_loaders.system.memory import free_memory


class ResidentLoader(Loader):
    name = "resident"

    def __init__(self, job: LoaderSpec) -> None:
        super().__init__(job)
        _check_room(job)
        found = memory.load(job.split, np.arange(len(job.split)), job.workers)
        images = [job.reduction.apply(image) for image in found.values()]
        self._places = np.full(len(job.split), -1)
        self._places[list(found)] = np.arange(len(found))
        self._extents = np.array([image.shape[:2] for image in images])
        for number, view in enumerate(job.views):
            if np.array_equal(view.frames(self._extents), self._extents):
                self._paddings[number] = None  # No image needs it, and it takes a slower path.
        self._images: Tensor | list[Tensor]
        if (self._extents == self._extents[0]).all():
            self._images = memory.as_tensor(np.stack(images)).contiguous().to(job.device)
        else:
            self._images = [memory.as_tensor(image).to(job.device) for image in images]

    def _load(self, epoch: int, steps: NDArray[np.int64]) -> Generator[RawBatch, None, None]:
        job = self.job
        for asked in steps:
            indices = asked.copy()
            for row in np.flatnonzero(self._places[asked] < 0):
                indices[row], _ = read_or_replace(
                    self._require, asked[row], len(job.split), job.seed, epoch, {}
                )
            places = self._places[indices]
            boxes = job.boxes(epoch, asked, self._extents[places])
            yield RawBatch(indices, [self._gather(places)] * len(job.views), boxes)

    def _require(self, index: int) -> None:
        if self._places[index] < 0:
            raise BadImageError(f"Cannot read {self.job.split.names[index]}.")

    def _gather(self, places: NDArray[np.int64]) -> Tensor | list[Tensor]:
        if isinstance(self._images, list):
            return [self._images[place] for place in places]
        return self._images.index_select(0, to_device(torch.from_numpy(places), self.job.device))


def _check_room(job: LoaderSpec) -> None:
    pixel_bytes = job.split.channels * job.split.format.dtype.itemsize
    needed = pixel_bytes * memory.mean_pixels(job.split) * len(job.split)
    # The host holds the decoded images, their stack and its transpose at once.
    room = free_memory() / 3
    if job.device.type == "cuda":
        room = min(room, free_memory(job.device))
    if needed > room:
        raise DataError(
            f"The images in {job.split.path} take about {needed / 1e9:.1f} GB decoded, and the "
            f"resident loader has room for {room / 1e9:.1f} GB. Set data.loader to folder."
        )
