"""Direct Coloring: pull the correlation matrix C of a tapped layer towards the target E."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from dcfast.config import Config
from dcfast.models.backbone import Layer
from dcfast.models.heads import projection_head
from dcfast.runtime.world import World
from dcfast_kernels import ColoringTarget, coloring_loss


class Coloring(nn.Module):
    def __init__(self, tap: Layer, target: ColoringTarget, config: Config, world: World) -> None:
        super().__init__()
        self.tap = tap
        self.weight = config.coloring.weight
        # A head for each view. Half of E's energy is antisymmetric, because two VAEs order their
        # latents differently, and one shared head could only make a nearly symmetric C.
        self.heads = nn.ModuleList(
            projection_head(tap.channels, config.coloring)
            for _ in range(config.coloring.view_count)
        )
        self._target = target.to(world.device)
        self._kernels, self._world = config.engine.kernels, world

    def forward(self, tapped: Sequence[Tensor]) -> dict[str, Tensor]:
        return {f"coloring_{view}": head(tapped[view]) for view, head in enumerate(self.heads)}

    def embeddings(self, outputs: Mapping[str, Tensor]) -> list[Tensor]:
        """The outputs whose correlation is C."""
        return [outputs[f"coloring_{view}"] for view in range(len(self.heads))]

    def loss(self, outputs: Mapping[str, Tensor]) -> Tensor:
        return coloring_loss(
            *self.embeddings(outputs),
            target=self._target,
            group=self._world.group,
            backend=self._kernels,
        )
