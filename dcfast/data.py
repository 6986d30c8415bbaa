"""The images and their loaders, set up from a run's settings."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np
import torch

from dcfast.config import Config
from dcfast.errors import UserError
from dcfast.runtime.process import memory_limit
from dcfast.runtime.world import World
from dcfast_loaders import (
    Batch,
    Dataset,
    Loader,
    Split,
    ViewSpec,
    check_overlap,
    make_loader,
    open_dataset,
)
from dcfast_loaders.decode import SUFFIXES
from dcfast_loaders.stores import FileStore, Names

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.2
# How much of the memory a loader may fill with large images. Two loaders can be open at once.
CACHE_SHARE = 0.2
SHOWN_CLASSES = 8


def open_data(config: Config, given: Dataset | None = None) -> Dataset:
    """The run's images, with their content read or checked against the cache of hashes."""
    data = list_data(config, given)
    check_overlap(data)
    return data


def list_data(
    config: Config,
    given: Dataset | None = None,
    *,
    quiet: bool = False,
    skipped_suffixes: tuple[str, ...] = (),
) -> Dataset:
    """The run's images, unread. `given` are those of a program, in place of `data.root`."""
    settings = config.data
    if given and (settings.classes or settings.unlabelled):
        raise UserError("data.classes and data.unlabelled go with a path, and not with a Dataset.")
    if given:
        data = given
    elif settings.root is None:
        raise UserError(
            "data.root is not set. Name the images with --data.root FOLDER, or `data=`."
        )
    elif settings.root.exists():
        data = open_dataset(settings.root, classes=settings.classes, unlabelled=settings.unlabelled)
        if skipped_suffixes and settings.root.is_dir():
            train = _without(skipped_suffixes, data.train)
            data = Dataset(train, data.val and _without(skipped_suffixes, data.val), data.classes)
    else:
        raise UserError(
            f"There are no images at {settings.root}. Set data.root to your own, "
            "with --data.root FOLDER or under [data] in the recipe."
        )
    if settings.hold_out:
        data = _with_held_out_fifth(data)
    if not quiet:
        log_summary(data, [settings.root or data.train.path, *settings.unlabelled])
    return data


def _without(suffixes: tuple[str, ...], split: Split) -> Split:
    """The split as a listing that knew nothing of these kinds of file would have given it."""
    names = split.store.names
    known = tuple(set(SUFFIXES) - set(suffixes))
    kept = np.array([name.lower().endswith(known) for name in names])
    if kept.all() or not split.store.holds_files:
        return split
    store = FileStore(Names(compress(names.relative(), kept), names.prefix))
    split = split.subset(np.flatnonzero(kept[split.rows]))
    return Split(split.path, store, split.labels, (kept.cumsum() - 1)[split.rows])


def log_summary(data: Dataset, roots: Sequence[Path]) -> None:
    """Say what was understood, so that a wrong reading is seen before it gives a score."""
    train, labelled = data.train, len(data.labelled or ())
    share = "all" if labelled == len(train) else f"{labelled:,}" if labelled else "none"
    lines = [f"Data: {', '.join(map(str, roots))}"]
    lines.append(f"train: {len(train):,} images, {share} with labels")
    if data.val:
        share = "none" if data.val.labels is None else "all"
        lines.append(f"val: {len(data.val):,} images, {share} with labels")
    else:
        lines.append("val: none")
    if data.classes:
        shown = [*data.classes[:SHOWN_CLASSES], *["..."] * (len(data.classes) > SHOWN_CLASSES)]
        separator = "; " if any("," in name for name in shown) else ", "
        lines.append(f"{len(data.classes):,} classes: {separator.join(shown)}")
    log.info("%s", "\n  ".join(lines))


def _with_held_out_fifth(data: Dataset) -> Dataset:
    """Where some images have labels, only those are held out: the others could not be scored."""
    train, candidates = data.train, data.labelled or data.train
    _, val = hold_out(candidates, len(candidates))
    kept = train.subset(np.flatnonzero(~np.isin(train.rows, val.rows)))
    return Dataset(kept, val, data.classes if data.labelled else ())


def hold_out(split: Split, images: int) -> tuple[Split, Split]:
    """A fixed sample of up to `images`, as four fifths and one fifth."""
    order = np.random.RandomState(0).permutation(len(split))[:images]
    held_out = max(1, round(HELD_OUT_SHARE * len(order)))
    return split.subset(np.sort(order[held_out:])), split.subset(np.sort(order[:held_out]))


def view_specs(config: Config, count: int, size: int | None = None) -> list[ViewSpec]:
    """The first `count` views: the full ones at `size`, and then the local ones."""
    views, size = config.views, size or config.data.image_size
    shared = views.model_dump(exclude={"blur", "solarize", "crop_scale", "local_crop_scale"})
    specs = []
    for view in range(count):
        local = bool(config.method.small_views) and view >= config.method.full_views
        specs.append(
            ViewSpec(
                size=config.local_size(size) if local else size,
                crop_scale=views.local_crop_scale if local else views.crop_scale,
                blur=views.blur[view % 2],
                solarize=0.0 if local else views.solarize[view % 2],
                **shared,
            )
        )
    return specs


def training_loader(
    config: Config, split: Split, world: World, *, views: int, size: int | None = None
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
        cache_bytes=int(CACHE_SHARE * memory_limit(torch.device("cpu"))),
        reduce_large=spec.reduces_large_images,
    )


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
