"""The model of torchvision or timm that holds an encoder or a classifier, if there is one.

Names and shapes do not settle that: an anti-aliased ResNet-50 has exactly a plain one's. So the
model is built, loaded and run.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from dcfast.errors import UserError
from dcfast.export.classifier_file import Classifier, stock_timm_arguments
from dcfast.export.onnx_file import check_images, is_close
from dcfast.models.names import RESNETS
from dcfast.models.spec import SMALL_NETS, EncoderSpec
from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runs.foreign.cards import FITS_OF_TIMM
from dcfast_loaders import ORDINARY

Source = StoredEncoder | Classifier

TORCHVISION_RESNETS = (
    *("resnet18", "resnet34", "resnet50", "wide_resnet50_2", "resnext50_32x4d", "resnet101"),
    *("resnet152", "wide_resnet101_2", "resnext101_32x8d", "resnext101_64x4d"),
)
TIMM_CROP_MODES = {fit: mode for mode, fit in FITS_OF_TIMM.items()}


def as_torchvision(source: Source, library: str) -> tuple[nn.Module, dict[str, Any]]:
    """The loaded ResNet, and its arguments to `get_model`. `library` is the one that was asked."""
    _refuse_own_architectures(source, library)
    if source.spec.channels != ORDINARY.channels:
        raise UserError(
            f"{library}'s models take three channels, and this one takes {source.spec.channels}. "
            "Use --format timm or --format onnx."
        )
    shapes = _shapes(_encoder(source).state_dict())
    for name in TORCHVISION_RESNETS if "layer4.0.conv1.weight" in shapes else ():
        with torch.device("meta"):
            outline = torchvision.models.get_model(name)
        outline.fc = nn.Identity()
        if _shapes(outline.state_dict()) == shapes:
            break
    else:
        raise _no_model(source.spec, library)
    if isinstance(source, Classifier):
        arguments: dict[str, Any] = {"name": name, "num_classes": len(source.classes)}
        model = torchvision.models.get_model(**arguments)
    else:
        arguments, model = {"name": name}, outline.to_empty(device="cpu")
    return _loaded(model, source, f"{library}'s {name}"), arguments


def as_timm(source: Source) -> tuple[nn.Module, dict[str, Any]]:
    """The loaded model, and its arguments to `create_model`."""
    import timm  # It takes a second, which the other formats need not wait for.

    from dcfast.models.timm_backbone import timm_arguments

    _refuse_own_architectures(source, "timm")
    spec, name = source.spec, source.spec.timm_name
    if not isinstance(source, Classifier):
        arguments = timm_arguments(name, spec.image_size, spec.channels, small_stem=spec.small_stem)
    elif source.built_by == "timm":
        arguments = stock_timm_arguments(name, source.built_for, spec.channels)
    else:
        arguments = timm_arguments(
            name, source.built_for, spec.channels, small_stem=spec.small_stem
        )
    # Or timm's `resolve_model_data_config` would give the preprocessing of timm's own weights.
    card: dict[str, Any] = {
        "input_size": list(spec.image_shape),
        "interpolation": spec.interpolation,
        "crop_mode": TIMM_CROP_MODES[spec.fit],
        "crop_pct": _timm_crop_share(spec),
        "mean": spec.mean,
        "std": spec.std,
    }
    if isinstance(source, Classifier):
        arguments["num_classes"], card["label_names"] = len(source.classes), source.classes
    arguments = {"model_name": name, **arguments, "pretrained_cfg_overlay": card}
    model = timm.create_model(pretrained=False, **arguments)
    return _loaded(model, source, f"timm's {spec.architecture.removeprefix('timm/')}"), arguments


def _timm_crop_share(spec: EncoderSpec) -> float:
    is_whole = spec.fit != "crop" and spec.trim == 1
    if is_whole or not isinstance(spec.image_size, int):
        return spec.kept_share
    # timm rounds a square's resized side down, and dcfast to the nearest pixel.
    return math.nextafter(spec.image_size / round(spec.image_size / spec.kept_share), 0)


@torch.no_grad()
def _loaded(model: nn.Module, source: Source, name: str) -> nn.Module:
    given, tensors = _encoder(source).state_dict(), model.state_dict()
    if isinstance(source, Classifier):
        # Whatever the encoder lacks is the head: a linear layer, a 1×1 convolution, or two alike.
        head = source.head
        for key in [key for key in tensors if key not in given]:
            if key.endswith(".weight") and tensors[key].shape[:2] == head.weight.shape:
                tensors[key] = head.weight.reshape(tensors[key].shape)
                tensors[f"{key.removesuffix('weight')}bias"] = head.bias
    tensors |= given
    images = check_images(*source.spec.image_shape)
    if _shapes(tensors) == _shapes(model.state_dict()):
        model.load_state_dict(tensors)
        if is_close(model.eval()(images), source.network(images)):
            return model
    raise UserError(
        f"{name} would compute something else from the weights of this {source.spec.backbone}. "
        "Use --format onnx."
    )


def _refuse_own_architectures(source: Source, library: str) -> None:
    spec = source.spec
    if isinstance(source, Classifier) and source.built_by == "onnx":
        raise UserError(
            f"This classifier is built on an ONNX graph, which {library} cannot hold. "
            "Use --format onnx, or evaluate the run that the graph came from."
        )
    if spec.is_transformers:
        others = "onnx" if isinstance(source, Classifier) else "transformers or --format onnx"
        raise UserError(f"{library} cannot hold a model of transformers'. Use --format {others}.")
    if spec.is_custom:
        raise UserError(f"{library} has no model that can hold your own module. Use --format onnx.")
    if spec.backbone in SMALL_NETS:
        raise _no_model(spec, library)
    if spec.backbone in RESNETS and spec.small_stem:
        raise UserError(
            f"This {spec.backbone} has the 3×3 stem for small images, which {library}'s cannot "
            "hold. Use --format onnx, or pre-train with --model.stem standard."
        )


def _no_model(spec: EncoderSpec, library: str) -> UserError:
    others = "onnx" if spec.backbone in SMALL_NETS else "timm or --format onnx"
    return UserError(
        f"{library} has no model that can hold the '{spec.backbone}' backbone. "
        f"Use --format {others}."
    )


def _encoder(source: Source) -> nn.Module:
    return source.encoder if isinstance(source, Classifier) else source.network


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
