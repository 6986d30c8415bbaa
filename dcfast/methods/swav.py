"""SwAV (Caron et al., 2020): predict each view's share of the prototypes from the other views."""

from collections.abc import Sequence

from torch import Tensor

from dcfast.config import Config
from dcfast.engine.task import Tensors
from dcfast.methods.method import Method, by_view, crossed_entropy
from dcfast.methods.prototypes import Prototypes
from dcfast.models.backbone import Backbone
from dcfast.runtime.world import World

SINKHORN_ROUNDS = 3


class Swav(Method):
    def __init__(self, encoder: Backbone, config: Config, world: World) -> None:
        super().__init__(encoder, config, world)
        self.prototypes = Prototypes(config)

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        embeddings = by_view(self.head, features)
        return {"embeddings": embeddings, "scores": self.prototypes(embeddings)}

    def losses(self, outputs: Tensors) -> Tensors:
        logits = outputs["scores"] / self.settings.temperature
        errors = crossed_entropy(logits, self.soft_targets(outputs))
        return {"swapped": self.world.mean_of_rows(errors)}

    def begin_step(self, progress: float) -> None:
        self.prototypes.schedule(progress)

    def soft_targets(self, outputs: Tensors) -> Tensor:
        """Sinkhorn's rounds, towards every prototype having an equal share of the whole batch."""
        scores = outputs["scores"][:, : self.settings.full_views].detach()
        codes = (scores / self.settings.target_temperature).exp()
        for _ in range(SINKHORN_ROUNDS):
            codes /= self.world.sum(codes.sum(0))
            codes /= codes.sum(2, keepdim=True)
        return codes
