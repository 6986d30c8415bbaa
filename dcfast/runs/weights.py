"""Pretrained weights by any of their names: a timm model, a run, an export or a state dict."""

import json
import logging
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dcfast.errors import UserError
from dcfast.models.backbone import Backbone
from dcfast.models.resnet import LAYOUTS
from dcfast.models.spec import EncoderSpec
from dcfast.runs.encoder_file import StoredEncoder, open_encoder
from dcfast_kernels.augment import MAX_CHANNELS, Size, sides
from dcfast_loaders import ORDINARY, PixelFormat

log = logging.getLogger(__name__)

# A state dict does not name its architecture, so these are tried in turn.
LIKELY_BACKBONES = (
    *("resnet18", "resnet50", "small", "resnet34", "resnet101"),
    *("vit_small_patch14_dinov2", "vit_base_patch14_dinov2"),
)
CLASSIFIER_PREFIXES = ("fc.", "head.weight", "head.bias", "head.fc.", "classifier.")
INPUT_LAYERS = ("conv1", "blocks.0.conv", "patch_embed.proj", "conv_stem", "stem.0")
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def open_weights(
    source: str | Path, image_size: Size, backbone: str | None = None
) -> StoredEncoder:
    """A file of dcfast's keeps its own size. `backbone` says what a plain state dict is."""
    if isinstance(source, str):
        return _download(source, image_size)
    if not source.exists():
        raise UserError(f"{source} is neither a run folder, nor a file, nor a timm model.")
    if source.suffix == ".onnx":
        raise UserError(f"{source} is an ONNX graph, which has no state dict. Name its run.")
    if is_plain_state_dict(source):
        return _from_state_dict(source, image_size, backbone)
    return open_encoder(source)


def architecture_of(source: str | Path, image_size: int) -> Backbone:
    """The network that `source` names, to ask about its shape. Nothing is downloaded."""
    if not isinstance(source, str):
        return open_weights(source, image_size).network
    # Not on the meta device, since some of timm's models compute their widths with tensors.
    backbone = source.partition(".")[0]
    return _spec(backbone, image_size, ORDINARY.channels, small_stem=False, **IMAGENET).build()


def needs_download(source: str | Path) -> bool:
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(source, str):
        return False
    return not isinstance(try_to_load_from_cache(_hub_id(source), "model.safetensors"), str)


def _hub_id(name: str) -> str:
    import timm  # It takes a second, which most runs need not wait for.

    card: Any = timm.get_pretrained_cfg(name)
    return card.hf_hub_id or f"timm/{name}"


def _download(name: str, image_size: Size) -> StoredEncoder:
    if needs_download(name):
        log.info("Downloading %s from huggingface.co.", _hub_id(name))
    try:
        return _through_timm(name, image_size)
    except Exception as error:  # The hub's client raises errors of many families.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"{name} could not be fetched ({reason}). With no network, fetch model.safetensors and "
            f"config.json from huggingface.co/{_hub_id(name)} on another machine, and name that "
            "model.safetensors in its place: --model.weights FILE for the encoder, and "
            "--method.teacher FILE for the teacher. --cfg small_cpu trains from nothing."
        ) from None


def _through_timm(
    name: str, image_size: Size, channels: int = ORDINARY.channels, **overlay: Any
) -> StoredEncoder:
    """timm fits a transformer's position embeddings to the size."""
    import timm

    from dcfast.models.timm_backbone import timm_arguments

    backbone = name.partition(".")[0]
    arguments = timm_arguments(backbone, image_size, channels, small_stem=False)
    if channels != ORDINARY.channels:  # Or timm would take these weights for RGB, and adapt them.
        overlay["input_size"] = (channels, *sides(image_size))
    model: Any = timm.create_model(name, True, pretrained_cfg_overlay=overlay, **arguments)
    statistics = {key: model.pretrained_cfg[key] for key in IMAGENET}
    return _stored(_spec(backbone, image_size, channels, **statistics), model.state_dict())


def _from_state_dict(path: Path, image_size: Size, backbone: str | None) -> StoredEncoder:
    weights = {
        key: tensor
        for name, tensor in _read_state_dict(path).items()
        if not (key := name.removeprefix("module.")).startswith(CLASSIFIER_PREFIXES)
    }
    named = backbone or _named_beside(path)
    misfits, channels = [], _input_channels(weights)
    for name in [named] if named else LIKELY_BACKBONES:
        architecture = name.removeprefix("timm/").partition(".")[0]
        small_stem = architecture in LAYOUTS and _shape(weights, "conv1.weight")[2:] == (3, 3)
        spec = _spec(architecture, image_size, channels, small_stem=small_stem, **IMAGENET)
        if misfit := list(_misfits(spec, weights)):
            misfits.append((len(misfit), architecture, misfit[0]))
        elif architecture in ("small", *LAYOUTS):
            return _stored(spec, weights)
        else:
            return _through_timm(
                name.removeprefix("timm/"), image_size, channels, state_dict=weights
            )
    count, nearest, first = min(misfits)
    advice = "" if named else " That is the nearest guess: name the right one in model.backbone."
    raise UserError(f"{path} does not fit {nearest} in {count} keys: {first}.{advice}")


def _input_channels(weights: Mapping[str, Tensor]) -> int:
    """Weights for satellites and scanners come with a first convolution for their own bands."""
    shapes = (_shape(weights, f"{layer}.weight") for layer in INPUT_LAYERS)
    counts = (shape[1] for shape in shapes if len(shape) == 4 and 0 < shape[1] <= MAX_CHANNELS)
    return next(counts, ORDINARY.channels)


def _misfits(spec: EncoderSpec, weights: Mapping[str, Tensor]) -> Iterator[str]:
    with torch.device("meta"):
        wanted = spec.build().state_dict()
    for key in sorted(wanted.keys() | weights.keys()):
        own, given = _shape(wanted, key), _shape(weights, key)
        if key not in wanted:
            yield f"the encoder has no {key}"
        elif key not in weights and not key.endswith("num_batches_tracked"):
            yield f"{key} is missing"
        elif key in weights and own != given and key != "pos_embed":
            yield f"{key} has the shape {given}, where {own} is needed"


def _read_state_dict(path: Path) -> Mapping[str, Tensor]:
    try:
        if path.suffix not in (".pt", ".pth", ".bin", ".ckpt", ".tar"):
            return safetensors.torch.load(path.read_bytes())
        # This reads tensors and plain containers, and refuses whatever would run code.
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (
        safetensors.SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
    ):
        raise UserError(
            f"{path} is damaged, or holds more than tensors. Save a state dict with "
            "safetensors.torch.save_file(model.state_dict(), 'weights.safetensors')."
        ) from None
    if isinstance(contents, Mapping):
        contents = contents.get("state_dict", contents.get("model", contents))
    if not isinstance(contents, Mapping) or not all(map(torch.is_tensor, contents.values())):
        raise UserError(f"{path} holds no state dict, which is a dict of tensors by name.")
    return contents


def is_plain_state_dict(path: Path) -> bool:
    """Whether it is a file that dcfast did not stamp. A safetensors header follows its length."""
    if path.is_dir():
        return False
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, 1 << 24))
    return b'"dcfast":' not in header and b'"dcfast.coloring_target"' not in header


def _named_beside(path: Path) -> str | None:
    """timm's `config.json`, as its hub keeps one beside each model."""
    try:
        card = json.loads(path.with_name("config.json").read_bytes())
        return f"{card['architecture']}.{card['pretrained_cfg']['tag']}"
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _shape(weights: Mapping[str, Tensor], key: str) -> tuple[int, ...]:
    return tuple(weights[key].shape) if key in weights else ()


def _spec(
    backbone: str, image_size: Size, channels: int, small_stem: bool = False, **statistics: Any
) -> EncoderSpec:
    return EncoderSpec(
        backbone=backbone, small_stem=small_stem, image_size=image_size, eval_crop=1, **statistics
    ).with_format(PixelFormat(channels))


def _stored(spec: EncoderSpec, weights: Mapping[str, Tensor]) -> StoredEncoder:
    return StoredEncoder(spec.restore(weights), spec, step=0, total_steps=0)
