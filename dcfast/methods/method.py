"""What a method is: heads on the encoder's features, and a loss over the whole batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dcfast.config import Config
from dcfast.engine.batchnorm import each_view
from dcfast.engine.task import Tensors, Update
from dcfast.models.backbone import Backbone
from dcfast.models.heads import projection_head
from dcfast.runtime.world import World


class Method(nn.Module, ABC):
    """Its outputs are shaped (samples, views, width), and `embeddings` is always among them."""

    def __init__(self, encoder: Backbone, config: Config, world: World) -> None:
        super().__init__()
        self.config, self.settings, self.world = config, config.method, world
        self.row_counts = world.row_counts(config.train.batch_size)
        self.head = self.build_head(encoder)

    def build_head(self, encoder: Backbone) -> nn.Module:
        return projection_head(encoder.feature_width, self.settings)

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        return {"embeddings": by_view(self.head, features)}

    @abstractmethod
    def losses(self, outputs: Tensors) -> Tensors:
        """The terms whose sum is the loss of all ranks' samples."""

    def soft_targets(self, outputs: Tensors) -> Tensor | None:
        """The distributions that the views learn to predict, in a method that has them."""
        return None

    def begin_step(self, progress: float) -> None:
        """Set what follows a schedule. `progress` runs from 0 towards 1."""

    def end_step(self, update: Update) -> None:
        """Move what follows the weights or the outputs."""


def by_view(network: Callable[[Tensor], Tensor], views: Sequence[Tensor]) -> Tensor:
    return torch.stack(each_view(network, views), dim=1)


def crossed_cosine(predictions: Tensor, targets: Tensor) -> Tensor:
    """For each sample, the mean cosine of each of two views' predictions and the other's target."""
    return (F.normalize(predictions, dim=2) * F.normalize(targets, dim=2).flip(1)).sum(2).mean(1)


def crossed_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """For each sample, the mean cross-entropy of every view against every other view's target."""
    surprise = -logits.log_softmax(2)
    views, targeted = logits.shape[1], targets.shape[1]
    others = surprise.sum(1, keepdim=True) - surprise[:, :targeted]
    return (targets * others).sum((1, 2)) / (targeted * (views - 1))
