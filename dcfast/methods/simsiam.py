"""SimSiam (Chen and He, 2021): predict the other view's embedding, which is held still."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from dcfast.engine.task import Tensors
from dcfast.methods.method import Method, MethodSettings, crossed_cosine
from dcfast.models.backbone import Backbone
from dcfast.models.heads import PredictorWidth, prediction_head
from dcfast.settings import setting


class SimsiamSettings(MethodSettings):
    name: Literal["simsiam"] = "simsiam"
    coloring_weight = 2e-7

    predictor_width: PredictorWidth = 512
    stop_gradient: bool = setting(True, "`false` takes away SimSiam's guard against collapse.")


class Simsiam(Method):
    settings: SimsiamSettings
    fast_paths = True

    def build(self, encoder: Backbone) -> None:
        self.head = nn.Sequential(self.head, nn.BatchNorm1d(self.settings.width, affine=False))
        self.predictor = prediction_head(self.settings.width, self.settings.predictor_width)

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        embeddings = self.by_view(self.head, features)
        predictions = self.by_view(self.predictor, embeddings.unbind(1))
        return {"embeddings": embeddings, "predictions": predictions}

    def losses(self, outputs: Tensors) -> Tensors:
        targets = outputs["embeddings"].float()
        if self.settings.stop_gradient:
            targets = targets.detach()
        cosines = crossed_cosine(outputs["predictions"].float(), targets)
        return {"prediction": -self.mean_of_rows(cosines)}
