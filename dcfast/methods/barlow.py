"""Barlow Twins (Zbontar et al., 2021): pull the views' correlation matrix W to the identity."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from dcfast.config import Config
from dcfast.models.heads import projection_head
from dcfast.runtime.world import World
from dcfast_kernels import whitening_loss


class Barlow(nn.Module):
    def __init__(self, feature_width: int, config: Config, world: World) -> None:
        super().__init__()
        self.head = projection_head(feature_width, config.method)
        self._outputs = [f"whitening_{view}" for view in range(config.method.view_count)]
        self._config, self._world = config, world

    def forward(self, features: Sequence[Tensor]) -> dict[str, Tensor]:
        return {name: self.head(features[view]) for view, name in enumerate(self._outputs)}

    def embeddings(self, outputs: Mapping[str, Tensor]) -> list[Tensor]:
        """The outputs whose correlation is W."""
        return [outputs[name] for name in self._outputs]

    def losses(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The terms whose sum is this method's loss."""
        loss = whitening_loss(
            *self.embeddings(outputs),
            alpha=self._config.method.alpha,
            group=self._world.group,
            backend=self._config.engine.kernels,
        )
        return {"whitening": loss}
