"""Direct Coloring: pull the correlation matrix C of a tapped layer towards the target E."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dcfast.config import Config
from dcfast.engine.schedule import cosine_fall
from dcfast.engine.task import Tensors
from dcfast.models.heads import projection_head
from dcfast.runtime.world import World
from dcfast_kernels import ColoringTarget, coloring_loss


class Coloring(nn.Module):
    weight: Tensor

    def __init__(self, channels: int, target: ColoringTarget, config: Config, world: World) -> None:
        super().__init__()
        # A head for each view. Half of E's energy is antisymmetric, because two VAEs order their
        # latents differently, and one shared head could only make a nearly symmetric C.
        self.heads = nn.ModuleList(
            projection_head(channels, config.coloring) for _ in range(config.coloring.view_count)
        )
        # The target stage withholds an E that is noise. The loss is then logged, and not learnt.
        self._peak_weight = 0.0 if target.provenance.get("withheld") else config.coloring.weight
        self.register_buffer("weight", torch.tensor(self._peak_weight), persistent=False)
        self._target = target.to(world.device)
        self._config, self._world = config, world

    def forward(self, tapped: Sequence[Tensor]) -> Tensors:
        colored = [head(tapped[view]) for view, head in enumerate(self.heads)]
        return {"colored": torch.stack(colored, dim=1)}

    def loss(self, outputs: Tensors) -> Tensor:
        return coloring_loss(
            *outputs["colored"].unbind(1),
            target=self._target,
            group=self._world.group,
            row_counts=self._world.row_counts(self._config.train.batch_size),
            backend=self._config.engine.kernels,
        )

    def begin_step(self, progress: float) -> None:
        if self._config.coloring.decay:
            self.weight.fill_(self._peak_weight * cosine_fall(progress))
