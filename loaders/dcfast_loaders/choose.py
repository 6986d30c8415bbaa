"""Pick and build a loader."""

import logging
from collections.abc import Sequence

import torch

from dcfast_loaders import memory
from dcfast_loaders.backends.folder import FolderLoader
from dcfast_loaders.backends.resident import ResidentLoader
from dcfast_loaders.errors import DataError
from dcfast_loaders.loader import Job, Loader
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
) -> Loader:
    """Build the loader `auto`, `resident`, `folder`, `dali` or `ffcv`.

    `batch_size` is global, and this rank gets rows `rank::world_size` of each batch.
    """
    if len(split) < batch_size:
        raise DataError(
            f"{split.path} holds {len(split)} images, too few for one batch of {batch_size}. "
            "Add images or lower train.batch_size."
        )
    if batch_size < world_size:
        raise DataError(f"A batch of {batch_size} cannot be shared among {world_size} ranks.")
    workers = default_workers() if workers is None else workers
    device = torch.device(device)
    job = Job(split, tuple(views), batch_size, seed, mean, std, device, rank, world_size, workers)
    if name == "auto":
        name = "resident" if memory.is_small(split) else "folder"
        logger.info("Using the %s loader.", name)
    return {"resident": ResidentLoader, "folder": FolderLoader}[name](job)
