"""A run's views and loaders, set up from its settings."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Self

from dcfast.config.parts import Feeding
from dcfast.errors import UserError
from dcfast.runtime.world import World
from dcfast_kernels.augment import Size
from dcfast_loaders import Batch, Loader, Split, make_loader, memory_limit

log = logging.getLogger(__name__)

# How much of the memory a loader may fill with large images. Two loaders can be open at once.
CACHE_SHARE = 0.2


def training_loader(
    feeding: Feeding,
    split: Split,
    world: World,
    *,
    views: int | None = None,
    size: Size | None = None,
) -> Loader:
    """With the first `views` of the run's, at `size`. Unset, it has them all at their own."""
    train, spec = feeding.train, feeding.spec
    rows = train.micro_batch_size
    if 0 < rows < world.size:
        raise UserError(
            f"train.micro_batch_size is {rows}, which leaves some of {world.size} ranks idle."
        )
    return make_loader(
        feeding.loader,
        split.with_format(spec.format),
        feeding.view_specs(views, size),
        batch_size=train.batch_size,
        seed=feeding.seed,
        mean=spec.mean,
        std=spec.std,
        device=world.device,
        rank=world.rank,
        world_size=world.size,
        workers=feeding.workers,
        kernels="torch" if feeding.kernels == "reference" else feeding.kernels,
        cache_bytes=int(CACHE_SHARE * memory_limit()),
        reduce_large=spec.reduces_large_images,
    )


def log_precision_for_depth(feeding: Feeding) -> None:
    if not feeding.spec.format.keeps_depth:
        return
    if feeding.train.precision == "bf16":
        log.warning(
            "These images have more than 8 bits, which train.precision bf16 rounds away as they "
            "enter the network. --train.precision fp32 keeps them."
        )
    else:
        log.info("These images have more than 8 bits, which bf16 would round, so fp32 is used.")


class GrowingViews:
    """Progressive resizing: each epoch comes from a loader of that epoch's size."""

    def __init__(self, feeding: Feeding, full: Loader, world: World) -> None:
        self.steps_per_epoch = full.steps_per_epoch
        self._feeding, self._full, self._world = feeding, full, world
        self._size, self._loader = feeding.view_size, full
        self._opened = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def epoch(self, epoch: int, start_step: int = 0) -> Iterator[Batch]:
        size = self._feeding.size_in_epoch(epoch)
        if size != self._size:
            self._opened.close()
            self._size, self._loader = size, self._full
            if size != self._feeding.view_size:
                split = self._full.job.split
                smaller = training_loader(self._feeding, split, self._world, size=size)
                self._loader = self._opened.enter_context(smaller)
        return self._loader.epoch(epoch, start_step)
