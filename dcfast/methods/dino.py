"""DINO (Caron et al., 2021): match a teacher's centred and sharpened scores for another view."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from dcfast.engine.task import Tensors, Update
from dcfast.methods.ema import EmaMomentum, EmaTeacher
from dcfast.methods.method import Method, crossed_entropy
from dcfast.methods.prototypes import Prototypes, PrototypeSettings
from dcfast.models.backbone import Backbone
from dcfast.models.heads import HiddenWidth, Width, projection_head

CENTRE_MOMENTUM = 0.9


class DinoSettings(PrototypeSettings):
    name: Literal["dino"] = "dino"
    coloring_weight = 6e-7

    width: Width = 256
    hidden_width: HiddenWidth = 2048
    momentum: EmaMomentum = 0.996


class Dino(Method):
    settings: DinoSettings
    centre: Tensor
    fast_paths = True

    def build(self, encoder: Backbone) -> None:
        self.prototypes = Prototypes(self.settings, self.run.train.epochs)
        student = nn.Sequential(encoder, self.head, self.prototypes)
        self.teacher = EmaTeacher(student, self.settings.momentum)
        self.register_buffer("centre", torch.zeros(self.settings.prototypes))

    def build_head(self, encoder: Backbone) -> nn.Module:
        """It has BatchNorm only where the encoder has, which keeps a transformer free of it."""
        norm = any(isinstance(module, nn.BatchNorm2d) for module in encoder.modules())
        return projection_head(encoder.feature_width, self.settings, norm=norm, activation=nn.GELU)

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        embeddings = self.by_view(self.head, features)
        return {
            "embeddings": embeddings,
            "scores": self.prototypes(embeddings),
            "targets": self.by_view(self.teacher, views[: self.settings.full_views]),
        }

    def losses(self, outputs: Tensors) -> Tensors:
        logits = outputs["scores"] / self.settings.temperature
        errors = crossed_entropy(logits, self.soft_targets(outputs))
        return {"distillation": self.mean_of_rows(errors)}

    def soft_targets(self, outputs: Tensors) -> Tensor:
        centred = outputs["targets"].detach() - self.centre
        return (centred / self.settings.target_temperature).softmax(2)

    def begin_step(self, progress: float) -> None:
        self.prototypes.schedule(progress)
        self.teacher.schedule(progress)

    def end_step(self, update: Update) -> None:
        self.teacher.update_ema(update)
        total = self.sum_over_ranks(update.outputs["targets"].mean(1).sum(0))
        moved = self.centre.lerp(total / self.run.train.batch_size, 1 - CENTRE_MOMENTUM)
        update.write(self.centre, moved)
