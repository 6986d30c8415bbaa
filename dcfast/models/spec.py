"""All that is needed to rebuild an encoder and to feed it."""

from collections.abc import Mapping
from statistics import fmean
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, model_serializer
from torch import Tensor

from dcfast.models.backbone import Backbone
from dcfast.models.custom import PREFIX, build_custom
from dcfast.models.names import RESNETS, TRANSFORMERS, split_name
from dcfast.models.shallow import ShallowNet
from dcfast.models.sizes import in_pixels
from dcfast.models.small import SmallNet
from dcfast.runtime.imports import importing
from dcfast_kernels.augment import Interpolation, Size, sides
from dcfast_loaders import ORDINARY, Fit, PixelFormat, Preprocessing

# The standard stem shrinks its input four times, which leaves too little of an image this small.
LARGEST_SMALL_IMAGE = 64
SMALL_NETS: dict[str, type[SmallNet | ShallowNet]] = {"small": SmallNet, "shallow": ShallowNet}
BUILT_IN = (*SMALL_NETS, *RESNETS)
"""The backbones that dcfast builds itself. They take images of any size."""


def _from_record(value: Any) -> Any:
    return PixelFormat.from_record(value) if isinstance(value, dict) else value


StoredFormat = Annotated[
    PixelFormat, BeforeValidator(_from_record), PlainSerializer(PixelFormat.as_record)
]


class EncoderSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    backbone: str
    small_stem: bool
    image_size: Size
    fit: Fit = "crop"
    """Files of formats 1 and 2 lack it, and their encoders cropped."""
    eval_crop: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pixel_format: StoredFormat | None = None
    """None in files from before formats were stored, whose reading of images must not change."""
    interpolation: Interpolation = "bicubic"
    trim: float = 1.0
    """The share that is kept of a squashed or padded image. Some of timm's models lose an edge."""

    @model_serializer(mode="wrap")
    def _without_unused(self, serialise: Any) -> dict[str, Any]:
        """Digests of a spec are stored, so these fields are written only where they matter."""
        fields = type(self).model_fields
        unused = [n for n in ("interpolation", "trim") if getattr(self, n) == fields[n].default]
        return {name: value for name, value in serialise(self).items() if name not in unused}

    @property
    def format(self) -> PixelFormat:
        return self.pixel_format or PixelFormat(revision=1)

    @property
    def reduces_large_images(self) -> bool:
        return self.pixel_format is not None

    @property
    def channels(self) -> int:
        return self.format.channels

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.channels, *sides(self.image_size)

    @property
    def preprocessing(self) -> Preprocessing:
        """What every image that is not augmented goes through, once it is read in `format`."""
        return Preprocessing(
            size=self.image_size,
            fit=self.fit,
            crop_fraction=self.eval_crop,
            trim=self.trim,
            interpolation=self.interpolation,
            mean=self.mean,
            std=self.std,
            reduce_large=self.reduces_large_images,
        )

    @property
    def kept_share(self) -> float:
        """How much of the resized image the network sees, each way."""
        return self.eval_crop if self.fit == "crop" else self.trim

    @property
    def fit_in_words(self) -> str:
        """What is done to an image, as the end of a sentence."""
        size = in_pixels(self.image_size)
        share = f" (the central {self.kept_share:.1%} each way)" if self.kept_share < 1 else ""
        if self.fit == "squash":
            return f"squashed to {size}{share}" if share else f"squashed whole to {size}"
        if self.fit == "pad":
            return f"scaled whole to fit {size}, and centred on the mean colour{share}"
        return f"scaled and cropped at the centre to {size}{share}"

    def with_format(self, format: PixelFormat | None) -> Self:
        """Statistics for another number of channels give each one their average, as in timm."""
        channels = (format or ORDINARY).channels
        statistics = {
            name: values if len(values) == channels else (fmean(values),) * channels
            for name, values in (("mean", self.mean), ("std", self.std))
        }
        return self.model_copy(update={"pixel_format": format, **statistics})

    def build(self, weights: Mapping[str, Tensor] | None = None) -> Backbone:
        """A new encoder that holds `weights`, or else is initialised from torch's generator."""
        encoder = self._build_random()
        if weights is not None:
            encoder.load_state_dict(weights)
        return encoder

    def _build_random(self) -> Backbone:
        if self.backbone in SMALL_NETS:
            return SMALL_NETS[self.backbone](self.channels)
        if self.backbone in RESNETS:
            with importing():
                from dcfast.models.resnet import ResNet  # torchvision takes a second to import.

            return ResNet(self.backbone, self.channels, small_stem=self.small_stem)
        if self.is_custom or self.is_transformers:
            return build_custom(self.backbone, self.image_shape)
        with importing():
            from dcfast.models.timm_backbone import build_timm  # So does timm.

        return build_timm(
            self.timm_name, self.image_size, self.channels, small_stem=self.small_stem
        )

    @property
    def is_custom(self) -> bool:
        return self.backbone.startswith(PREFIX)

    @property
    def is_transformers(self) -> bool:
        return self.backbone.removeprefix(PREFIX).startswith(TRANSFORMERS)

    @property
    def architecture(self) -> str:
        """The backbone's name without its arguments."""
        if self.is_custom:
            return self.backbone.partition("(")[0].partition(" ")[0]
        return split_name(self.backbone)[0]

    @property
    def timm_name(self) -> str:
        return self.backbone.removeprefix("timm/")

    def restore(self, weights: Mapping[str, Tensor]) -> Backbone:
        """An encoder that holds exactly `weights`, ready for inference."""
        return self.build(weights).eval()
