"""What the four loaders share: the batch, the sample order, the views and the augmentation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dcfast_kernels.augment import augment
from dcfast_loaders.dataset.split import Split
from dcfast_loaders.images.reduction import WHOLE, Reduction
from dcfast_loaders.loading.crop_pool import CropPool
from dcfast_loaders.loading.feeder import Feeder, to_device
from dcfast_loaders.loading.order import epoch_order
from dcfast_loaders.loading.views import ViewSampler, ViewSpec

CACHE_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Batch:
    """One rank's share of a step."""

    views: list[Tensor]
    """Normalised float32 tensors (n, c, h, w) on the device, in channels-last memory."""
    indices: Tensor
    """Each row's position in the split, on the CPU."""
    labels: Tensor | None
    """Each row's class, on the device."""

    @classmethod
    def of(cls, split: Split, indices: ArrayLike, views: list[Tensor]) -> Self:
        positions = np.array(indices, np.int64)
        labels = None
        if split.labels is not None:
            labels = to_device(torch.from_numpy(split.labels[positions]), views[0].device)
        return cls(views, torch.from_numpy(positions), labels)

    def on_device(self) -> list[Tensor]:
        return self.views if self.labels is None else [*self.views, self.labels]


@dataclass(frozen=True)
class LoaderSpec:
    """What one rank's loader is asked for."""

    split: Split
    views: tuple[ViewSpec, ...]
    batch_size: int
    seed: int
    mean: Sequence[float]
    std: Sequence[float]
    device: torch.device
    rank: int
    world_size: int
    workers: int
    kernels: Literal["auto", "triton", "torch"] = "auto"
    """The back end of the augmentation."""
    cache_bytes: int = CACHE_BYTES
    """The most memory in which a node's ranks keep large images, once they are reduced."""
    reduce_large: bool = True

    @property
    def rows(self) -> int:
        """This rank's share of a batch."""
        return len(range(self.rank, self.batch_size, self.world_size))

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return [view.sides for view in self.views]

    @cached_property
    def samplers(self) -> list[ViewSampler]:
        return [ViewSampler(spec, self.seed, view) for view, spec in enumerate(self.views)]

    @cached_property
    def reduction(self) -> Reduction:
        """It leaves each view's smallest crop with as many pixels as the view."""
        if not self.reduce_large:
            return WHOLE
        area, short_side = 0.0, 1
        for view in self.views:
            share = max(min(view.crop_scale), 1e-9)
            area = max(area, math.prod(view.sides) / share)
            # A squashed view's box takes the same share of each side, however short that is.
            share_of_side = math.sqrt(share) if view.fit == "squash" else 1
            short_side = max(short_side, int(max(view.sides) / share_of_side))
        return Reduction(area, short_side)

    def padding(self, view: ViewSpec) -> Sequence[float] | None:
        """The colour around a padded image. It is the mean, which normalising turns into zero."""
        return self.mean if view.fit == "pad" else None

    def read(self, index: int) -> Tensor:
        """The image that a sample's boxes are drawn on."""
        return self.split.read(index, self.reduction)

    def boxes(self, epoch: int, indices: ArrayLike, extents: ArrayLike) -> NDArray[np.int64]:
        """The crop boxes as (view, sample, 4)."""
        return np.stack([sampler.boxes(epoch, indices, extents) for sampler in self.samplers])


class RawBatch(NamedTuple):
    """One step's images on the device, in the split's own dtype."""

    indices: NDArray[np.int64]
    """The samples that were read: those asked for, with stand-ins for the bad ones."""
    images: Sequence[Tensor | Sequence[Tensor]]
    """For each view, either finished crops or whole images."""
    boxes: NDArray[np.int64] | None = None
    """(view, sample, 4) for whole images."""


class Loader(ABC):
    """Yields augmented batches. It serves one epoch at a time: starting one ends the last."""

    name: ClassVar[str]

    def __init__(self, job: LoaderSpec) -> None:
        self.job = job
        self.steps_per_epoch = len(job.split) // job.batch_size
        self._running: Generator[Batch, None, None] | None = None
        self._pool: CropPool | None = None
        self._paddings = [job.padding(view) for view in job.views]
        # On a CPU another thread would only take cores from the step.
        self._feeder = Feeder(job.device) if job.device.type == "cuda" and job.workers else None

    @abstractmethod
    def _load(self, epoch: int, steps: NDArray[np.int64]) -> Generator[RawBatch, None, None]:
        """Read the samples in each row of `steps`."""

    def epoch(self, epoch: int, start_step: int = 0) -> Iterator[Batch]:
        """Yield this rank's batches from `start_step` on, without reading the earlier ones."""
        job = self.job
        order = epoch_order(len(job.split), job.seed, epoch)
        steps = order[: self.steps_per_epoch * job.batch_size].reshape(-1, job.batch_size)
        steps = steps[start_step:, job.rank :: job.world_size]
        self._stop()
        running = self._batches(epoch, steps)
        if self._feeder:
            running = self._feeder.run(running, len(steps), Batch.on_device)
        self._running = running
        with closing(running):
            for _ in steps:
                if self._running is not running:
                    raise RuntimeError("The loader was closed, or has started another epoch.")
                yield next(running)

    def close(self) -> None:
        """Release the workers, the threads and the buffers."""
        self._stop()
        if self._pool:
            self._pool.kill()  # First, as the feeder may be waiting for a worker that is stuck.
        if self._feeder:
            self._feeder.close()
        if self._pool:
            self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None

    def _batches(self, epoch: int, steps: NDArray[np.int64]) -> Generator[Batch, None, None]:
        with closing(self._load(epoch, steps)) as loading:
            for asked, loaded in zip(steps, loading, strict=True):
                with torch.profiler.record_function("augmentation"):
                    batch = self._augment(epoch, asked, loaded)
                yield batch

    def _augment(self, epoch: int, asked: NDArray[np.int64], loaded: RawBatch) -> Batch:
        # A stand-in takes the parameters of the sample it replaces, so no view appears twice.
        views = [
            augment(
                loaded.images[view],
                sampler.params(epoch, asked),
                size=sampler.spec.size,
                boxes=None if loaded.boxes is None else torch.from_numpy(loaded.boxes[view]),
                fill=self._paddings[view],
                interpolation=sampler.spec.interpolation,
                mean=self.job.mean,
                std=self.job.std,
                rgb=self.job.split.format.is_rgb,
                backend=self.job.kernels,
            )
            for view, sampler in enumerate(self.job.samplers)
        ]
        return Batch.of(self.job.split, loaded.indices, views)
