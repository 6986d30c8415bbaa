"""timm's models as encoders, under timm's own parameter names."""

from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np
import timm
from torch import Tensor, nn

from dcfast.errors import UserError, nearest
from dcfast.models.backbone import Backbone, Layer
from dcfast_kernels.augment import Size, sides

# These take any patch size, and resample their position embeddings for views of other sizes.
PLAIN_TRANSFORMERS = ["vision_transformer", "deit", "eva"]
SMALL_IMAGE_PATCHES = 8


def timm_arguments(
    name: str, image_size: Size, channels: int, *, small_stem: bool
) -> dict[str, Any]:
    """What `timm.create_model` needs, besides the name, to build this encoder."""
    arguments: dict[str, Any] = {"num_classes": 0, "in_chans": channels}
    if timm.models.is_model_in_modules(name, PLAIN_TRANSFORMERS):
        arguments |= {"img_size": image_size, "dynamic_img_size": True, "dynamic_img_pad": True}
        if small_stem:
            arguments["patch_size"] = min(sides(image_size)) // SMALL_IMAGE_PATCHES
    elif timm.models.get_pretrained_cfg_value(name, "fixed_input_size"):
        arguments["img_size"] = image_size
    return arguments


def build_timm(name: str, image_size: Size, channels: int, *, small_stem: bool) -> Backbone:
    # Only a listed name will do, since timm would also take the address of a model to fetch.
    if name in timm.list_pretrained():
        raise UserError(f"'{name}' names pretrained weights, so give it as model.weights.")
    if name not in timm.list_models():
        raise UserError(
            f"model.backbone cannot be '{name}'. It is resnet18, resnet50, small or the name of a "
            f"timm model, such as '{nearest(name, ['small', *timm.list_models()])}'."
        )
    arguments = timm_arguments(name, image_size, channels, small_stem=small_stem)
    model: Any = timm.create_model(name, **arguments)
    # A wrapper module would rename the weights, and hide timm's own methods.
    model.__class__ = _as_backbone(model.__class__)
    model.feature_width = model.head_hidden_size
    if hasattr(model, "patch_embed") and getattr(model, "feature_info", None):
        model.patch_side = int(np.max(model.feature_info[-1]["reduction"]))
    return model


@cache
def _as_backbone(model: Any) -> type:
    return type(model.__name__, (model, TimmBackbone), {})


class TimmBackbone(Backbone):
    """Its taps are timm's feature stages, which for a transformer are its blocks."""

    feature_info: Any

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
