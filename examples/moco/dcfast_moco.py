"""MoCo (He et al., 2020): pick out a slow copy's key for the other view, among many other keys."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dcfast


class MocoSettings(dcfast.MethodSettings):
    name: str = "moco"
    coloring_weight = 5e-6  # SimCLR's, whose loss is of the same kind.

    width: int = dcfast.setting(128, "The head's output width.", ge=2)
    hidden_width: int = dcfast.setting(2048, "The width of its hidden layer.", ge=2)
    layers: int = dcfast.setting(2, "Its linear layers.", ge=1)
    queue: int = dcfast.setting(4096, "How many earlier keys are kept.", ge=1)
    momentum: float = dcfast.setting(0.99, "The key encoder's momentum.", ge=0, le=1)
    temperature: float = dcfast.setting(0.2, "Divides the similarities.", gt=0)


@dcfast.register_method
class Moco(dcfast.Method):
    settings: MocoSettings
    fast_paths = True

    def build(self, encoder: nn.Module) -> None:
        student = nn.Sequential(encoder, self.head)
        self.key_encoder = dcfast.EmaTeacher(student, self.settings.momentum)
        queue = torch.randn(self.settings.queue, self.settings.width)
        self.register_buffer("queue", F.normalize(queue))

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> dict[str, Tensor]:
        keys = self.by_view(self.key_encoder, views)
        return {
            "embeddings": self.by_view(self.head, features),
            "keys": F.normalize(keys.float(), dim=2),
        }

    def losses(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        queries = F.normalize(outputs["embeddings"].float(), dim=2)
        # The batch's other keys are negatives too. Without them, BatchNorm's statistics would
        # give away the one key that is from this batch.
        keys = self.gather_rows(outputs["keys"].detach())
        answers = self.own_rows(torch.arange(len(keys), device=keys.device))
        errors = []
        for view, other in [(0, 1), (1, 0)]:
            candidates = torch.cat([keys[:, other], self.queue])
            logits = queries[:, view] @ candidates.T / self.settings.temperature
            errors.append(F.cross_entropy(logits, answers, reduction="none"))
        return {"contrast": self.mean_of_rows(torch.stack(errors, dim=1))}

    def end_step(self, update: dcfast.Update) -> None:
        self.key_encoder.update_ema(update)
        keys = self.gather_rows(update.outputs["keys"][:, 1])
        update.write(self.queue, torch.cat([keys, self.queue])[: self.settings.queue])
