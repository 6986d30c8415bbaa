"""The settings that each part of a run takes, cut from the whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dcfast.config.keys import decides, flatten
from dcfast.config.schema import Config, RunSettings, TargetSettings, ViewSettings
from dcfast.engine.plan import Plan
from dcfast.engine.settings import (
    SMALLEST_VIEW,
    CheckpointSettings,
    EngineSettings,
    OptimizerSettings,
    TrainSettings,
)
from dcfast.methods.coloring import ColoringSettings
from dcfast.methods.method import MethodSettings, TeacherSettings
from dcfast.models.sizes import as_size
from dcfast.models.spec import EncoderSpec
from dcfast_kernels import Backend
from dcfast_kernels.augment import Size, sides
from dcfast_loaders import ViewSpec

# Local views are 96 pixels beside full ones of 224, as in SwAV and DINO.
LOCAL_SIDE_SHARE = 3 / 7
# Each size is compiled and tuned afresh, so there are few of them.
SIZE_STAGES = 4
SIZE_MULTIPLE = 8


@dataclass(frozen=True)
class Feeding:
    """Which views are drawn, and how they are read and batched."""

    spec: EncoderSpec
    views: ViewSettings
    view_count: int
    local_views: int
    """How many of the views, at the end, are small."""
    train: TrainSettings
    loader: str
    workers: int | None
    kernels: Backend
    seed: int

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(
            spec=config.encoder_spec,
            views=config.views,
            view_count=config.view_count,
            local_views=config.method.small_views,
            train=config.train,
            loader=config.data.loader,
            workers=config.data.workers,
            kernels=config.engine.kernels,
            seed=config.run.seed,
        )

    @property
    def view_size(self) -> Size:
        """That of a full view, once it has grown."""
        return self._with_short_side(self.train.view_size or min(sides(self.spec.image_size)))

    def _with_short_side(self, short: float) -> Size:
        shape = sides(self.spec.image_size)
        return as_size([round(side * short / min(shape)) for side in shape])

    def view_specs(self, count: int | None = None, size: Size | None = None) -> list[ViewSpec]:
        """The first `count` views, or all: the full ones at `size`, and then the local ones."""
        views, size = self.views, size or self.view_size
        shared = views.model_dump(exclude={"blur", "solarize", "crop_scale", "local_crop_scale"})
        specs = []
        for view in range(count or self.view_count):
            is_local = view >= self.view_count - self.local_views
            spec = ViewSpec(
                size=local_size(size) if is_local else size,
                fit=self.spec.fit,
                crop_scale=views.local_crop_scale if is_local else views.crop_scale,
                blur=views.blur[view % 2],
                solarize=0.0 if is_local else views.solarize[view % 2],
                **shared,
            )
            specs.append(spec)
        return specs

    def size_in_epoch(self, epoch: int) -> Size:
        """The size of a full view. Counted from the end, so the last epoch is always full size."""
        full, epochs = min(sides(self.view_size)), self.train.epochs
        start = self.train.start_size or full
        stages_left = (epochs - 1 - epoch) * SIZE_STAGES // epochs
        short = full - (full - start) * stages_left / (SIZE_STAGES - 1)
        short = full if short >= full else max(start, short // SIZE_MULTIPLE * SIZE_MULTIPLE)
        return self._with_short_side(short)


def local_size(full_size: Size) -> Size:
    shape = sides(full_size)
    share = max(LOCAL_SIDE_SHARE, SMALLEST_VIEW / min(shape))
    return as_size([round(share * side) for side in shape])


@dataclass(frozen=True)
class Networks:
    """What pre-training builds: the encoder, a method's heads, and coloring's."""

    spec: EncoderSpec
    method: MethodSettings
    coloring: ColoringSettings
    view_count: int
    train: TrainSettings
    kernels: Backend
    seed: int
    teachers: tuple[str | Path, ...]

    @classmethod
    def of(cls, config: Config) -> Self:
        method, teachers = config.method, tuple[str | Path, ...]()
        if isinstance(method, TeacherSettings) and config.adapter.teachers:
            teachers = method.teacher, *method.more_teachers
        return cls(
            teachers=teachers,
            spec=config.encoder_spec,
            method=config.method,
            coloring=config.coloring,
            view_count=config.view_count,
            train=config.train,
            kernels=config.engine.kernels,
            seed=config.run.seed,
        )

    @property
    def learns_from_rows(self) -> bool:
        """Whether the method has a target for each image: the teachers', or an adapter's."""
        return isinstance(self.method, TeacherSettings)

    @property
    def has_twin_encoders(self) -> bool:
        return not self.method.shares_networks and self.view_count == 2


@dataclass(frozen=True)
class Stepping:
    """What the loop takes from the settings, in any stage."""

    run: RunSettings
    train: TrainSettings
    optimizer: OptimizerSettings
    engine: EngineSettings
    checkpoint: CheckpointSettings

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.run, config.train, config.optimizer, config.engine, config.checkpoint)

    def plan(self, **own: Any) -> Plan:
        """`own` are the fields of a plan that belong to the stage, or that it sets otherwise."""
        shared: dict[str, Any] = {
            "train": self.train,
            "optimizer": self.optimizer,
            "saving": self.checkpoint,
            "seed": self.run.seed,
            "log_every": self.run.log_every,
            "engine": self.engine,
            "stop_after_steps": self.run.stop_after_steps,
        }
        return Plan(**shared | own)


@dataclass(frozen=True)
class TargetStage:
    """How E is made."""

    target: TargetSettings
    coloring: ColoringSettings
    feeding: Feeding
    stepping: Stepping
    shaping: Mapping[str, Any]
    """Every setting that E depends on, by its dotted key."""

    @classmethod
    def of(cls, config: Config) -> Self:
        shaping = {key: value for key, value in flatten(config).items() if decides(key, "target")}
        return cls(config.target, config.coloring, Feeding.of(config), Stepping.of(config), shaping)

    @property
    def batch_size(self) -> int:
        return self.feeding.train.batch_size

    @property
    def seed(self) -> int:
        return self.feeding.seed
