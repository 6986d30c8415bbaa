"""A run's views and loaders, set up from its settings."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Self

from dcfast.config import Config
from dcfast.errors import UserError
from dcfast.runtime.world import World
from dcfast_kernels.augment import Size
from dcfast_loaders import Batch, Loader, Split, ViewSpec, make_loader, memory_limit

log = logging.getLogger(__name__)

# How much of the memory a loader may fill with large images. Two loaders can be open at once.
CACHE_SHARE = 0.2


def view_specs(config: Config, count: int, size: Size | None = None) -> list[ViewSpec]:
    """The first `count` views: the full ones at `size`, and then the local ones."""
    views, size = config.views, size or config.data.image_size
    shared = views.model_dump(exclude={"blur", "solarize", "crop_scale", "local_crop_scale"})
    specs = []
    for view in range(count):
        local = bool(config.method.small_views) and view >= config.method.full_views
        specs.append(
            ViewSpec(
                size=config.local_size(size) if local else size,
                fit=config.data.fit,
                crop_scale=views.local_crop_scale if local else views.crop_scale,
                blur=views.blur[view % 2],
                solarize=0.0 if local else views.solarize[view % 2],
                **shared,
            )
        )
    return specs


def training_loader(
    config: Config, split: Split, world: World, *, views: int, size: Size | None = None
) -> Loader:
    train, spec = config.train, config.encoder_spec
    if 0 < (rows := train.micro_batch_size) < world.size:
        raise UserError(
            f"train.micro_batch_size is {rows}, which leaves some of {world.size} ranks idle."
        )
    return make_loader(
        config.data.loader,
        split.with_format(spec.format),
        view_specs(config, views, size),
        batch_size=train.batch_size,
        seed=config.run.seed,
        mean=spec.mean,
        std=spec.std,
        device=world.device,
        rank=world.rank,
        world_size=world.size,
        workers=config.data.workers,
        kernels="torch" if config.engine.kernels == "reference" else config.engine.kernels,
        cache_bytes=int(CACHE_SHARE * memory_limit()),
        reduce_large=spec.reduces_large_images,
    )


def log_precision_for_depth(config: Config) -> None:
    if not config.encoder_spec.format.keeps_depth:
        return
    if config.train.precision == "bf16":
        log.warning(
            "These images have more than 8 bits, which train.precision bf16 rounds away as they "
            "enter the network. --train.precision fp32 keeps them."
        )
    else:
        log.info("These images have more than 8 bits, which bf16 would round, so fp32 is used.")


class GrowingViews:
    """Progressive resizing: each epoch comes from a loader of that epoch's size."""

    def __init__(self, config: Config, full: Loader, world: World) -> None:
        self.steps_per_epoch = full.steps_per_epoch
        self._config, self._full, self._world = config, full, world
        self._size, self._loader = config.data.image_size, full
        self._opened = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def epoch(self, epoch: int, start_step: int = 0) -> Iterator[Batch]:
        config = self._config
        if (size := config.size_in_epoch(epoch)) != self._size:
            self._opened.close()
            self._size, self._loader = size, self._full
            if size != config.data.image_size:
                split, views = self._full.job.split, config.view_count
                smaller = training_loader(config, split, self._world, views=views, size=size)
                self._loader = self._opened.enter_context(smaller)
        return self._loader.epoch(epoch, start_step)
