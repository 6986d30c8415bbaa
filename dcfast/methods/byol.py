"""BYOL (Grill et al., 2020): predict a slowly moving teacher's embedding of the other view."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from dcfast.engine.task import Tensors, Update
from dcfast.methods.ema import EmaMomentum, EmaTeacher
from dcfast.methods.method import Method, MethodSettings, crossed_cosine
from dcfast.models.backbone import Backbone
from dcfast.models.heads import HiddenWidth, Layers, PredictorWidth, Width, prediction_head


class ByolSettings(MethodSettings):
    name: Literal["byol"] = "byol"
    coloring_weight = 2e-6

    width: Width = 256
    hidden_width: HiddenWidth = 4096
    layers: Layers = 2
    predictor_width: PredictorWidth = 4096
    momentum: EmaMomentum = 0.99


class Byol(Method):
    settings: ByolSettings
    fast_paths = True

    def build(self, encoder: Backbone) -> None:
        self.predictor = prediction_head(self.settings.width, self.settings.predictor_width)
        self.teacher = EmaTeacher(nn.Sequential(encoder, self.head), self.settings.momentum)

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        embeddings = self.by_view(self.head, features)
        return {
            "embeddings": embeddings,
            "predictions": self.by_view(self.predictor, embeddings.unbind(1)),
            "targets": self.by_view(self.teacher, views),
        }

    def losses(self, outputs: Tensors) -> Tensors:
        cosines = crossed_cosine(
            outputs["predictions"].float(), outputs["targets"].detach().float()
        )
        # The squared distance between unit vectors, summed over both directions.
        return {"prediction": 4 - 4 * self.mean_of_rows(cosines)}

    def begin_step(self, progress: float) -> None:
        self.teacher.schedule(progress)

    def end_step(self, update: Update) -> None:
        self.teacher.update_ema(update)
