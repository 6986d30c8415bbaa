"""What a method is: its settings, heads on the encoder's features, and a loss over the batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from dcfast.engine.batchnorm import each_view
from dcfast.engine.settings import TrainSettings
from dcfast.engine.task import Tensors, Update
from dcfast.models.backbone import Backbone
from dcfast.models.heads import HeadSettings, projection_head
from dcfast.runtime.world import World
from dcfast.settings import WeightsSource, setting
from dcfast_kernels import Backend

MOST_TEACHERS = 4
MOST_VIEWS = 16
Temperature = Annotated[
    float, Field(gt=0, description="Divides the similarities before the softmax.")
]


class MethodSettings(HeadSettings):
    """The keys under `method.`. A subclass gives `name` a default, which selects its method."""

    name: str = ""
    coloring_weight: ClassVar[float] = 0.0
    """λ. The methods' gradients differ in size by thousands of times, so each has its own, which
    gives coloring about the same share of the first step's gradient at the tap. At 0, coloring
    has to be asked for."""

    @property
    def full_views(self) -> int:
        return 2

    @property
    def small_views(self) -> int:
        return 0

    @property
    def shares_networks(self) -> bool:
        """Whether all views go through one encoder."""
        return True

    @property
    def loss_scale(self) -> float:
        """Brings the gradient to a size that SGD can follow, as LARS does for biases and norms."""
        return 1.0

    @property
    def relative_loss(self) -> float:
        """The loss's size beside the one that λ is for. A mean does not grow with the width."""
        return 1.0

    def for_batch(self, batch_size: int) -> Self:
        """These settings fitted to a batch. Raises ValueError where they cannot be."""
        return self


class ManyViewSettings(MethodSettings):
    """The settings of a method that takes any number of views."""

    views: int = setting(2, "Full-size views of each image.", ge=2, le=MOST_VIEWS)
    local_views: int = setting(0, "Small views besides the full ones.", ge=0, le=MOST_VIEWS)

    @property
    def full_views(self) -> int:
        return self.views

    @property
    def small_views(self) -> int:
        return self.local_views

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """For a loss of two views. All pairs would cost the square of their number.

        Each full view meets the next, in a ring, and each small view meets one full view.
        """
        full = self.views
        ring = [(view, (view + 1) % full) for view in range(full if full > 2 else 1)]
        return ring + [(view % full, view) for view in range(full, full + self.local_views)]


class TeacherSettings(MethodSettings):
    """The settings of a method that learns from a frozen encoder, by `run.teacher_features()`."""

    teacher: WeightsSource = setting(
        "vit_small_patch14_dinov2.lvd142m", "The frozen encoder, named as `model.weights` is."
    )
    more_teachers: tuple[WeightsSource, ...] = setting(
        (), "Further teachers, whose features join the first one's.", max_length=MOST_TEACHERS - 1
    )
    teacher_size: int | None = setting(
        None,
        "The side of the teachers' images. Unset, the size that dcfast trained it at, or else 224.",
        ge=16,
        le=2048,
    )


def _no_teacher() -> Tensor:
    raise TypeError("Only a method whose settings are TeacherSettings has a teacher.")


@dataclass(frozen=True)
class RunContext:
    """What a loss needs to know of the run that it is in."""

    train: TrainSettings
    kernels: Backend
    world: World
    teacher_features: Callable[[], Tensor] = _no_teacher
    """Gives the teachers' standardised features, or an adapter's, for each training image."""

    @property
    def loss_options(self) -> dict[str, Any]:
        """For the fused losses, so that they span all ranks and never wait."""
        counts = self.world.row_counts(self.train.batch_size)
        return {"group": self.world.group, "row_counts": counts, "backend": self.kernels}


class Method(nn.Module, ABC):
    """Its outputs are shaped (samples, views, width), and `embeddings` is always among them."""

    settings: MethodSettings
    rows: Tensors
    """Tables with a row for each training image. The outputs hold the batch's rows, by name."""
    fast_paths: ClassVar[bool] = False
    """A promise that it calls its networks only through `by_view`, and keeps whatever changes in
    buffers. Several ranks then take its views in one pass, and a CUDA graph holds its step."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A parent's promise does not cover what its child adds.
        cls.fast_paths = vars(cls).get("fast_paths", False)

    def __init__(self, encoder: Backbone, settings: MethodSettings, run: RunContext) -> None:
        super().__init__()
        self.settings, self.run, self.world = settings, run, run.world
        self.rows = {}
        self.head = self.build_head(encoder)
        self.build(encoder)

    def build(self, encoder: Backbone) -> None:
        """Add whatever the method has besides its projection head."""

    def build_head(self, encoder: Backbone) -> nn.Module:
        return projection_head(encoder.feature_width, self.settings)

    def forward(self, features: Sequence[Tensor], views: Sequence[Tensor]) -> Tensors:
        return {"embeddings": self.by_view(self.head, features)}

    @abstractmethod
    def losses(self, outputs: Tensors) -> Tensors:
        """The terms whose sum is the loss of all ranks' samples."""

    def soft_targets(self, outputs: Tensors) -> Tensor | None:
        """The distributions that the views learn to predict, in a method that has them."""
        return None

    def start_from(self, features: Tensor, indices: Tensor) -> None:
        """In a run with an adapter: the starting encoder's features of some training images."""

    def begin_step(self, progress: float) -> None:
        """Set what follows a schedule. `progress` runs from 0 towards 1."""

    def end_step(self, update: Update) -> None:
        """Move what follows the weights or the outputs."""

    @staticmethod
    def by_view(network: Callable[[Tensor], Tensor], views: Sequence[Tensor]) -> Tensor:
        """The network's output for each view, as (samples, views, ...)."""
        return torch.stack(each_view(network, views), dim=1)

    def mean_of_rows(self, rows: Tensor) -> Tensor:
        """The mean over the samples of all ranks, from a value for each of this rank's."""
        return self.world.mean_of_rows(rows.flatten())

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        return self.world.all_reduce_sum(tensor)

    def gather_rows(self, rows: Tensor) -> Tensor:
        """The rows of all ranks with their gradient, in the order that one process has them."""
        return self.world.all_gather_batch(rows, self.run.train.batch_size)

    def own_rows(self, gathered: Tensor) -> Tensor:
        """This rank's share of a tensor that has a row for each sample of the whole batch."""
        return gathered[self.world.rank :: self.world.size]


def mean_over_pairs(
    loss: Callable[[Tensor, Tensor], Tensor], embeddings: Tensor, pairs: list[tuple[int, int]]
) -> Tensor:
    views = embeddings.unbind(1)
    losses = [loss(views[first], views[second]) for first, second in pairs]
    return losses[0] if len(losses) == 1 else torch.stack(losses).mean()


def crossed_cosine(predictions: Tensor, targets: Tensor) -> Tensor:
    """For each sample, the mean cosine of each of two views' predictions and the other's target."""
    return (F.normalize(predictions, dim=2) * F.normalize(targets, dim=2).flip(1)).sum(2).mean(1)


def crossed_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """For each sample, the mean cross-entropy of every view against every other view's target."""
    surprise = -logits.log_softmax(2)
    views, targeted = logits.shape[1], targets.shape[1]
    others = surprise.sum(1, keepdim=True) - surprise[:, :targeted]
    return (targets * others).sum((1, 2)) / (targeted * (views - 1))
