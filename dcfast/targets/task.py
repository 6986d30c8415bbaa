"""Training the VAEs, as a task for the loop."""

import torch
from torch import Tensor, nn

from dcfast.config import Config
from dcfast.engine.task import Task, Tensors
from dcfast.models.vae import Vae
from dcfast.runtime.seeds import derive_seed
from dcfast.runtime.world import World
from dcfast.targets.inputs import standardize_channels
from dcfast_loaders import Batch


class VaeTask(Task):
    """One VAE for each view. They share nothing, so summing their losses trains each apart."""

    def __init__(self, config: Config, world: World, *, standardize: bool = False) -> None:
        super().__init__()
        self._config, self._world, self._standardize = config, world, standardize
        torch.manual_seed(derive_seed(config.run.seed, "vae"))
        spec = config.encoder_spec
        self.vaes = nn.ModuleList()
        for _ in range(config.coloring.view_count):
            backbone = spec.build()
            tap = backbone.find_tap(config.coloring.tap)
            self.vaes.append(Vae(backbone, tap, config.coloring.width, spec.image_size))

    def inputs(self, batch: Batch, step: int) -> list[Tensor]:
        """The views, and each sample's noise, which is the same on any number of ranks."""
        config, world = self._config, self._world
        generator = torch.Generator(world.device)
        generator.manual_seed(derive_seed(config.run.seed, "noise", step))
        shape = (config.train.batch_size, len(self.vaes), config.coloring.width)
        noise = torch.randn(shape, generator=generator, device=world.device)
        if config.target.kind == "autoencoder":
            noise.zero_()
        return [noise[world.rank :: world.size], *batch.views[: len(self.vaes)]]

    def forward(self, noise: Tensor, *views: Tensor) -> Tensors:
        terms = [vae(self._shown(views[i]), noise[:, i]) for i, vae in enumerate(self.vaes)]
        errors, divergences = (torch.stack(term).mean(0) for term in zip(*terms, strict=True))
        return {"reconstruction": errors, "kl": divergences}

    def losses(self, outputs: Tensors) -> Tensors:
        terms = {name: self._world.mean_of_rows(rows) for name, rows in outputs.items()}
        if self._config.target.kind == "autoencoder":
            return {"loss": terms["reconstruction"]}
        loss = terms["reconstruction"] + self._config.target.kl_weight * terms["kl"]
        return {"loss": loss, **terms}

    def latents(self, views: list[Tensor]) -> list[Tensor]:
        """Each VAE's posterior means for its own view."""
        vaes = [vae for vae in self.vaes if isinstance(vae, Vae)]
        return [vae.posterior(self._shown(view))[0] for vae, view in zip(vaes, views, strict=False)]

    def _shown(self, views: Tensor) -> Tensor:
        return standardize_channels(views) if self._standardize else views
