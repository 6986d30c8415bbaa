"""Worker processes decode each image once and cut every view's crop from it."""

from collections.abc import Generator
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dcfast_kernels.augment import resized_crop
from dcfast_loaders.batch import to_device
from dcfast_loaders.crop_pool import CropPool
from dcfast_loaders.loader import Job, Loaded, Loader
from dcfast_loaders.order import read_or_replace

# Boxes are drawn for several images at once, since one draw costs as much as a small decode.
GROUP_PIXELS = 2**20


class FolderLoader(Loader):
    name = "folder"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        sizes = [view.size for view in job.views]
        self._pool = CropPool(job.split, partial(_fill, job), sizes, job.rows, job.workers)

    def _load(self, epoch: int, steps: NDArray[np.int64]) -> Generator[Loaded, None, None]:
        for indices, crops in self._pool.run(steps, epoch):
            yield Loaded(indices, [to_device(view, self.job.device) for view in crops])

    def close(self) -> None:
        super().close()
        self._pool.close()


def _fill(
    job: Job, crops: list[Tensor], asked: NDArray[np.int64], epoch: int
) -> tuple[list[int], dict[int, str]]:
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
