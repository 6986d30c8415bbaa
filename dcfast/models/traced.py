"""An encoder whose code dcfast does not know. Its layers are found by running it once."""

import math
from collections import Counter
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from dcfast.errors import UserError, first_line, nearest
from dcfast.models.backbone import Backbone, Layer, Stages, tokens_as_map, watching

NORMS_AND_ACTIVATIONS = ("activation", "batchnorm", "instancenorm", "normalization")
# A class token, a distillation token and registers.
MOST_EXTRA_TOKENS = 16


class CustomBackbone(Backbone):
    """Any module that runs once for an image and gives a tensor can be tapped, as it is."""

    traced_calls: list[tuple[str, int]]
    """Each such module's name and channels, in the order that they finish."""

    def forward_stages(self, images: Tensor) -> Stages:
        """A stage is a transformer's block, or else ends at the last map of each size."""
        with watching(self, (name for name, _ in self.traced_calls)) as outputs:
            features = self(images)
        maps = [output for _, output in outputs if _is_map_of(output, images)]
        blocks = [output for name, output in outputs if output.ndim == 3 and self._is_block(name)]
        if maps and blocks:
            grid = maps[0].shape[2], maps[0].shape[3]  # The patch embedding's.
            if all(0 <= len(tokens[0]) - math.prod(grid) <= MOST_EXTRA_TOKENS for tokens in blocks):
                return Stages(features, [tokens_as_map(tokens, grid) for tokens in blocks])
        if not maps:
            raise UserError("No part of this module gives feature maps.")
        return Stages(features, list({output.shape[2:]: output for output in maps}.values()))

    def _is_block(self, name: str) -> bool:
        """Whether it is one of a row of like parts, and lies within no other such."""
        parent = name.rpartition(".")[0]
        row, part = self.get_submodule(parent), self.get_submodule(name)
        is_alike = sum(type(other) is type(part) for other in row.children()) > 1
        if not (is_alike and isinstance(row, nn.Sequential | nn.ModuleList)):
            return False
        steps = name.split(".")
        return not any(self._is_block(".".join(steps[:end])) for end in range(1, len(steps)))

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


def _is_map_of(output: Tensor, images: Tensor) -> bool:
    """Neither a pooled row nor a tensor with its channels last has the images' proportions."""
    if output.ndim != 4:
        return False
    (tall, wide), (height, width) = output.shape[2:], images.shape[2:]
    is_in_proportion = abs(tall * width - wide * height) <= 2 * max(height, width)
    return is_in_proportion and 1 < tall * wide <= height * width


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
def trace(module: Any, image_shape: tuple[int, int, int]) -> Backbone:
    """Give a `CustomBackbone` its width and its `traced_calls`, on the default device."""
    images = torch.zeros(2, *image_shape, device="cpu")
    module.cpu().eval()
    try:
        names = [name for name, _ in module.named_modules() if name]
        with torch.device("cpu"), watching(module, names) as outputs:
            features = module(images)
    # Each library has its own way to refuse a size.
    except (AssertionError, RuntimeError, ValueError) as error:
        raise UserError(
            f"The module does not take images of the shape {image_shape}, which data.bands and "
            f"data.image_size decide: {first_line(error)}."
        ) from error
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UserError(
            f"The module must give one row of features for each image, but for 2 it gave {found}. "
            "A network that gives maps can end in nn.AdaptiveAvgPool2d(1) and nn.Flatten()."
        )
    calls = [
        (name, _as_maps(output).shape[1])
        for name, output in outputs
        if 2 <= output.ndim <= 4 and len(output) == 2
    ]
    counts = Counter(name for name, _ in calls)
    module.traced_calls = [call for call in calls if counts[call[0]] == 1]
    module.feature_width = features.shape[1]
    return module.train().to(torch.get_default_device())
