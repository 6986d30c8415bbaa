"""Worker processes decode each image once and cut every view's crop from it."""

import logging
import math
from collections.abc import Callable, Generator, Iterable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dcfast_kernels.augment import resized_crop
from dcfast_loaders.dataset import survey
from dcfast_loaders.loading.crop_pool import CropPool, shared_zeros
from dcfast_loaders.loading.feeder import to_device
from dcfast_loaders.loading.loader import Loader, LoaderSpec, RawBatch
from dcfast_loaders.loading.order import read_or_replace
from dcfast_loaders.system.memory import free_memory
from dcfast_loaders.system.workers import ranks_on_node

logger = logging.getLogger(__name__)

# Boxes are drawn for several images at once, since one draw costs as much as a small decode.
GROUP_PIXELS = 2**20


class FolderLoader(Loader):
    name = "folder"
    _pool: CropPool

    def __init__(self, job: LoaderSpec) -> None:
        super().__init__(job)
        read = KeptImages(job).read if survey.mostly_large(job.split, job.reduction) else job.read
        self._pool = CropPool(job.split, partial(fill, job, read), job.sizes, job.rows, job.workers)

    def _load(self, epoch: int, steps: NDArray[np.int64]) -> Generator[RawBatch, None, None]:
        for indices, crops in self._pool.run(steps, epoch):
            yield RawBatch(indices, [to_device(view, self.job.device) for view in crops])


class KeptImages:
    """Large images once they are reduced, in memory that the workers share.

    Most of a JPEG's cost is its entropy coding, which no smaller scale saves. The first images
    each have a place of their own, so no lock is needed, and only what is written takes memory.
    """

    def __init__(self, job: LoaderSpec) -> None:
        self._job, split = job, job.split
        areas = [math.prod(job.reduction.extent(*extent)) for extent in survey.extents(split)]
        place = split.channels * max(areas)
        room = min(job.cache_bytes, free_memory() // 2) // ranks_on_node()
        count = min(len(split), room // (place * split.format.dtype.itemsize))
        self._places = shared_zeros((count, place), split.format.dtype)
        self._extents = shared_zeros((count, 2), np.int32).numpy()
        # A pack holds only 8 bits.
        packing_helps = count < len(split) and not split.format.keeps_depth
        logger.info(
            "The images are large, so they are reduced as they are decoded. Memory keeps %s.%s",
            "them all" if count == len(split) else f"{count:,} of the {len(split):,}",
            " Data from `dcfast pack --max-side` loads faster." if packing_helps else "",
        )

    def read(self, index: int) -> Tensor:
        if index >= len(self._places):
            return self._job.read(index)
        place, extent = self._places[index], self._extents[index]
        if extent.all():
            shape = (*extent.tolist(), self._job.split.channels)
            return place[: math.prod(shape)].view(shape).permute(2, 0, 1)
        image = self._job.read(index)
        if image.numel() <= len(place):
            place[: image.numel()] = image.permute(1, 2, 0).flatten()
            extent[:] = image.shape[1:]  # Last, as another worker may be reading this stand-in.
        return image


def fill(
    job: LoaderSpec,
    read: Callable[[int], Tensor],
    crops: list[Tensor],
    asked: NDArray[np.int64],
    epoch: int,
) -> tuple[list[int], dict[int, str]]:
    """Write the crops of each view. Return the index read for each row, and the bad samples."""
    found: list[int] = []
    faults: dict[int, str] = {}
    while (start := len(found)) < len(asked):
        images, pixels = [], 0
        while len(found) < len(asked) and pixels < GROUP_PIXELS:
            index, image = read_or_replace(
                read, int(asked[len(found)]), len(job.split), job.seed, epoch, faults
            )
            found.append(index)
            images.append(image)
            pixels += image[0].numel()
        boxes = job.boxes(epoch, asked[start : len(found)], [image.shape[1:] for image in images])
        cut_crops(job, [view[start:] for view in crops], images, boxes)
    return found, faults


def cut_crops(
    job: LoaderSpec, crops: list[Tensor], images: Iterable[Tensor], boxes: NDArray[np.int64]
) -> None:
    """Write each view's first rows. An image's views are cut together, while it is in the cache."""
    for row, (image, own) in enumerate(zip(images, boxes.swapaxes(0, 1).tolist(), strict=True)):
        for spec, view, box in zip(job.views, crops, own, strict=True):
            view[row] = resized_crop(image, box, spec.size, spec.interpolation, job.padding(spec))
