"""BYOL (Grill et al., 2020): predict a slowly moving teacher's embedding of the other view."""

from collections.abc import Sequence

from torch import Tensor, nn

from dcfast.config import Config
from dcfast.engine.task import Tensors, Update
from dcfast.methods.method import Method, by_view, crossed_cosine
from dcfast.methods.teacher import Teacher
from dcfast.models.backbone import Backbone
from dcfast.models.heads import prediction_head
from dcfast.runtime.world import World


class Byol(Method):
    def __init__(self, encoder: Backbone, config: Config, world: World) -> None:
        super().__init__(encoder, config, world)
        self.predictor = prediction_head(self.settings.width, self.settings.predictor_width)
        self.teacher = Teacher(nn.Sequential(encoder, self.head), self.settings.momentum)

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        embeddings = by_view(self.head, features)
        return {
            "embeddings": embeddings,
            "predictions": by_view(self.predictor, embeddings.unbind(1)),
            "targets": by_view(self.teacher, views),
        }

    def losses(self, outputs: Tensors) -> Tensors:
        cosines = crossed_cosine(
            outputs["predictions"].float(), outputs["targets"].detach().float()
        )
        # The squared distance between unit vectors, summed over both directions.
        return {"prediction": 4 - 4 * self.world.mean_of_rows(cosines)}

    def begin_step(self, progress: float) -> None:
        self.teacher.schedule(progress)

    def end_step(self, update: Update) -> None:
        self.teacher.follow(update)
