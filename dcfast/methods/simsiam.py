"""SimSiam (Chen and He, 2021): predict the other view's embedding, which is held still."""

from collections.abc import Sequence

from torch import Tensor, nn

from dcfast.config import Config
from dcfast.engine.task import Tensors
from dcfast.methods.method import Method, by_view, crossed_cosine
from dcfast.models.backbone import Backbone
from dcfast.models.heads import prediction_head
from dcfast.runtime.world import World


class Simsiam(Method):
    def __init__(self, encoder: Backbone, config: Config, world: World) -> None:
        super().__init__(encoder, config, world)
        self.head = nn.Sequential(self.head, nn.BatchNorm1d(self.settings.width, affine=False))
        self.predictor = prediction_head(self.settings.width, self.settings.predictor_width)

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        embeddings = by_view(self.head, features)
        predictions = by_view(self.predictor, embeddings.unbind(1))
        return {"embeddings": embeddings, "predictions": predictions}

    def losses(self, outputs: Tensors) -> Tensors:
        targets = outputs["embeddings"].float()
        if self.settings.stop_gradient:
            targets = targets.detach()
        cosines = crossed_cosine(outputs["predictions"].float(), targets)
        return {"prediction": -self.world.mean_of_rows(cosines)}
