"""What a model's own configuration says: its architecture, and how its images are prepared."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dcfast.errors import UserError, first_line
from dcfast.models.names import TRANSFORMERS, backbone_name, split_name
from dcfast.models.sizes import as_size
from dcfast.models.spec import BUILT_IN, EncoderSpec
from dcfast.models.transformers_backbone import name_from_config, quietly, require_transformers
from dcfast_kernels.augment import MAX_CHANNELS, Interpolation, Size, sides
from dcfast_loaders import ORDINARY, Fit, PixelFormat

CONFIG, PROCESSOR_CONFIG = "config.json", "preprocessor_config.json"
FITS_OF_TIMM: dict[str, Fit] = {"center": "crop", "squash": "squash", "border": "pad"}
# dcfast sets these itself: the head, the input, and how much is dropped in training.
NOT_KEPT = ("num_classes", "in_chans", "img_size", "dynamic_img_", "drop_", "pretrained")
TRAINERS_ENTRIES = {"mean", "std", "crop_pct", "input_size", "interpolation"}
# From this size on, ConvNeXt's processor squashes an image and does not crop it.
CONVNEXT_SQUASHES_FROM = 384
PILLOW_BILINEAR = 2
LARGEST_SIDE = 16384

Side = Annotated[int, Field(gt=0, le=LARGEST_SIDE)]


class Card(BaseModel):
    """The defaults are what nearly every trainer without labels uses."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    backbone: str
    size: Side | tuple[Side, Side] | None = None
    """What the weights were trained at, where that is known."""
    channels: int = Field(default=ORDINARY.channels, gt=0, le=MAX_CHANNELS)
    fit: Fit = "crop"
    crop_share: float = Field(default=1.0, gt=0)
    interpolation: Interpolation = "bicubic"
    mean: tuple[float, ...] = Field(default=(0.485, 0.456, 0.406), min_length=1)
    std: tuple[Annotated[float, Field(gt=0)], ...] = Field(
        default=(0.229, 0.224, 0.225), min_length=1
    )

    @property
    def is_transformers(self) -> bool:
        return self.backbone.startswith(TRANSFORMERS)

    @property
    def architecture(self) -> str:
        return split_name(self.backbone)[0]

    def spec(self, size: Size, channels: int, *, small_stem: bool = False) -> EncoderSpec:
        share, own = min(1.0, self.crop_share), self.size
        if isinstance(own, int):  # Both libraries round the resized side down.
            share = own / math.floor(own / share + 1e-6)
        return EncoderSpec(
            backbone=self.backbone,
            small_stem=small_stem,
            image_size=size,
            fit=self.fit,
            eval_crop=share,
            interpolation=self.interpolation,
            mean=self.mean,
            std=self.std,
        ).with_format(PixelFormat(channels))


def timm_card(
    name: str, arguments: Mapping[str, Any] | None = None, own: Mapping[str, Any] | None = None
) -> Card:
    """For the weights that timm calls `name`. `own` are entries that replace timm's."""
    import timm  # It takes a second, which most runs need not wait for.

    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise UserError(f"The installed timm has no model named {architecture}. Upgrade timm.")
    listed = timm.get_pretrained_cfg(name if timm.is_model_pretrained(name) else architecture)
    entries = (listed or timm.models.PretrainedCfg()).to_dict() | _without_none(own or {})
    kept = {
        key: value
        for key, value in _without_none(arguments or {}).items()
        if not key.startswith(NOT_KEPT)
    }
    channels, *size = entries["input_size"]
    return Card(
        backbone=backbone_name(architecture, kept),
        size=as_size(size),
        channels=channels,
        fit=FITS_OF_TIMM[entries["crop_mode"]],
        crop_share=entries["crop_pct"],
        interpolation="bilinear" if entries["interpolation"] == "bilinear" else "bicubic",
        mean=entries["mean"],
        std=entries["std"],
    )


def named_card(backbone: str) -> Card:
    """For weights of which only the architecture is known. The normalisation is timm's for it."""
    name, arguments = split_name(backbone.removeprefix("timm/"))
    if name in BUILT_IN or name.startswith(TRANSFORMERS):
        return Card(backbone=backbone_name(name, arguments))
    usual = timm_card(name)
    return Card(backbone=backbone_name(usual.backbone, arguments), mean=usual.mean, std=usual.std)


def cards_in(notes: list[Mapping[Any, Any]]) -> Iterator[Card]:
    """Many trainers store their settings, which may name the architecture as timm does."""
    texts = ((note, v) for note in notes for v in note.values() if isinstance(v, str))
    # The name may stand in several places. The settings say more than the name.
    for note, text in sorted(texts, key=lambda pair: -len(pair[0].keys() & TRAINERS_ENTRIES)):
        import timm

        if not timm.is_model(name := text.removeprefix("timm/")):
            continue
        own = {key: note[key] for key in TRAINERS_ENTRIES if _is_plain(note.get(key))}
        if isinstance(side := note.get("img_size"), int):
            own["input_size"] = (ORDINARY.channels, side, side)
        # These are whatever a trainer meant by such names, so one that makes no sense is no fault.
        with suppress(ValueError, TypeError, LookupError, AttributeError):
            arguments = {"global_pool": note.get("gp"), **(note.get("model_kwargs") or {})}
            card = timm_card(name, arguments, own)
            if max(card.mean + card.std) <= 1:
                yield card
        yield named_card(name)


def _is_plain(value: Any) -> bool:
    """Whether a trainer's setting was given, and is no tensor or object."""
    return isinstance(value, str | float | list | tuple) and bool(value)


def card_in(folder: Path) -> Card | None:
    """From the `config.json` in `folder`, if timm or transformers wrote it."""
    path = folder / CONFIG
    try:
        config = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError):
        raise UserError(f"{path} is damaged: it is not JSON.") from None
    try:
        if isinstance(config, dict) and isinstance(config.get("architecture"), str):
            return _from_timm_config(config)
        if isinstance(config, dict) and "model_type" in config:
            return transformers_card(name_from_config(config), folder)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = f"its {fault['loc'][0]} cannot be {fault['input']!r}"
        raise UserError(f"The configuration in {folder} cannot be used: {reason}.") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, OSError) as error:
        reason = first_line(error)
        raise UserError(f"The configuration in {folder} cannot be used: {reason}.") from None
    return None


def _from_timm_config(config: Mapping[str, Any]) -> Card | None:
    import timm

    if "pretrained_cfg" not in config and not timm.is_model(config["architecture"]):
        return None  # Another program's file.
    own = dict(config.get("pretrained_cfg", config))  # An older timm kept its entries at the top.
    arguments = config.get("model_args") or {}
    if size := arguments.get("img_size"):
        own["input_size"] = (own.get("input_size", [ORDINARY.channels])[0], *sides(as_size(size)))
    return timm_card(f"{config['architecture']}.{own.get('tag')}", arguments, own)


def transformers_card(backbone: str, folder: Path) -> Card:
    settings = split_name(backbone)[1]
    entries = {"size": settings.get("image_size"), "channels": settings.get("num_channels")}
    if (folder / PROCESSOR_CONFIG).is_file():
        with quietly():
            processor = require_transformers().AutoImageProcessor.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False
            )
        entries |= _from_processor(_without_none(processor.to_dict()))
    return Card(backbone=backbone, **_without_none(entries))


def _from_processor(settings: Mapping[str, Any]) -> dict[str, Any]:
    if settings.get("do_flip_channel_order"):
        raise ValueError("its model takes the channels in reverse order")
    # dcfast's pixels run from 0 to 1.
    white: float = 255 * (settings["rescale_factor"] if settings.get("do_rescale") else 1)
    white = 1.0 if math.isclose(white, 1) else white
    entries: dict[str, Any] = {"mean": [0.0], "std": [1 / white]}
    if settings.get("do_normalize"):
        for name in ("mean", "std"):
            values = settings[f"image_{name}"]
            values = values if isinstance(values, list | tuple) else [values]
            entries[name] = [value / white for value in values]
    if settings.get("resample") == PILLOW_BILINEAR:
        entries["interpolation"] = "bilinear"

    resized = _without_none(settings.get("size", {}))
    short = resized.get("shortest_edge")
    if short and "crop_pct" in settings and "crop_size" not in settings:
        if short >= CONVNEXT_SQUASHES_FROM:
            return entries | {"size": short, "fit": "squash"}
        return entries | {"size": short, "crop_share": settings["crop_pct"]}
    if not short and "height" not in resized:
        return entries
    size = [short, short] if short else [resized["height"], resized["width"]]
    if settings.get("do_center_crop") and "crop_size" in settings:
        cut = [settings["crop_size"]["height"], settings["crop_size"]["width"]]
        entries["crop_share"] = settings.get("crop_pct", cut[0] / size[0])
        size = cut
    return entries | {"size": as_size(size), "fit": "crop" if short else "squash"}


def _without_none(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}
