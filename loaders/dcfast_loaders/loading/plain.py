"""The one way from an image to a network's input, and unaugmented batches made by it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from dcfast_kernels.augment import (
    Interpolation,
    Size,
    ViewParams,
    augment,
    fill_values,
    resized_crop,
    sides,
)
from dcfast_loaders.dataset import memory
from dcfast_loaders.dataset.split import Split
from dcfast_loaders.images.reduction import Reduction
from dcfast_loaders.loading.crop_pool import CropPool, Indices
from dcfast_loaders.loading.feeder import to_device
from dcfast_loaders.loading.loader import Batch
from dcfast_loaders.loading.views import Fit
from dcfast_loaders.system.errors import BadImageError
from dcfast_loaders.system.workers import default_workers

# Enlarging the whole of an image that is thinner than this could take gigabytes.
SLIVER_ASPECT = 16


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How an image of any size becomes a network's input."""

    size: Size
    """One side, or a height and a width."""
    fit: Fit = "crop"
    """`squash` resizes each side on its own. `pad` keeps the image's shape, and centres it on the
    colour `mean`. `crop` keeps its shape too, and cuts off what does not fit."""
    crop_fraction: float = 1.0
    """`crop` resizes the image to cover `size / crop_fraction` first. The others ignore it."""
    trim: float = 1.0
    """The same for `squash` and `pad`, which then lose an edge, as some of timm's models expect."""
    interpolation: Interpolation = "bicubic"
    mean: Sequence[float]
    std: Sequence[float]
    reduce_large: bool = True
    """Without it, large images are decoded whole."""

    def __post_init__(self) -> None:
        if self.fit not in get_args(Fit):
            raise ValueError(f"fit must be squash, pad or crop, not {self.fit!r}")
        if not 0 < self.crop_fraction <= 1:
            raise ValueError(
                f"crop_fraction must be above 0 and at most 1, not {self.crop_fraction}"
            )

    def __call__(self, split: Split, index: int) -> Tensor:
        """One sample, as a float32 tensor (channels, height, width)."""
        return self.normalised(self.pixels(split, index)[None])[0]

    def pixels(self, split: Split, index: int) -> Tensor:
        """One sample at `size`, still in the type of its format."""
        return self.fitted(split.read(index, self.reduction))

    @property
    def reduction(self) -> Reduction | None:
        """With twice the pixels each way, the bicubic filter hides how they were reduced."""
        return Reduction(short_side=2 * max(self._covered)) if self.reduce_large else None

    @property
    def untouched(self) -> tuple[int, int] | None:
        """The height and width, if any, of the images that `fitted` leaves as they are."""
        return self._covered if self._covered == sides(self.size) else None

    def fitted(self, image: Tensor) -> Tensor:
        """A uint8 or float32 image (channels, height, width), at `size`."""
        if self.fit == "squash":
            covering = _resized(image, self._covered, self.interpolation)
        else:
            covering = self._padded(image) if self.fit == "pad" else self._covering(image)
        return _centre(covering, *sides(self.size))

    def normalised(self, images: Tensor) -> Tensor:
        """A batch of fitted images. torch does it, so no evaluation depends on Triton."""
        neutral = ViewParams.neutral(len(images))
        return augment(
            images, neutral, size=self.size, mean=self.mean, std=self.std, backend="torch"
        )

    @property
    def _covered(self) -> tuple[int, int]:
        """The height and width that the resized image fills, before any of it is cut off."""
        height, width = sides(self.size)
        share = self.crop_fraction if self.fit == "crop" else self.trim
        # Exports state this to timm, which rounds a rectangle's sides down.
        whole = round if height == width else math.floor
        return whole(height / share), whole(width / share)

    def _padded(self, image: Tensor) -> Tensor:
        """As timm's crop mode "border"."""
        height, width = self._covered
        scale = max(image.shape[1] / height, image.shape[2] / width)
        tall, wide = (max(1, round(side / scale)) for side in image.shape[1:])
        fill = fill_values(self.mean, deep=image.is_floating_point())
        canvas = torch.tensor(fill).to(image).repeat(height, width, 1).permute(2, 0, 1)
        top, left = (height - tall) // 2, (width - wide) // 2
        resized = _resized(image, (tall, wide), self.interpolation)
        canvas[:, top : top + tall, left : left + wide] = resized
        return canvas

    def _covering(self, image: Tensor) -> Tensor:
        """As timm's crop mode "center", which for a square is torchvision's."""
        height, width = self._covered
        # The crop would drop a sliver's ends anyway, so they are not resized.
        image = _centre(
            image,
            min(image.shape[1], SLIVER_ASPECT * -(-image.shape[2] * height // width)),
            min(image.shape[2], SLIVER_ASPECT * -(-image.shape[1] * width // height)),
        )
        tall, wide = image.shape[1:]
        if height == width:
            covering = height * tall // min(tall, wide), width * wide // min(tall, wide)
        else:
            scale = min(tall / height, wide / width)
            covering = round(tall / scale), round(wide / scale)
        return _resized(image, covering, self.interpolation)


def plain_batches(
    split: Split,
    *,
    size: Size,
    fit: Fit = "crop",
    crop_fraction: float = 1.0,
    trim: float = 1.0,
    interpolation: Interpolation = "bicubic",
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

    Each is what the `Preprocessing` with these arguments gives. `batch_size` is this rank's own.
    With `keep`, a small split stays decoded for the next pass.
    """
    preprocessing = Preprocessing(
        size=size,
        fit=fit,
        crop_fraction=crop_fraction,
        trim=trim,
        interpolation=interpolation,
        mean=mean,
        std=std,
        reduce_large=reduce_large,
    )
    share = np.arange(rank, len(split), world_size)
    batches = [share[start : start + batch_size] for start in range(0, len(share), batch_size)]
    if not batches:
        return
    workers = default_workers() if workers is None else workers
    kept = memory.load(split, share, workers) if keep and memory.is_small(split) else {}
    reduction, untouched = preprocessing.reduction, preprocessing.untouched

    def fill(crops: list[Tensor], asked: Indices) -> tuple[list[int], dict[int, str]]:
        # A tiny image takes less time to decode than to pass through a few of torch's operators.
        faults, places = {}, crops[0].permute(0, 2, 3, 1).numpy()
        for place, index in enumerate(asked.tolist()):
            try:
                pixels = kept[index] if index in kept else split.pixels(index, reduction)
                if pixels.shape[:2] == untouched:
                    places[place] = pixels
                else:
                    crops[0][place] = preprocessing.fitted(memory.as_tensor(pixels))
            except BadImageError as error:
                faults[index] = str(error)
        return [-1 if index in faults else index for index in asked.tolist()], faults

    with closing(CropPool(split, fill, [size], len(batches[0]), 0 if kept else workers)) as pool:
        for indices, (crops,) in pool.run(batches):
            if not (found := indices >= 0).any():
                continue
            crops = crops if found.all() else crops[torch.from_numpy(found)]
            view = preprocessing.normalised(to_device(crops, torch.device(device)))
            yield Batch.of(split, indices[found], [view])


def _resized(image: Tensor, size: tuple[int, int], interpolation: Interpolation) -> Tensor:
    height, width = image.shape[1:]
    if (height, width) == size:
        return image
    # torch resizes the width first, so a tall sliver is shortened before it is widened.
    if height > max(size[0], SLIVER_ASPECT * width) and width < size[1]:
        image = _resized(image, (size[0], width), interpolation)
    return resized_crop(image, (0, 0, *image.shape[1:]), size, interpolation)


def _centre(image: Tensor, height: int, width: int) -> Tensor:
    top, left = round((image.shape[1] - height) / 2), round((image.shape[2] - width) / 2)
    return image[:, top : top + height, left : left + width]
