"""Distillation, which is ours and not the paper's: predict a frozen teacher's features.

The teacher sees each whole image once, before training, and every view is pulled towards that.
"""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from dcfast.engine.task import Tensors
from dcfast.methods.method import Method, MethodSettings, by_view
from dcfast.models.backbone import Backbone
from dcfast.models.heads import MAX_WIDTH, Layers, projection_head
from dcfast.settings import WeightsSource, setting


class DistillSettings(MethodSettings):
    name: Literal["distill"] = "distill"
    # Coloring would double the views and add a target stage, so it has to be asked for.
    coloring_weight = 0.0

    width: int = setting(
        1024, "The head's hidden width. Its output has the teacher's.", ge=2, le=MAX_WIDTH
    )
    layers: Layers = 1
    teacher: WeightsSource = setting(
        "vit_small_patch14_dinov2.lvd142m", "The frozen encoder, named as `model.weights` is."
    )
    teacher_size: int | None = setting(
        None,
        "The side of the teacher's images. Unset, the size that dcfast trained it at, or else 224. "
        "Where `data.image_size` is a rectangle, it gets as many pixels in that shape.",
        ge=16,
        le=2048,
    )

    @property
    def full_views(self) -> int:
        return 1


class Distill(Method):
    settings: DistillSettings

    def build_head(self, encoder: Backbone) -> nn.Module:
        assert self.run.teacher_features is not None
        hidden = self.settings.hidden_width or self.settings.width
        widths = {"hidden_width": hidden, "width": self.run.teacher_features.shape[1]}
        inputs = hidden if self.settings.layers > 1 else encoder.feature_width
        head = projection_head(encoder.feature_width, self.settings.model_copy(update=widths))
        # Nothing standardises this output, so it needs the bias that other heads leave out.
        head[-1] = nn.Linear(inputs, widths["width"])
        return head

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        return {"embeddings": by_view(self.head, features)}

    def losses(self, outputs: Tensors) -> Tensors:
        errors = outputs["embeddings"].float() - outputs["teacher"].detach()[:, None]
        return {"distillation": self.world.mean_of_rows(errors.square().mean((1, 2)))}
