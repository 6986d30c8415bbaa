"""Reading pictures for a detector, on worker processes."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcfast.config import Config
from dcfast.evaluation.detection.annotations import Pictures
from dcfast.evaluation.detection.coco import decode_masks
from dcfast.runtime.world import World, derive_seed
from dcfast_loaders.errors import BadImageError
from dcfast_loaders.order import epoch_order, read_or_replace
from dcfast_loaders.workers import default_workers, parallel_map

Sample = dict[str, NDArray[Any]]
"""`image`, and the targets by torchvision's names."""


class TrainingBatches:
    def __init__(self, pictures: Pictures, config: Config, world: World) -> None:
        self._pictures, self._config, self._world = pictures, config, world
        self.steps_per_epoch = len(pictures) // config.train.batch_size

    def epoch(self, epoch: int, start_step: int = 0) -> Iterator[list[Sample]]:
        world, size = self._world, self._config.train.batch_size
        order = epoch_order(len(self._pictures), self._config.run.seed, epoch)
        steps = order[: self.steps_per_epoch * size].reshape(-1, size)
        steps = steps[start_step:, world.rank :: world.size]
        # A worker is forked for each epoch, which one of a single step would not repay.
        workers = min(_workers(self._config), steps.shape[1]) if len(steps) > 1 else 0
        per_task = -(-steps.shape[1] // max(1, workers))
        read = partial(self._read, epoch)
        with closing(parallel_map(read, steps.ravel().tolist(), workers, per_task)) as samples:
            while batch := list(islice(samples, steps.shape[1])):
                for _, faults in batch:
                    self._pictures.split.report(faults)
                yield [sample for sample, _ in batch]

    def _read(self, epoch: int, asked: int) -> tuple[Sample, dict[int, str]]:
        pictures, seed = self._pictures, self._config.run.seed
        faults: dict[int, str] = {}
        index, image = read_or_replace(pictures.pixels, asked, len(pictures), seed, epoch, faults)
        picture = pictures.items[index]
        # torchvision keeps class 0 for the background.
        sample: Sample = {"image": image, "boxes": picture.boxes, "labels": picture.labels + 1}
        if picture.masks:
            sample["masks"] = decode_masks(picture)
        if derive_seed(seed, "flip", epoch, asked) % 2:
            sample = mirrored(sample)
        return {**sample, "boxes": sample["boxes"].astype(np.float32)}, faults


def mirrored(sample: Sample) -> Sample:
    left, top, right, bottom = sample["boxes"].T
    width = sample["image"].shape[2]
    maps: Sample = {
        name: sample[name][..., ::-1].copy() for name in ("image", "masks") if name in sample
    }
    return {**sample, **maps, "boxes": np.stack([width - right, top, width - left, bottom], 1)}


def readable_images(
    pictures: Pictures, share: range, config: Config
) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """The pictures at these positions, less those that cannot be read, which are named."""

    def read(index: int) -> NDArray[np.uint8] | str:
        try:
            return pictures.pixels(index)
        except BadImageError as error:
            return str(error)

    # Detecting takes far longer than decoding, so one worker keeps ahead.
    with closing(parallel_map(read, list(share), min(1, _workers(config)), 1)) as images:
        for index, image in zip(share, images, strict=True):
            if isinstance(image, str):
                pictures.split.report({index: image})
            else:
                yield index, image


def _workers(config: Config) -> int:
    return default_workers() if config.data.workers is None else config.data.workers
