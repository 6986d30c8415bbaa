"""Pick and build a loader."""

import logging
from collections.abc import Sequence
from typing import Literal

import torch

from dcfast_kernels.backends import triton_obstacle
from dcfast_loaders.dataset import memory, survey
from dcfast_loaders.dataset.split import Split
from dcfast_loaders.loading.backends.folder import FolderLoader
from dcfast_loaders.loading.backends.resident import ResidentLoader
from dcfast_loaders.loading.loader import CACHE_BYTES, Loader, LoaderSpec
from dcfast_loaders.loading.views import ViewSpec
from dcfast_loaders.sources.packing import PackStore
from dcfast_loaders.system import extras
from dcfast_loaders.system.errors import DataError
from dcfast_loaders.system.workers import default_workers

logger = logging.getLogger(__name__)

# A core decodes some 1,500 packed images a second, so about this many should match DALI on a GPU.
FFCV_WORKERS = 8
# Above this mean area, whole images are several times the bytes of their crops.
FFCV_PIXELS = 2**19


def make_loader(
    name: str,
    split: Split,
    views: Sequence[ViewSpec],
    *,
    batch_size: int,
    seed: int,
    mean: Sequence[float],
    std: Sequence[float],
    device: torch.device | str,
    rank: int = 0,
    world_size: int = 1,
    workers: int | None = None,
    kernels: Literal["auto", "triton", "torch"] = "auto",
    cache_bytes: int = CACHE_BYTES,
    reduce_large: bool = True,
) -> Loader:
    """Build the loader `auto`, `resident`, `folder`, `dali` or `ffcv`.

    `batch_size` is global, and this rank gets rows `rank::world_size` of each batch. `folder`
    keeps large images in up to `cache_bytes` of the node's memory, once it has reduced them.
    Without `reduce_large`, they are decoded whole.
    """
    if len(split) < batch_size:
        raise DataError(
            f"{split.path} holds {len(split)} images, too few for one batch of {batch_size}. "
            "Add images or lower train.batch_size."
        )
    if not len(mean) == len(std) == split.channels:
        raise DataError(
            f"The images in {split.path} have {split.channels} channels, and each needs a mean "
            f"and a std. There are {len(mean)} and {len(std)}."
        )
    if batch_size < world_size:
        raise DataError(f"A batch of {batch_size} cannot be shared among {world_size} ranks.")
    workers = default_workers() if workers is None else workers
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:  # Each thread has its own current device.
        device = torch.device("cuda", torch.cuda.current_device())
    job = LoaderSpec(
        split=split,
        views=tuple(views),
        batch_size=batch_size,
        seed=seed,
        mean=mean,
        std=std,
        device=device,
        rank=rank,
        world_size=world_size,
        workers=workers,
        kernels=kernels,
        cache_bytes=cache_bytes,
        reduce_large=reduce_large,
    )
    if name == "auto":
        name, reason = _choose(job)
        logger.info("Using the %s loader: %s.", name, reason)
    longest = max(map(max, job.sizes))
    if isinstance(split.store, PackStore) and 0 < (split.store.max_side or 0) < longest:
        logger.warning(
            "%s was packed with --max-side %d, so views of %d pixels are enlarged from it.",
            *(split.path, split.store.max_side, longest),
        )
    if any(view.quarter_turns and not view.is_square for view in views):
        logger.info("The views are not square, so they turn by 180 degrees and never by 90.")
    return _backend(name, job)(job)


def _choose(job: LoaderSpec) -> tuple[str, str]:
    split = job.split
    if memory.is_small(split):
        return "resident", "the images are small, and all fit in memory"
    if split.format.keeps_depth:
        return "folder", "the images are deep, and DALI and FFCV decode only 8 bits"
    if not split.format.keeps_pictures:
        return "folder", "the images are not 8-bit RGB, which is all that DALI and FFCV take"
    if survey.mostly_large(split, job.reduction):
        return "folder", "the images are large, and it keeps them at the size that the views need"
    if job.device.type != "cuda":
        return "folder", "the images are read as they are needed, and there is no GPU to help"
    dali = extras.is_installed("dali") and survey.mostly_plain_jpegs(split)
    if _suits_ffcv(job) and (job.workers >= FFCV_WORKERS or not dali):
        return "ffcv", "the images are packed at a modest size, so the GPU can cut their crops"
    if dali:
        return "dali", "the images are JPEGs, which it decodes on the GPU"
    reason = "few are plain JPEGs" if extras.is_installed("dali") else "DALI is not installed"
    return "folder", f"the images are read as they are needed, and {reason}"


def _suits_ffcv(job: LoaderSpec) -> bool:
    """It sends whole images, and only Triton crops a batch of those in one launch."""
    store = job.split.store
    return (
        isinstance(store, PackStore)
        and extras.is_installed("ffcv")
        and store.file.extents(job.split.rows).prod(1).mean() <= FFCV_PIXELS
        and job.kernels != "torch"
        and not triton_obstacle(job.device)
    )


def _backend(name: str, job: LoaderSpec) -> type[Loader]:
    split = job.split
    if name == "resident":
        return ResidentLoader
    if name == "folder":
        return FolderLoader
    format = split.format
    # DALI is given only the 8-bit JPEGs of a deep set. Its loader's workers crop the other images.
    suits = {
        "dali": format.takes_pictures and not format.scales_8_bit,
        "ffcv": format.keeps_pictures,
    }
    if not suits.get(name, True):
        raise DataError(
            f"The {name} loader takes only 8-bit RGB. Set data.loader to auto for {split.path}, "
            f"which is read as {format}."
        )
    if name == "dali":
        extras.require(name)
        from dcfast_loaders.loading.backends.dali import DaliLoader

        if not survey.mostly_plain_jpegs(split) or survey.mostly_large(split, job.reduction):
            logger.warning(
                "Most images in %s are large or are not plain JPEGs, so Pillow decodes them.",
                split.path,
            )
        return DaliLoader
    if name == "ffcv":
        extras.require(name)
        from dcfast_loaders.loading.backends.ffcv import FfcvLoader

        if not isinstance(split.store, PackStore):
            raise DataError(
                f"The ffcv loader reads packed data, which {split.path} is not. "
                "Run `dcfast pack ROOT --out DIR`, and set data.root to DIR. "
                "Give any data.unlabelled to `dcfast pack --unlabelled` instead."
            )
        return FfcvLoader
    raise DataError(f"There is no loader {name!r}. Choose auto, resident, folder, dali or ffcv.")
