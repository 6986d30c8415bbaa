"""Pick and build a loader."""

import logging
from collections.abc import Sequence
from typing import Literal

import torch

from dcfast_loaders import extras, memory
from dcfast_loaders.backends.folder import FolderLoader
from dcfast_loaders.backends.resident import ResidentLoader
from dcfast_loaders.errors import DataError
from dcfast_loaders.loader import Loader, LoaderSpec
from dcfast_loaders.packing import PackStore
from dcfast_loaders.pixel_format import PixelFormat
from dcfast_loaders.split import Split
from dcfast_loaders.views import ViewSpec
from dcfast_loaders.workers import default_workers

logger = logging.getLogger(__name__)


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
) -> Loader:
    """Build the loader `auto`, `resident`, `folder`, `dali` or `ffcv`.

    `batch_size` is global, and this rank gets rows `rank::world_size` of each batch.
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
    job = LoaderSpec(
        split, tuple(views), batch_size, seed, mean, std, device, rank, world_size, workers, kernels
    )
    if name == "auto":
        name, reason = _choose(job)
        logger.info("Using the %s loader: %s.", name, reason)
    return _backend(name, split)(job)


def _choose(job: LoaderSpec) -> tuple[str, str]:
    if memory.is_small(job.split):
        return "resident", "the images are small, and all fit in memory"
    if job.split.format != PixelFormat():
        return "folder", "the images are read as they are needed, and are not 8-bit RGB"
    if isinstance(job.split.store, PackStore):
        if extras.is_installed("ffcv"):
            return "ffcv", "the data is packed"
        return "folder", "the data is packed, but FFCV is not installed"
    if job.device.type != "cuda":
        return "folder", "the images are read as they are needed, and there is no GPU for DALI"
    if not extras.is_installed("dali"):
        return "folder", "the images are read as they are needed, and DALI is not installed"
    if not (job.split.store.holds_files and _mostly_plain_jpegs(job.split)):
        return "folder", "the images are read as they are needed, and few are plain JPEGs"
    return "dali", "the images are JPEGs, which it decodes on the GPU"


def _backend(name: str, split: Split) -> type[Loader]:
    if name == "resident":
        return ResidentLoader
    if name == "folder":
        return FolderLoader
    if name in ("dali", "ffcv") and split.format != PixelFormat():
        raise DataError(
            f"The {name} loader takes only 8-bit RGB, and {split.path} is read as {split.format}. "
            "Set data.loader to auto."
        )
    if name == "dali":
        extras.require(name)
        from dcfast_loaders.backends.dali import DaliLoader

        if not split.store.holds_files:
            raise DataError(
                f"The dali loader reads image files, which {split.path} does not hold. "
                "Set data.loader to auto."
            )
        if not _mostly_plain_jpegs(split):
            logger.warning(
                "Most images in %s are not plain JPEGs, so Pillow decodes them and not DALI.",
                split.path,
            )
        return DaliLoader
    if name == "ffcv":
        extras.require(name)
        from dcfast_loaders.backends.ffcv import FfcvLoader

        if not isinstance(split.store, PackStore):
            raise DataError(
                f"The ffcv loader reads packed data, which {split.path} is not. "
                "Run `dcfast pack ROOT --out DIR`, and set data.root to DIR. "
                "Give any data.unlabelled to `dcfast pack --unlabelled` instead."
            )
        return FfcvLoader
    raise DataError(f"There is no loader {name!r}. Choose auto, resident, folder, dali or ffcv.")


def _mostly_plain_jpegs(split: Split) -> bool:
    plain = [jpeg is not None for jpeg in split.probe(split.store.plain_jpeg)]
    return 2 * sum(plain) > len(plain)
