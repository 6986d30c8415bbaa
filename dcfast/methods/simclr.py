"""SimCLR (Chen et al., 2020): pick out an image's other view among all views in the batch."""

from typing import Literal

import torch
import torch.nn.functional as F

from dcfast.engine.task import Tensors
from dcfast.methods.method import Method, MethodSettings, Temperature
from dcfast.models.heads import HiddenWidth, Layers, Width


class SimclrSettings(MethodSettings):
    name: Literal["simclr"] = "simclr"
    coloring_weight = 5e-6

    width: Width = 128
    hidden_width: HiddenWidth = 2048
    layers: Layers = 2
    temperature: Temperature = 0.2


class Simclr(Method):
    settings: SimclrSettings
    fast_paths = True

    def losses(self, outputs: Tensors) -> Tensors:
        own = F.normalize(outputs["embeddings"].float(), dim=2)
        candidates = self.gather_rows(own).flatten(0, 1)
        logits = own.flatten(0, 1) @ candidates.T / self.settings.temperature
        places = self.own_rows(torch.arange(len(candidates), device=own.device).view(-1, 2))
        logits = logits.scatter(1, places.reshape(-1, 1), -torch.inf)
        errors = F.cross_entropy(logits, places.flip(1).flatten(), reduction="none")
        return {"contrast": self.mean_of_rows(errors)}
