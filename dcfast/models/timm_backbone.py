"""timm's models as encoders, under timm's own parameter names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np
import timm
from timm.layers import Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from dcfast.errors import UserError, first_line, nearest
from dcfast.models.backbone import Backbone, Layer, Stages, watching
from dcfast.models.names import split_name
from dcfast_kernels.augment import Size, sides

# These take any patch size, and resample their position embeddings for views of other sizes.
PLAIN_TRANSFORMERS = ["vision_transformer", "deit", "eva"]
SMALL_IMAGE_PATCHES = 8
# Arguments of `create_model` that would open a file, or give something other than the model.
NOT_ARCHITECTURE = (
    "pretrained",
    "checkpoint",
    "cache_dir",
    "features_only",
    "feature_c",
    "model_n",
)


def timm_arguments(
    name: str, image_size: Size, channels: int, *, small_stem: bool
) -> dict[str, Any]:
    """What `timm.create_model` needs to build the encoder that a backbone's name describes."""
    name, own = split_name(name)
    if refused := [key for key in own if key.startswith(NOT_ARCHITECTURE)]:
        raise UserError(f"'{refused[0]}' is not an argument of the architecture {name}.")
    arguments = {"model_name": name, **own, "num_classes": 0, "in_chans": channels}
    if timm.models.is_model_in_modules(name, PLAIN_TRANSFORMERS):
        arguments |= {"img_size": image_size, "dynamic_img_size": True, "dynamic_img_pad": True}
        if small_stem:
            arguments["patch_size"] = min(sides(image_size)) // SMALL_IMAGE_PATCHES
    elif timm.models.get_pretrained_cfg_value(name, "fixed_input_size"):
        arguments["img_size"] = image_size
    return arguments


def build_timm(name: str, image_size: Size, channels: int, *, small_stem: bool) -> Backbone:
    architecture, own = split_name(name)
    # Only a listed name will do, since timm would also take the address of a model to fetch.
    if architecture in timm.list_pretrained():
        raise UserError(f"'{name}' names pretrained weights, so give it as model.weights.")
    if architecture not in timm.list_models():
        guess = nearest(architecture, ["small", "shallow", *timm.list_models()])
        raise UserError(
            f"model.backbone cannot be '{name}'. It is resnet18, resnet50, small, shallow or the "
            f"name of a timm model, such as '{guess}'."
        )
    arguments = timm_arguments(name, image_size, channels, small_stem=small_stem)
    try:
        model = timm.create_model(arguments.pop("model_name"), pretrained=False, **arguments)
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        if not own:
            raise
        raise UserError(f"timm cannot build {name}: {first_line(error)}.") from None
    return as_backbone(model)


def as_backbone(model: Any) -> Backbone:
    """Change `model` in place. A wrapper module would rename the weights, and hide its methods."""
    model.__class__ = _backbone_class(model.__class__)
    model.feature_width = model.head_hidden_size
    if hasattr(model, "patch_embed") and getattr(model, "feature_info", None):
        model.patch_side = int(np.max(model.feature_info[-1]["reduction"]))
    return model


@cache
def _backbone_class(model: Any) -> type:
    # The stages come through a call too, so that ZeRO's hook gathers the model's direct weights.
    def forward(self: Any, x: Tensor, with_stages: bool = False) -> Any:
        if not with_stages:
            if not (self.is_frozen_copy and _reads_only_class_token(self)):
                return model.forward(self, x)
            with _only_class_token(self.blocks[-1]):
                return model.forward(self, x)
        if hasattr(self, "forward_intermediates"):
            last, maps = self.forward_intermediates(x)
            return self.forward_head(last), maps
        names = [stage["module"] for stage in getattr(self, "feature_info", ())]
        with watching(self, names) as outputs:
            features = model.forward(self, x)
        maps = list(dict(outputs).values())
        if not maps or any(stage.ndim != 4 for stage in maps):
            raise UserError(f"timm gives no feature maps for a {model.__name__}.")
        return features, maps

    return type(model.__name__, (model, TimmBackbone), {"forward": forward})


def _reads_only_class_token(model: Any) -> bool:
    is_plain = type(model).__bases__[0] is VisionTransformer and model.global_pool == "token"
    return is_plain and type(model.blocks[-1]) is Block and type(model.blocks[-1].mlp) is Mlp


@contextmanager
def _only_class_token(block: Any) -> Iterator[None]:
    """Spares a block three quarters of its products. Its other tokens come out wrong."""
    with ExitStack() as hooks:
        for part in (block.attn.proj, block.mlp):
            hooks.enter_context(part.register_forward_pre_hook(lambda _, given: given[0][:, :1]))
        yield


class TimmBackbone(Backbone):
    """Its taps are timm's feature stages, which for a transformer are its blocks."""

    feature_info: Any

    def forward_stages(self, images: Tensor) -> Stages:
        return Stages(*self(images, with_stages=True))

    def taps(self) -> list[Layer]:
        if not hasattr(self, "forward_intermediates"):
            raise UserError(
                f"timm cannot cut a {type(self).__name__} short, which coloring's VAEs need. "
                "Choose another model.backbone, or set coloring.weight to 0."
            )
        return [
            Layer(number, stage["module"], stage["module"], stage["num_chs"])
            for number, stage in enumerate(self.feature_info, start=1)
        ]

    def default_tap(self) -> int:
        return max(1, len(self.taps()) - 1)

    def trunk_to(self, tap: Layer) -> nn.Module:
        model: Any = deepcopy(self)
        stage = [tap.number - 1]
        model.prune_intermediate_layers(stage, prune_norm=True, prune_head=True)
        # As its forward, so that ZeRO's hook gathers the weights that the model holds directly.
        model.forward = lambda images: model.forward_intermediates(
            images, indices=stage, stop_early=True, intermediates_only=True
        )[0]
        return model

    def pool_tap(self, output: Tensor) -> Tensor:
        if output.ndim == 3:
            return output[:, getattr(self, "num_prefix_tokens", 0) :].mean(1)
        return output.mean((1, 2) if getattr(self, "output_fmt", "") == "NHWC" else (2, 3))
