"""Worker processes decode each image once and cut every view's crop from it."""

from collections.abc import Generator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dcfast_kernels.augment import resized_crop
from dcfast_loaders.loader import Loader, LoaderSpec, RawBatch, to_device
from dcfast_loaders.order import read_or_replace
from dcfast_loaders.workers import CropPool

# Boxes are drawn for several images at once, since one draw costs as much as a small decode.
GROUP_PIXELS = 2**20


class FolderLoader(Loader):
    name = "folder"

    def __init__(self, job: LoaderSpec) -> None:
        super().__init__(job)
        self._pool = CropPool(job.split, partial(fill, job), job.sizes, job.rows, job.workers)

    def _load(self, epoch: int, steps: NDArray[np.int64]) -> Generator[RawBatch, None, None]:
        for indices, crops in self._pool.run(steps, epoch):
            yield RawBatch(indices, [to_device(view, self.job.device) for view in crops])

    def close(self) -> None:
        super().close()
        self._pool.close()


def crop_alone(job: LoaderSpec, asked: int, epoch: int) -> tuple[int, list[Tensor]]:
    """Crop, in this process, a sample that DALI or FFCV could not: (1, size, size, 3) a view."""
    crops = [torch.empty(1, size, size, 3, dtype=torch.uint8) for size in job.sizes]
    (index,), faults = fill(job, [c.permute(0, 3, 1, 2) for c in crops], np.array([asked]), epoch)
    job.split.report(faults)
    return index, crops


def fill(
    job: LoaderSpec, crops: list[Tensor], asked: NDArray[np.int64], epoch: int
) -> tuple[list[int], dict[int, str]]:
    """Write the crops of each view. Return the index read for each row, and the bad samples."""
    read: list[int] = []
    faults: dict[int, str] = {}
    while (start := len(read)) < len(asked):
        images, pixels = [], 0
        while len(read) < len(asked) and pixels < GROUP_PIXELS:
            index, image = read_or_replace(
                job.split.read, int(asked[len(read)]), len(job.split), job.seed, epoch, faults
            )
            read.append(index)
            images.append(image)
            pixels += image[0].numel()
        boxes = job.boxes(epoch, asked[start : len(read)], [image.shape[1:] for image in images])
        for spec, view, view_boxes in zip(job.views, crops, boxes.tolist(), strict=True):
            for row, (image, box) in enumerate(zip(images, view_boxes, strict=True), start):
                view[row] = resized_crop(image, box, spec.size, spec.interpolation)
    return read, faults
