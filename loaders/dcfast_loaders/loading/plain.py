"""Unaugmented batches, for evaluation and embedding."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dcfast_kernels.augment import ViewParams, augment, resized_crop
from dcfast_loaders.dataset import memory
from dcfast_loaders.dataset.split import Split
from dcfast_loaders.images.reduction import Reduction
from dcfast_loaders.loading.crop_pool import CropPool, Indices
from dcfast_loaders.loading.feeder import to_device
from dcfast_loaders.loading.loader import Batch
from dcfast_loaders.system.errors import BadImageError
from dcfast_loaders.system.workers import default_workers

# A sliver's ends are cut off before it is enlarged: its centre stays, and memory is saved.
MAX_ASPECT = 16


def plain_batches(
    split: Split,
    *,
    size: int,
    crop_fraction: float = 1.0,
    batch_size: int,
    mean: Sequence[float],
    std: Sequence[float],
    device: torch.device | str,
    rank: int = 0,
    world_size: int = 1,
    workers: int | None = None,
    keep: bool = True,
    reduce_large: bool = True,
) -> Iterator[Batch]:
    """Yield samples `rank::world_size` once each, in order, without the bad ones.

    The short side is resized to `size / crop_fraction` (bicubic) and the centre is cropped.
    `batch_size` is this rank's own. With `keep`, a small split stays decoded for the next pass.
    Without `reduce_large`, large images are decoded whole.
    """
    if not 0 < crop_fraction <= 1:
        raise ValueError(f"crop_fraction must be above 0 and at most 1, not {crop_fraction}")
    share = np.arange(rank, len(split), world_size)
    batches = [share[start : start + batch_size] for start in range(0, len(share), batch_size)]
    if not batches:
        return
    workers = default_workers() if workers is None else workers
    kept = memory.load(split, share, workers) if keep and memory.is_small(split) else {}
    short_side = round(size / crop_fraction)
    # With twice the pixels each way, the bicubic filter hides how they were reduced.
    reduction = Reduction(short_side=2 * short_side) if reduce_large else None
    read = partial(split.read, reduction=reduction)

    def fill(crops: list[Tensor], asked: Indices) -> tuple[list[int], dict[int, str]]:
        faults = {}
        for crop, index in zip(crops[0], asked.tolist(), strict=True):
            try:
                image = memory.as_tensor(kept[index]) if index in kept else read(index)
                crop.copy_(centre_crop(image, size, short_side))
            except BadImageError as error:
                faults[index] = str(error)
        return [-1 if index in faults else index for index in asked.tolist()], faults

    with closing(CropPool(split, fill, [size], len(batches[0]), 0 if kept else workers)) as pool:
        for indices, (crops,) in pool.run(batches):
            if not (found := indices >= 0).any():
                continue
            crops = crops if found.all() else crops[torch.from_numpy(found)]
            crops = to_device(crops, torch.device(device))
            # Only normalising is left to do, so no evaluation depends on Triton.
            neutral = ViewParams.neutral(len(crops))
            view = augment(crops, neutral, size=size, mean=mean, std=std, backend="torch")
            yield Batch.of(split, indices[found], [view])


def centre_crop(image: Tensor, size: int, short_side: int) -> Tensor:
    """torchvision's Resize(short_side) and CenterCrop(size), on a uint8 image (channels, h, w)."""
    if image.shape[1:] == (size, size) and short_side == size:
        return image
    short = min(image.shape[1:])
    height, width = (min(side, MAX_ASPECT * short) for side in image.shape[1:])
    box = (*_centred(image, height, width), height, width)
    resized = (short_side * height // short, short_side * width // short)
    image = resized_crop(image, box, resized, "bicubic")
    top, left = _centred(image, size, size)
    return image[:, top : top + size, left : left + size]


def _centred(image: Tensor, height: int, width: int) -> tuple[int, int]:
    return round((image.shape[1] - height) / 2), round((image.shape[2] - width) / 2)
