"""A user's own module as an encoder, under its own parameter names.

Code cannot be stored safely, so a run names such a module by a description. A tree of
`nn.Sequential` and torch's own layers is described in full, and so is a base model of
transformers'. Those can be built again. Any other is known only by its class's name, and exists
only while `using_module` holds it.
"""

import ast
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from dcfast.errors import UserError
from dcfast.models.backbone import Backbone, Stages
from dcfast.models.names import TRANSFORMERS
from dcfast.models.traced import CustomBackbone, trace
from dcfast.models.transformers_backbone import (
    TransformersBackbone,
    describe,
    is_transformers_model,
    stock_model,
)
from dcfast.settings import MODULE_PREFIX

PREFIX = MODULE_PREFIX
# The only classes that a stored description can call.
LAYERS = {
    name: layer
    for name, layer in vars(nn).items()
    if isinstance(layer, type)
    and layer.__module__.removeprefix("torch.nn.modules.")
    in {"activation", "batchnorm", "conv", "dropout", "flatten", "instancenorm", "linear"}
    | {"normalization", "padding", "pooling"}
}
TAPPING = ("taps", "default_tap", "find_tap", "trunk_to", "pool_tap")
# Tells two modules of one name apart.
SECOND = " #"

_given: ContextVar[tuple[tuple[str, nn.Module], ...]] = ContextVar("modules", default=())


class UnknownModule(UserError):
    """An encoder that only the program which holds its code can build."""


@contextmanager
def using_module(module: nn.Module) -> Iterator[str]:
    """Yield a backbone's name for `module`. Building that gives a copy, weights and all."""
    description = describe(module) if is_transformers_model(module) else _describe(module)
    name, held = PREFIX + (description or type(module).__qualname__), _given.get()
    if dict(held).get(name, module) is not module:
        name += f"{SECOND}{len(held) + 1}"
    token = _given.set((*held, (name, module)))
    try:
        yield name
    finally:
        _given.reset(token)


def build_custom(name: str, image_shape: tuple[int, int, int]) -> Backbone:
    """The module that is in use under `name`, or else the one that `name` describes."""
    given = dict(_given.get()).get(name)
    description = name.removeprefix(PREFIX).partition(SECOND)[0]
    if given is not None:
        return as_encoder(given, image_shape)
    with torch.device("cpu"):  # It is about to be run, which the meta device cannot do.
        if description.startswith(TRANSFORMERS):
            module = stock_model(description, channels=image_shape[0])
        elif "(" in description:
            module = _from_description(description)
        else:
            raise UnknownModule(
                f"This encoder is a {description}, whose code dcfast cannot store. Pass the "
                "module itself, which `dcfast.pretrain` trained in place or restores from its run."
            )
    return trace(_with_backbone_methods(module), image_shape)


def as_encoder(module: nn.Module, image_shape: tuple[int, int, int]) -> Backbone:
    """A copy of `module`, weights and all."""
    copy = deepcopy(module).float()  # transformers loads a model in the precision of its file.
    vars(copy).pop("preprocess", None)
    return trace(_with_backbone_methods(copy), image_shape)


def _with_backbone_methods(module: nn.Module) -> nn.Module:
    if is_transformers_model(module):
        return TransformersBackbone(module)
    is_timm_s = type(module).__module__.startswith("timm.")
    has_stages = is_timm_s and hasattr(module, "forward_intermediates")
    methods = _TimmModule if has_stages else CustomBackbone
    if not isinstance(module, CustomBackbone):
        # A wrapper module would rename the weights. `methods` comes last, and so hides nothing.
        # But one of dcfast's own encoders would mix its numbered taps with the traced ones.
        tapping = {name: vars(CustomBackbone)[name] for name in TAPPING}
        own = tapping if isinstance(module, Backbone) else {}
        module.__class__ = type(type(module).__name__, (type(module), methods), own)
    return module


class _TimmModule(CustomBackbone):
    def forward_stages(self: Any, images: Tensor) -> Stages:
        last, maps = self.forward_intermediates(images)
        return Stages(self.forward_head(last), maps)


def _describe(module: nn.Module) -> str | None:
    """The module as a nest of calls, if that builds it again exactly."""

    def text(part: nn.Module) -> str:
        if type(part) is not nn.Sequential:
            return repr(part) if type(part) in LAYERS.values() else "?"
        children = (f"{name!r}: {text(child)}" for name, child in part._modules.items() if child)
        return f"Sequential({{{', '.join(children)}}})"

    with suppress(UserError), torch.device("meta"):
        rebuilt = _from_description(description := text(module))
        if list(map(_structure, rebuilt.modules())) == list(map(_structure, module.modules())):
            return description
    return None


def _structure(module: nn.Module) -> Any:
    """A layer's repr leaves some of its arguments out, but its attributes have them all."""
    private = ("_", "training", "preprocess")
    settings = {name: value for name, value in vars(module).items() if not name.startswith(private)}
    tensors = [name for name, _ in module.named_parameters(recurse=False)]
    return type(module), settings, tensors, len(module._forward_hooks | module._forward_pre_hooks)


def _from_description(description: str) -> nn.Module:
    def build(node: Any) -> nn.Module:
        if node.func.id == "Sequential":
            children = zip(node.args[0].keys, node.args[0].values, strict=True)
            return nn.Sequential(OrderedDict((key.value, build(child)) for key, child in children))
        options = {word.arg: ast.literal_eval(word.value) for word in node.keywords}
        return LAYERS[node.func.id](*map(ast.literal_eval, node.args), **options)

    try:
        return build(ast.parse(description, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, LookupError, AttributeError, RuntimeError):
        raise UserError("model.backbone is no description that dcfast wrote of a module.") from None
