"""What the VAEs are shown: the views as they are, or with each channel standardised.

A VAE spends its latents on what varies most among its inputs, and that is a view's mean colour.
Where the images are alike in colour, or the jitter is strong, that colour is mostly the jitter's
own draw. The two views do not share it, so E is noise however long the VAEs train.
"""

import logging
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from dcfast.config import Config
from dcfast.runtime.world import World
from dcfast_loaders import Loader

log = logging.getLogger(__name__)

# Added to a channel's variance, so that the rounding in a flat view is not blown up to a pattern.
VARIANCE_FLOOR = 1e-2
SAMPLE_IMAGES = 1024
THUMBNAIL_SIDE = 4
# The paper's VAEs see plain views, so those are given up only for a clear gain.
CLEAR_GAIN = 2.0


def standardize_channels(views: Tensor) -> Tensor:
    """Each channel of each view, less its mean and over its deviation."""
    centred = views - views.mean((2, 3), keepdim=True)
    return centred * (centred.square().mean((2, 3), keepdim=True) + VARIANCE_FLOOR).rsqrt()


def should_standardize(config: Config, loader: Loader, world: World) -> bool:
    """Settle `target.inputs`. The answer is the same on every rank, and when the stage resumes."""
    if config.target.inputs != "auto" or config.coloring.correlation == "auto":
        return config.target.inputs == "standardized"
    batches = islice(loader.epoch(0), -(-SAMPLE_IMAGES // config.train.batch_size))
    sample = world.gather_rows(torch.cat([_thumbnails(batch.views[:2]) for batch in batches]))
    plain, standardized = (shared_energy(*pair.unbind(1)) for pair in sample.cpu().unbind(1))
    if standardized <= CLEAR_GAIN * plain:
        return False
    log.info("Two views of an image share little colour, so the VAEs see them standardised.")
    return True


def shared_energy(first: Tensor, second: Tensor) -> float:
    """About the mean of E's squared entries, if the latents were random projections of these."""
    first, second = (rows.double() - rows.double().mean(0) for rows in (first, second))
    spread = first.square().sum() * second.square().sum()
    return float((first.T @ second).square().sum() / spread) if spread else 0.0


def _thumbnails(views: list[Tensor]) -> Tensor:
    """(sample, plain or standardised, view, value)."""
    kinds = [
        torch.stack([F.adaptive_avg_pool2d(view, THUMBNAIL_SIDE).flatten(1) for view in kind], 1)
        for kind in (views, map(standardize_channels, views))
    ]
    return torch.stack(kinds, 1)
