"""SwAV (Caron et al., 2020): predict each view's share of the prototypes from the other views."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from dcfast.engine.task import Tensors
from dcfast.methods.method import Method, crossed_entropy
from dcfast.methods.prototypes import (
    PrototypeCount,
    Prototypes,
    PrototypeSettings,
    TargetTemperature,
)
from dcfast.models.backbone import Backbone
from dcfast.models.heads import HiddenWidth, Layers, Width

SINKHORN_ROUNDS = 3


class SwavSettings(PrototypeSettings):
    name: Literal["swav"] = "swav"
    coloring_weight = 8e-7

    width: Width = 128
    hidden_width: HiddenWidth = 2048
    layers: Layers = 2
    prototypes: PrototypeCount = 3000
    target_temperature: TargetTemperature = 0.05


class Swav(Method):
    settings: SwavSettings
    fast_paths = True

    def build(self, encoder: Backbone) -> None:
        self.prototypes = Prototypes(self.settings, self.run.train.epochs)

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        embeddings = self.by_view(self.head, features)
        return {"embeddings": embeddings, "scores": self.prototypes(embeddings)}

    def losses(self, outputs: Tensors) -> Tensors:
        logits = outputs["scores"] / self.settings.temperature
        errors = crossed_entropy(logits, self.soft_targets(outputs))
        return {"swapped": self.mean_of_rows(errors)}

    def begin_step(self, progress: float) -> None:
        self.prototypes.schedule(progress)

    def soft_targets(self, outputs: Tensors) -> Tensor:
        """Sinkhorn's rounds, towards every prototype having an equal share of the whole batch."""
        scores = outputs["scores"][:, : self.settings.full_views].detach()
        codes = (scores / self.settings.target_temperature).exp()
        for _ in range(SINKHORN_ROUNDS):
            codes /= self.sum_over_ranks(codes.sum(0))
            codes /= codes.sum(2, keepdim=True)
        return codes
