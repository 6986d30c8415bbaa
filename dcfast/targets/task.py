"""Training the VAEs, as a task for the loop, and what they are shown.

A VAE spends its latents on what varies most among its inputs, and that is a view's mean colour.
Where the images are alike in colour, or the jitter is strong, that colour is mostly the jitter's
own draw. The two views do not share it, so E is noise however long the VAEs train.
"""

import logging
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dcfast.config.parts import TargetStage
from dcfast.engine.task import Task, Tensors
from dcfast.models.vae import Vae
from dcfast.runtime.world import World, derive_seed
from dcfast_kernels.augment import sides
from dcfast_loaders import Batch, Loader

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


def should_standardize(stage: TargetStage, loader: Loader, world: World) -> bool:
    """Settle `target.inputs`. The answer is the same on every rank, and when the stage resumes."""
    if stage.target.inputs != "auto" or stage.coloring.correlation == "auto":
        return stage.target.inputs == "standardized"
    batches = islice(loader.epoch(0), -(-SAMPLE_IMAGES // stage.batch_size))
    sample = world.all_gather_rows(torch.cat([_thumbnails(batch.views[:2]) for batch in batches]))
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


class VaeTask(Task):
    """One VAE for each view. They share nothing, so summing their losses trains each apart."""

    def __init__(self, stage: TargetStage, world: World, *, standardize: bool = False) -> None:
        super().__init__()
        self._stage, self._world, self._standardize = stage, world, standardize
        torch.manual_seed(derive_seed(stage.seed, "vae"))
        spec = stage.feeding.spec
        shape = spec.channels, *sides(stage.feeding.view_size)
        self.vaes = nn.ModuleList()
        for _ in range(stage.coloring.view_count):
            backbone = spec.build()
            tap = backbone.find_tap(stage.coloring.tap)
            self.vaes.append(Vae(backbone, tap, stage.coloring.width, shape))

    def inputs(self, batch: Batch, step: int) -> list[Tensor]:
        """The views, and each sample's noise, which is the same on any number of ranks."""
        stage, world = self._stage, self._world
        generator = torch.Generator(world.device)
        generator.manual_seed(derive_seed(stage.seed, "noise", step))
        shape = (stage.batch_size, len(self.vaes), stage.coloring.width)
        noise = torch.randn(shape, generator=generator, device=world.device)
        if stage.target.kind == "autoencoder":
            noise.zero_()
        return [noise[world.rank :: world.size], *batch.views[: len(self.vaes)]]

    def forward(self, noise: Tensor, *views: Tensor) -> Tensors:
        terms = [vae(self._shown(views[i]), noise[:, i]) for i, vae in enumerate(self.vaes)]
        errors, divergences = (torch.stack(term).mean(0) for term in zip(*terms, strict=True))
        return {"reconstruction": errors, "kl": divergences}

    def losses(self, outputs: Tensors) -> Tensors:
        terms = {name: self._world.mean_of_rows(rows) for name, rows in outputs.items()}
        if self._stage.target.kind == "autoencoder":
            return {"loss": terms["reconstruction"]}
        loss = terms["reconstruction"] + self._stage.target.kl_weight * terms["kl"]
        return {"loss": loss, **terms}

    def latents(self, views: list[Tensor]) -> list[Tensor]:
        """Each VAE's posterior means for its own view."""
        vaes = [vae for vae in self.vaes if isinstance(vae, Vae)]
        return [vae.posterior(self._shown(view))[0] for vae, view in zip(vaes, views, strict=False)]

    def _shown(self, views: Tensor) -> Tensor:
        return standardize_channels(views) if self._standardize else views
