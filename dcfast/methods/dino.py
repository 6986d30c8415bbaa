"""DINO (Caron et al., 2021): match a teacher's centred and sharpened scores for another view."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dcfast.config import Config
from dcfast.engine.task import Tensors, Update
from dcfast.methods.method import Method, by_view, crossed_entropy
from dcfast.methods.prototypes import Prototypes
from dcfast.methods.teacher import Teacher
from dcfast.models.backbone import Backbone
from dcfast.models.heads import projection_head
from dcfast.runtime.world import World

CENTRE_MOMENTUM = 0.9


class Dino(Method):
    centre: Tensor

    def __init__(self, encoder: Backbone, config: Config, world: World) -> None:
        super().__init__(encoder, config, world)
        self.prototypes = Prototypes(config)
        student = nn.Sequential(encoder, self.head, self.prototypes)
        self.teacher = Teacher(student, self.settings.momentum)
        self.register_buffer("centre", torch.zeros(self.settings.prototypes))

    def build_head(self, encoder: Backbone) -> nn.Module:
        """It has BatchNorm only where the encoder has, which keeps a transformer free of it."""
        norm = any(isinstance(module, nn.BatchNorm2d) for module in encoder.modules())
        return projection_head(encoder.feature_width, self.settings, norm=norm, activation=nn.GELU)

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        embeddings = by_view(self.head, features)
        return {
            "embeddings": embeddings,
            "scores": self.prototypes(embeddings),
            "targets": by_view(self.teacher, views[: self.settings.full_views]),
        }

    def losses(self, outputs: Tensors) -> Tensors:
        logits = outputs["scores"] / self.settings.temperature
        errors = crossed_entropy(logits, self.soft_targets(outputs))
        return {"distillation": self.world.mean_of_rows(errors)}

    def soft_targets(self, outputs: Tensors) -> Tensor:
        centred = outputs["targets"].detach() - self.centre
        return (centred / self.settings.target_temperature).softmax(2)

    def begin_step(self, progress: float) -> None:
        self.prototypes.schedule(progress)
        self.teacher.schedule(progress)

    def end_step(self, update: Update) -> None:
        self.teacher.follow(update)
        total = self.world.sum(update.outputs["targets"].mean(1).sum(0))
        moved = self.centre.lerp(total / self.config.train.batch_size, 1 - CENTRE_MOMENTUM)
        self.centre.copy_(moved.where(update.taken, self.centre))
