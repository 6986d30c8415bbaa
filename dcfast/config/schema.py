"""A run's settings as a whole, and the sections that no one component owns."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    SerializeAsAny,
    WithJsonSchema,
    model_validator,
)

from dcfast.engine.settings import (
    OPTIMIZER_DEFAULTS,
    SMALLEST_VIEW,
    CheckpointSettings,
    EngineSettings,
    OptimizerSettings,
    TrainSettings,
)
from dcfast.methods import DEFAULT_METHOD, METHODS
from dcfast.methods.coloring import ColoringSettings
from dcfast.methods.method import MethodSettings
from dcfast.models.sizes import as_flag, as_size
from dcfast.models.spec import LARGEST_SMALL_IMAGE, EncoderSpec
from dcfast.settings import (
    CLASSIFIERS,
    EVALUATIONS,
    PRETRAIN,
    RUN,
    TRAINED_EVALUATIONS,
    Location,
    OptionalLocation,
    OptionalWeights,
    Positive,
    Probability,
    Section,
    setting,
)
from dcfast_kernels.augment import MAX_CHANNELS, Interpolation, Size, sides
from dcfast_loaders import Fit, PixelFormat

# VAEs that have had fewer steps are close to random networks. One epoch of 16,000 images, the
# shortest stage of the published studies, is just longer.
MIN_TARGET_STEPS = 60
PRETRAINED_LR_SCALE = 0.1
LARGEST_VIEW = 2048


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the smaller bound comes first")
    return pair


def _unnested(values: Any) -> Any:
    """`[[0, 1], [0, 2]]` is the natural way to write two pairs in a recipe or in Python."""
    if not isinstance(values, list | tuple):
        return values
    return tuple(v for item in values for v in (item if isinstance(item, list) else [item]))


def _ascending_pairs(values: tuple[float, ...]) -> tuple[float, ...]:
    if len(values) % 2 or any(values[n] >= values[n + 1] for n in range(0, len(values), 2)):
        raise ValueError("it takes pairs of black and white, each with the smaller value first")
    return values


def _image_size(value: Any) -> Size:
    pair = value if isinstance(value, list | tuple) else (value, value)
    if len(pair) != 2 or not all(
        isinstance(side, int) and SMALLEST_VIEW <= side <= LARGEST_VIEW for side in pair
    ):
        raise ValueError(
            "it takes one side, or a height and a width such as 64,400, in whole numbers from "
            f"{SMALLEST_VIEW} to {LARGEST_VIEW}"
        )
    return as_size(pair)


def _of_chosen_method(values: Any) -> Any:
    """The registry is asked each time, since a method may join it at any time."""
    if not isinstance(values, dict):
        return values
    chosen = METHODS.settings(values.get("name", DEFAULT_METHOD.name))
    return chosen.model_validate_json(json.dumps(values, default=str), strict=True)


AnyMethodSettings = Annotated[SerializeAsAny[MethodSettings], BeforeValidator(_of_chosen_method)]
_SIDE = {"type": "integer", "minimum": SMALLEST_VIEW, "maximum": LARGEST_VIEW}
ImageSize = Annotated[
    Size,
    PlainValidator(_image_size),
    PlainSerializer(as_size),
    WithJsonSchema({"anyOf": [_SIDE, {"type": "array", "prefixItems": [_SIDE, _SIDE]}]}),
]
Ranges = Annotated[tuple[float, ...], BeforeValidator(_unnested), AfterValidator(_ascending_pairs)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Sigma = Annotated[float, Field(gt=0, le=8)]


class RunSettings(Section):
    read_by = RUN

    dir: Location = setting(
        ..., "The run folder. Unset, `runs/` and the recipe's name.", resumable=True
    )
    seed: int = setting(
        0, "Fixes the weights, the sample order and every view.", RUN | EVALUATIONS, ge=0, lt=2**32
    )
    log_every: int = setting(
        50, "Steps between lines of the log.", RUN | TRAINED_EVALUATIONS, ge=1, resumable=True
    )
    stop_after_steps: int = setting(
        0,
        "Checkpoint and stop at this step, schedule unchanged. 0 runs on.",
        RUN | TRAINED_EVALUATIONS,
        ge=0,
        resumable=True,
    )
    loggers: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = setting(
        ("tensorboard",),
        "Where metrics go besides the JSON lines.",
        RUN | TRAINED_EVALUATIONS,
        resumable=True,
    )
    profile: bool = setting(
        False, "Trace 20 steps into `trace.json`, and log where their time goes.", resumable=True
    )


class DataSettings(Section):
    read_by = RUN

    root: OptionalLocation = setting(
        None, "The images: a folder, a list or packed data.", RUN | EVALUATIONS, resumable=True
    )
    unlabelled: tuple[Location, ...] = setting(
        (), "Further folders or lists of images, which join pre-training alone.", resumable=True
    )
    classes: OptionalLocation = setting(
        None,
        "A file that lists the classes to keep, or the name of a bundled list.",
        RUN | CLASSIFIERS,
        resumable=True,
    )
    label_column: str | None = setting(
        None,
        "The column of labels, where a table of the images leaves that open.",
        RUN | CLASSIFIERS,
        resumable=True,
    )
    hold_out: bool = setting(
        False,
        "Train on four fifths of the training images and score the rest, for choosing settings.",
        RUN | CLASSIFIERS,
    )
    loader: Literal["auto", "resident", "folder", "dali", "ffcv"] = setting(
        "auto",
        "How images are read. All loaders give the same views.",
        RUN | {"finetune"},
        resumable=True,
    )
    workers: int | None = setting(
        None,
        "Decoding workers for each rank. Unset, its share of the cores.",
        RUN | EVALUATIONS,
        ge=0,
        resumable=True,
    )
    image_size: ImageSize = setting(
        224,
        "The network's input in pixels: one side, or a height and a width such as `64,400`.",
        RUN | EVALUATIONS,
    )
    fit: Fit = setting(
        "squash",
        "How an image of another shape becomes that input. `squash` resizes each side on its own, "
        "`pad` adds borders of the colour `mean`, and `crop` keeps only the centre.",
        RUN | CLASSIFIERS,
    )
    eval_crop: Fraction = setting(
        0.875,
        "The share of the short side that `crop` keeps in evaluation. Giving less than 1 selects "
        "`crop`, unless `fit` is given with it.",
        RUN | CLASSIFIERS,
    )
    bands: tuple[Annotated[int, Field(ge=0)], ...] = setting(
        (),
        "The bands to use, counted from 0. Unset, those of the encoder, or else all.",
        RUN | EVALUATIONS,
        max_length=MAX_CHANNELS,
    )
    range: Ranges = setting(
        (),
        "The values that become black and white: one pair, or a pair for each band in use. Unset, "
        "the encoder's, or else measured on images of more than 8 bits.",
        RUN | EVALUATIONS,
    )
    mean: tuple[float, ...] = setting(
        (0.485, 0.456, 0.406),
        "Subtracted from each channel in 0–1. One value serves all channels, and so does the "
        "average of three where the images have another number.",
        min_length=1,
    )
    std: tuple[Positive, ...] = setting(
        (0.229, 0.224, 0.225), "Divides each channel next, and is given likewise.", min_length=1
    )

    @property
    def framing(self) -> dict[str, Any]:
        """The fields of an encoder's spec that say what it sees of an image."""
        share = self.eval_crop if self.fit == "crop" else 1.0
        return {"image_size": self.image_size, "fit": self.fit, "eval_crop": share}


class ViewSettings(Section):
    read_by = RUN | {"finetune"}

    crop_scale: Annotated[tuple[Fraction, Fraction], AfterValidator(_ascending)] = setting(
        (0.08, 1.0), "The least and greatest share of the area that a crop keeps."
    )
    local_crop_scale: Annotated[tuple[Fraction, Fraction], AfterValidator(_ascending)] = setting(
        (0.05, 0.4),
        "The same for `method.local_views`, whose sides are 3/7 of a full view's.",
        PRETRAIN | {"finetune"},
    )
    interpolation: Literal["bicubic", "bilinear"] = setting("bicubic", "How crops are resized.")
    flip: Probability = setting(0.5, "The chance of a left-right flip.")
    vertical_flip: Probability = setting(0.0, "The chance of a top-bottom flip.")
    quarter_turns: Probability = setting(
        0.0,
        "The chance of a turn by 0°, 90°, 180° or 270°. At 1, all four are as likely. "
        "A view that is not square turns only by 0° or 180°.",
    )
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
    read_by = RUN

    backbone: str = setting(
        "resnet18",
        "The encoder: `resnet18`, `resnet50`, `small`, `shallow`, or a timm model's name.",
    )
    weights: OptionalWeights = setting(
        None,
        "Where the encoder starts: a run, an export, a model of timm or transformers, or a "
        "checkpoint. It implies the backbone and the normalisation.",
        resumable=True,
    )
    stem: Literal["auto", "small", "standard"] = setting(
        "auto",
        "`small` is a ResNet's 3×3 stem with no pooling, or 8×8 patches for a vision transformer. "
        "`auto` picks it up to a short side of 64 pixels.",
    )


class TargetSettings(Section):
    read_by = RUN

    kind: Literal["vae", "autoencoder", "identity", "power_law"] = setting(
        "vae",
        "What E is taken from. The last two train nothing: `identity` is a control, and "
        "`power_law` (ours) has eigenvalues that fall as 1/n, in random directions.",
    )
    epochs: int = setting(5, "Epochs of training for the VAEs.", ge=1)
    min_steps: int = setting(
        MIN_TARGET_STEPS,
        "Small data gets more epochs, to reach this many steps, and at least `lr` at any batch "
        "size. Giving `target.epochs` as a flag makes it 0.",
        ge=0,
    )
    lr: Positive = setting(1e-3, "Their AdamW learning rate, for each 256 samples of a batch.")
    kl_weight: float = setting(0.02, "The KL term's weight against the squared error.", ge=0)
    inputs: Literal["auto", "plain", "standardized"] = setting(
        "auto",
        "What the VAEs see. `standardized` (ours) takes away each view's mean colour and contrast. "
        "`auto` picks it where two views have clearly more in common that way.",
    )
    require_signal: Literal["auto", "always", "never"] = setting(
        "auto",
        "Train with λ = 0 if E is no more than chance. `auto` makes an exception of a file that "
        f"you name, and of a stage that you cut below {MIN_TARGET_STEPS} steps.",
    )
    basis: Literal["learnt", "aligned", "random"] = setting(
        "learnt",
        "E's singular vectors. `aligned` (ours) turns the second VAE's latents to match the "
        "first's. `random` is a control, which keeps only E's spectrum.",
    )
    spectrum_power: float = setting(
        1.0, "Ours: raise E's singular values to this power, and keep their sum.", gt=0, le=1
    )
    rank: int | None = setting(
        None,
        "Store E as factors of this rank. 0 keeps it whole. Unset, it is stored as factors where "
        "that loses under 0.1% of its norm and is faster.",
        ge=0,
    )


class AdapterSettings(Section):
    """Ours: a linear layer over the encoder's stages, which is solved for and not trained."""

    rank: int = setting(
        0, "The directions that each part of the adapter keeps. 0 is no adapter.", ge=0, le=2048
    )
    labels: bool = setting(
        True, "Let the training images' labels, if any, choose its stages, views and target."
    )
    turns: float | None = setting(
        None,
        "The weight of a turned and mirrored view. At 0, orientation counts. Unset, it is chosen.",
        ge=0,
        le=100,
    )
    teachers: bool = setting(
        True,
        "Use the method's teachers. If not, none is opened, and the adapter is what it learns.",
    )
    images: int = setting(20_000, "The most images that it is solved from.", ge=2)


class EvalSettings(Section):
    """None of these changes what is trained."""

    knn: bool = setting(
        True, "Score kNN before and after pre-training, and probe during it.", resumable=True
    )
    probe_every: int | None = setting(
        None,
        "Steps between online probes. 0: never. Unset, a twentieth of the run and at least 200.",
        ge=0,
        resumable=True,
    )
    steps: int | None = setting(
        None,
        "The steps of a trained evaluation. Unset, its protocol's.",
        TRAINED_EVALUATIONS,
        ge=1,
        resumable=True,
    )
    protocol: Literal["fast", "paper"] = setting(
        "fast",
        "The linear probe: a sweep over learning rates, or the paper's 500 epochs.",
        frozenset({"linear"}),
        resumable=True,
    )
    label_fraction: float = setting(
        1.0,
        "The share of each class's labels that an evaluation may use.",
        CLASSIFIERS,
        gt=0,
        le=1,
        resumable=True,
    )


class Config(Section):
    run: RunSettings
    data: DataSettings
    views: ViewSettings = ViewSettings()
    model: ModelSettings = ModelSettings()
    method: AnyMethodSettings = DEFAULT_METHOD
    coloring: ColoringSettings = ColoringSettings()
    target: TargetSettings = TargetSettings()
    adapter: AdapterSettings = AdapterSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    engine: EngineSettings = EngineSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    _pixel_format: PixelFormat | None = PrivateAttr(None)
    _interpolation: Interpolation = PrivateAttr("bicubic")

    @property
    def pixel_format(self) -> PixelFormat | None:
        """What the images and `data.bands` and `data.range` came to, which is no setting.

        It is None until they have been looked at, and in a run from before formats were stored.
        """
        return self._pixel_format

    def with_format(self, format: PixelFormat | None) -> Self:
        train = self.train
        # bf16 holds 8 bits, and so would round deep pixels as they enter the network.
        if format and format.keeps_depth and train.precision == "auto":
            train = train.model_copy(update={"precision": "fp32"})
        config = self.model_copy(update={"train": train})
        config._pixel_format = format
        return config

    def with_interpolation(self, interpolation: Interpolation) -> Self:
        """How the encoder's whole images are resized, which its starting weights decide."""
        config = self.model_copy()
        config._interpolation = interpolation
        return config

    @property
    def encoder_spec(self) -> EncoderSpec:
        stem, small_image = self.model.stem, min(sides(self.data.image_size)) <= LARGEST_SMALL_IMAGE
        return EncoderSpec(
            backbone=self.model.backbone,
            small_stem=stem == "small" or (stem == "auto" and small_image),
            mean=self.data.mean,
            std=self.data.std,
            interpolation=self._interpolation,
            **self.data.framing,
        ).with_format(self.pixel_format)

    @property
    def view_count(self) -> int:
        """How many views of each image pre-training draws."""
        coloring = self.coloring.view_count if self.coloring.weight else 0
        return max(self.method.full_views + self.method.small_views, coloring)

    @model_validator(mode="after")
    def _derive_and_check(self) -> Self:
        """Every value that follows from others is worked out here, and nowhere else."""
        method = self.method.for_batch(self.train.batch_size)
        optimizer = self.optimizer.with_derived(
            **OPTIMIZER_DEFAULTS[self.optimizer.name],
            # These two ignore the gradient's size.
            loss_scale=1.0 if self.optimizer.name in ("adamw", "muon") else method.loss_scale,
            encoder_lr_scale=PRETRAINED_LR_SCALE if self.model.weights else 1.0,
        )
        coloring = self.coloring.for_method(method)
        vars(self).update(method=method, optimizer=optimizer, coloring=coloring)

        if self.train.frozen_batchnorm and not self.model.weights:
            raise ValueError(
                "train.frozen_batchnorm needs model.weights, whose statistics it keeps"
            )
        if self.train.frozen_batchnorm and self.train.recalibrate_batchnorm:
            raise ValueError(
                "train.recalibrate_batchnorm would replace what train.frozen_batchnorm keeps"
            )
        needs_adapter = {
            "train.epochs cannot be 0": not self.train.epochs,
            "adapter.teachers cannot be false": not self.adapter.teachers,
        }
        for fault, is_asked in needs_adapter.items():
            if is_asked and not (self.adapter.rank and self.model.weights):
                raise ValueError(f"{fault}, except in a run with model.weights and an adapter.rank")
        if (self.target.rank or 0) > self.coloring.width:
            raise ValueError(
                f"target.rank is {self.target.rank}, "
                f"which is more than coloring.width, {self.coloring.width}"
            )
        limit, name = self.data.image_size, "data.image_size"
        for key in ("view_size", "start_size"):
            side = getattr(self.train, key)
            if side and side > min(sides(limit)):
                raise ValueError(
                    f"train.{key} is {side}, which is more than {name}, {as_flag(limit)}"
                )
            if side:
                limit, name = side, f"train.{key}"
        return self
