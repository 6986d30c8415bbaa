"""A user's own module as an encoder, under its own parameter names.

Code cannot be stored safely, so a run names such a module by a description. A tree of
`nn.Sequential` and torch's own layers is described in full, and can be built again from that. Any
other is known only by its class's name, and exists only while `using_module` holds it.
"""

import ast
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from dcfast.errors import UserError, nearest
from dcfast.models.backbone import Backbone, Layer

PREFIX = "module:"
# The only classes that a stored description can call.
LAYERS = {
    name: layer
    for name, layer in vars(nn).items()
    if isinstance(layer, type)
    and layer.__module__.removeprefix("torch.nn.modules.")
    in {"activation", "batchnorm", "conv", "dropout", "flatten", "instancenorm", "linear"}
    | {"normalization", "padding", "pooling"}
}
NORMS_AND_ACTIVATIONS = ("activation", "batchnorm", "instancenorm", "normalization")

_given: ContextVar[tuple[str, nn.Module | None]] = ContextVar("module", default=("", None))


class UnknownModule(UserError):
    """An encoder that only the program which holds its code can build."""


@contextmanager
def using_module(module: nn.Module) -> Iterator[str]:
    """Yield a backbone's name for `module`. Building that gives a copy, weights and all."""
    name = PREFIX + (_describe(module) or type(module).__qualname__)
    token = _given.set((name, module))
    try:
        yield name
    finally:
        _given.reset(token)


def build_custom(name: str, image_shape: tuple[int, int, int]) -> Backbone:
    given_name, given = _given.get()
    if given is not None and name == given_name:
        module: Any = deepcopy(given).cpu()
        vars(module).pop("preprocess", None)
    elif "(" in name:
        module = _from_description(name.removeprefix(PREFIX))
    else:
        raise UnknownModule(
            f"This encoder is a {name.removeprefix(PREFIX)}, whose code dcfast cannot store. Pass "
            "the module itself, which `dcfast.pretrain` trained in place or restores from its run."
        )
    calls, features = _trace(module.cpu(), image_shape)
    # A wrapper module would rename the weights. CustomBackbone comes last, and so hides nothing.
    module.__class__ = type(type(module).__name__, (type(module), CustomBackbone), {})
    module.feature_width, module.traced_calls = features.shape[1], calls
    return module.to(torch.get_default_device())


class CustomBackbone(Backbone):
    """Any module that runs once for an image and gives a tensor can be tapped, as it is."""

    traced_calls: list[tuple[str, int]]
    """Each such module's name and channels, in the order that they finish."""

    def taps(self) -> list[Layer]:
        depth, layers = 0, []
        for name, channels in self.traced_calls:
            depth += isinstance(self.get_submodule(name), nn.Conv2d | nn.Linear)
            layers.append(Layer(max(1, depth), name, name, channels))
        return layers

    def default_tap(self) -> str:
        """The last convolution but one, or linear layer if those are more, once it is activated."""
        names = [name for name, _ in self.traced_calls]
        modules = [self.get_submodule(name) for name in names]
        kinds = (
            [n for n, m in enumerate(modules) if isinstance(m, k)] for k in (nn.Conv2d, nn.Linear)
        )
        weighted = max(kinds, key=len)
        if not weighted:
            raise UserError("The module has no convolution or linear layer. Set coloring.tap.")
        place = weighted[-2:][0]
        for later in modules[place + 1 :]:
            if not type(later).__module__.endswith(NORMS_AND_ACTIVATIONS):
                break
            place += 1
        return names[place]

    def find_tap(self, wanted: int | str | None) -> Layer:
        """A number is a name here, since that is how `nn.Sequential` names its children."""
        layers = {layer.name: layer for layer in self.taps()}
        name = self.default_tap() if wanted is None else str(wanted)
        if name not in layers:
            raise UserError(
                f"coloring.tap cannot be '{name}'. It names a part of the module that runs once "
                f"for each image, such as '{nearest(name, layers or ['none'])}'."
            )
        return layers[name]

    def trunk_to(self, tap: Layer) -> nn.Module:
        return _Trunk(deepcopy(self), tap.source)

    def pool_tap(self, output: Tensor) -> Tensor:
        return _as_maps(output).mean((2, 3))


class _Trunk(nn.Module):
    """Unknown code cannot be cut short, so all of it runs, and the tap's output is returned."""

    def __init__(self, network: Any, source: str) -> None:
        super().__init__()
        self.network, self._output = network, torch.empty(0)
        names = [name for name, _ in network.traced_calls]
        for name in names[names.index(source) + 1 :]:
            for parameter in network.get_submodule(name).parameters(recurse=False):
                parameter.requires_grad_(False)
        for module in network.modules():  # Or both VAEs would start as the same network.
            getattr(module, "reset_parameters", lambda: None)()
        network.get_submodule(source).register_forward_hook(self._keep)

    def _keep(self, module: nn.Module, inputs: object, output: Tensor) -> None:
        self._output = output

    def forward(self, images: Tensor) -> Tensor:
        self.network(images)
        return _as_maps(self._output)


def _as_maps(output: Tensor) -> Tensor:
    """(samples, channels, height, width), from that, from tokens or from rows."""
    if output.ndim == 3:
        return output.transpose(1, 2)[..., None]
    return output if output.ndim == 4 else output[..., None, None]


@torch.no_grad()
def _trace(
    module: nn.Module, image_shape: tuple[int, int, int]
) -> tuple[list[tuple[str, int]], Tensor]:
    calls: list[tuple[str, int]] = []
    names = {part: name for name, part in module.named_modules() if name}

    def note(part: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and 2 <= output.ndim <= 4 and len(output) == 2:
            calls.append((names[part], _as_maps(output).shape[1]))

    hooks = [part.register_forward_hook(note) for part in names]
    try:
        features = module.eval()(torch.zeros(2, *image_shape, device="cpu"))
    except RuntimeError as error:
        raise UserError(
            f"The module does not take images of the shape {image_shape}, which data.bands and "
            f"data.image_size decide: {error}"
        ) from error
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UserError(
            f"The module must give one row of features for each image, but for 2 it gave {found}. "
            "A network that gives maps can end in nn.AdaptiveAvgPool2d(1) and nn.Flatten()."
        )
    for hook in hooks:
        hook.remove()
    module.train()
    counts = Counter(name for name, _ in calls)
    return [call for call in calls if counts[call[0]] == 1], features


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
