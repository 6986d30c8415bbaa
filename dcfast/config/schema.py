"""Every setting, with its default, its range and its meaning."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dcfast.config.evaluation import EvalSettings
from dcfast.config.methods import ColoringSettings, MethodSettings, TargetSettings
from dcfast.config.section import (
    Location,
    NamedSection,
    OptionalLocation,
    Positive,
    Probability,
    Section,
    setting,
)

# Local views are 96 pixels beside full ones of 224, as in SwAV and DINO.
LOCAL_SIDE_SHARE = 3 / 7
SMALLEST_VIEW = 16
# Each size is compiled and tuned afresh, so there are few of them.
SIZE_STAGES = 4
SIZE_MULTIPLE = 8


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the smaller bound comes first")
    return pair


def _on_unit_scale(statistics: tuple[float, float, float]) -> tuple[float, float, float]:
    if not all(0 <= value <= 1 for value in statistics):
        raise ValueError("pixels run from 0 to 1 here, so divide statistics of 0 to 255 by 255")
    return statistics


Fraction = Annotated[float, Field(gt=0, le=1)]
Sigma = Annotated[float, Field(gt=0, le=8)]


class RunSettings(Section):
    dir: Location = setting(..., "The run folder. Unset, `runs/` and the recipe's name.", free=True)
    seed: int = setting(0, "Fixes the weights, the sample order and every view.", ge=0, lt=2**32)
    log_every: int = setting(50, "Steps between lines of the log.", ge=1, free=True)
    stop_after_steps: int = setting(
        0, "Checkpoint and stop at this step, schedule unchanged. 0: run on.", ge=0, free=True
    )
    profile: bool = setting(
        False, "Trace 20 steps into `trace.json`, and log where their time goes.", free=True
    )


class DataSettings(Section):
    root: Location = setting(..., "The images: a folder, a list or packed data.", free=True)
    unlabelled: tuple[Location, ...] = setting(
        (), "Further folders or lists of images, which join pre-training alone.", free=True
    )
    classes: OptionalLocation = setting(
        None, "A file that lists the classes to keep, or the name of a bundled list.", free=True
    )
    hold_out: bool = setting(
        False,
        "Train on four fifths of the training images and score the rest, for choosing settings.",
    )
    loader: Literal["auto", "resident", "folder", "dali", "ffcv"] = setting(
        "auto", "How images are read. All loaders give the same views.", free=True
    )
    workers: int | None = setting(
        None, "Decoding workers for each rank. Unset, its share of the cores.", ge=0, free=True
    )
    image_size: int = setting(224, "The side of a view, in pixels.", ge=SMALLEST_VIEW, le=2048)
    eval_crop: Fraction = setting(0.875, "The share of the short side that evaluation keeps.")
    mean: Annotated[tuple[float, float, float], AfterValidator(_on_unit_scale)] = setting(
        (0.485, 0.456, 0.406), "Subtracted from RGB in 0–1."
    )
    std: Annotated[tuple[Positive, Positive, Positive], AfterValidator(_on_unit_scale)] = setting(
        (0.229, 0.224, 0.225), "Divides RGB next."
    )


class ViewSettings(Section):
    crop_scale: Annotated[tuple[Fraction, Fraction], AfterValidator(_ascending)] = setting(
        (0.08, 1.0), "The least and greatest share of the area that a crop keeps."
    )
    local_crop_scale: Annotated[tuple[Fraction, Fraction], AfterValidator(_ascending)] = setting(
        (0.05, 0.4), "The same for `method.local_views`, whose side is 3/7 of a full view's."
    )
    interpolation: Literal["bicubic", "bilinear"] = setting("bicubic", "How crops are resized.")
    flip: Probability = setting(0.5, "The chance of a left-right flip.")
    jitter: Probability = setting(0.8, "The chance of colour jitter.")
    brightness: Probability = setting(0.4, "The jitter's range in brightness.")
    contrast: Probability = setting(0.4, "The jitter's range in contrast.")
    saturation: Probability = setting(0.2, "The jitter's range in saturation.")
    hue: float = setting(0.1, "The jitter's range in hue.", ge=0, le=0.5)
    gray: Probability = setting(0.2, "The chance of turning gray.")
    blur: tuple[Probability, Probability] = setting((1.0, 0.1), "Each view's chance of a blur.")
    blur_sigma: Annotated[tuple[Sigma, Sigma], AfterValidator(_ascending)] = setting(
        (0.1, 2.0), "The range of the blur's σ, in pixels."
    )
    solarize: tuple[Probability, Probability] = setting(
        (0.0, 0.2), "Each view's chance of being solarised."
    )


class ModelSettings(Section):
    backbone: str = setting(
        "resnet18", "The encoder: `resnet18`, `resnet50`, `small`, or the name of a timm model."
    )
    weights: OptionalLocation = setting(
        None, "A run or an encoder file to start from. It implies the backbone.", free=True
    )
    stem: Literal["auto", "small", "standard"] = setting(
        "auto",
        "`small` is a ResNet's 3×3 stem with no pooling, or 8×8 patches for a vision transformer. "
        "`auto` picks it up to 64 pixels.",
    )


class TrainSettings(Section):
    epochs: int = setting(100, "Passes over the training images.", ge=1)
    warmup_epochs: float = setting(10.0, "The rate's linear rise: half the run at most.", ge=0)
    batch_size: int = setting(256, "Images in a step, over all ranks.", ge=2)
    micro_batch_size: int = setting(
        0, "Images held in memory at once, over all ranks. 0: the whole batch.", ge=0
    )
    start_size: int | None = setting(
        None,
        "Progressive resizing: views start with this side, and grow each quarter of the run.",
        ge=SMALLEST_VIEW,
    )
    activation_checkpointing: bool = setting(
        False, "Recompute the encoder's blocks in the backward pass, to save memory.", free=True
    )
    precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto", "`auto` is bf16 autocast on a GPU that has it, and fp32 elsewhere.", free=True
    )

    @model_validator(mode="after")
    def _micro_batches_fill_the_batch(self) -> Self:
        size = self.micro_batch_size
        if size and (size < 2 or self.batch_size % size):
            raise ValueError(
                f"micro_batch_size is {size}, but must be at least 2 "
                f"and divide batch_size, which is {self.batch_size}"
            )
        return self


class OptimizerSettings(NamedSection):
    defaults_by_name: ClassVar[dict[str, dict[str, Any]]] = {
        "adamw": {"lr": 1e-3, "weight_decay": 0.05},
        "sgd": {"lr": 0.03},
    }

    name: Literal["lars", "adamw", "sgd"] = setting(
        "lars", "Switching it by a flag brings that optimiser's defaults for this whole section."
    )
    lr: Positive = setting(0.3, "The peak rate for each 256 samples of a batch.")
    batch_power: float = setting(
        1.0, "The peak rate is `lr` × (batch size / 256) to this power.", ge=0, le=1
    )
    weight_decay: float = setting(1e-4, "Never applied to biases and norms.", ge=0)
    decay_embeddings: bool = setting(
        False, "Also decay what a timm model exempts, such as its position embeddings."
    )
    momentum: float = setting(0.9, "The momentum of LARS and SGD, and AdamW's β₁.", ge=0, lt=1)
    eta: Positive = setting(0.02, "LARS's trust coefficient.")
    clip: bool = setting(True, "Keep each tensor's LARS rate under the global rate.")
    loss_scale: Positive = setting(
        1.0,
        "Multiplies the gradient, and not the logged loss. Unset, LARS and SGD take 0.1 for "
        "VICReg, and about 1 over the first loss for Barlow Twins.",
    )


class EngineSettings(Section):
    zero_stage: int = setting(0, "DeepSpeed's ZeRO stage.", ge=0, le=3, free=True)
    kernels: Literal["auto", "triton", "torch", "reference"] = setting(
        "auto", "The back end of the losses and of E's accumulator.", free=True
    )
    compile: bool | None = setting(
        None, "`torch.compile` the networks. Unset, for a long stage on one GPU.", free=True
    )
    cuda_graph: bool | None = setting(
        None, "Hold the step in a CUDA graph. Unset, on one GPU without DeepSpeed.", free=True
    )
    rendezvous: OptionalLocation = setting(
        None, "A shared folder where several nodes meet. Unset, `MASTER_ADDR`.", free=True
    )


class CheckpointSettings(Section):
    every_minutes: Positive = setting(10.0, "The longest time between checkpoints.", free=True)
    every_steps: int = setting(0, "Also save at multiples of this. 0: never.", ge=0, free=True)
    keep: int = setting(2, "How many are kept. The older ones are spares.", ge=2, free=True)


class Config(Section):
    run: RunSettings
    data: DataSettings
    views: ViewSettings = ViewSettings()
    model: ModelSettings = ModelSettings()
    method: MethodSettings = MethodSettings()
    coloring: ColoringSettings = ColoringSettings()
    target: TargetSettings = TargetSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    engine: EngineSettings = EngineSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()

    @property
    def view_count(self) -> int:
        """How many views of each image pre-training draws."""
        coloring = self.coloring.view_count if self.coloring.weight else 0
        return max(self.method.full_views + self.method.local_views, coloring)

    def size_in_epoch(self, epoch: int) -> int:
        """The side of a full view. Counted from the end, so the last epoch is always full size."""
        full, epochs = self.data.image_size, self.train.epochs
        start = self.train.start_size or full
        stages_left = (epochs - 1 - epoch) * SIZE_STAGES // epochs
        size = full - (full - start) * stages_left / (SIZE_STAGES - 1)
        return full if size >= full else max(start, int(size // SIZE_MULTIPLE * SIZE_MULTIPLE))

    def local_size(self, full_size: int) -> int:
        return max(SMALLEST_VIEW, round(LOCAL_SIDE_SHARE * full_size))

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        batch, start = self.train.batch_size, self.train.start_size
        if self.target.rank > self.coloring.width:
            raise ValueError(
                f"target.rank is {self.target.rank}, "
                f"which is more than coloring.width, {self.coloring.width}"
            )
        if start and start > self.data.image_size:
            raise ValueError(
                f"train.start_size is {start}, "
                f"which is more than data.image_size, {self.data.image_size}"
            )
        if self.method.name == "wmse" and batch < 2 * self.method.width:
            raise ValueError(
                f"W-MSE needs twice as many samples as method.width, {self.method.width}, "
                f"to whiten them, but train.batch_size is {batch}"
            )
        return self
