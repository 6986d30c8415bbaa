"""What dcfast needs from an encoder, and how a layer inside it is tapped."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dcfast.errors import UserError, nearest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layer:
    """One convolution on the encoder's main path, or one stage of a timm model."""

    number: int
    name: str
    source: str
    """The module whose output `Backbone.pool_tap` reads."""
    channels: int


class Stages(NamedTuple):
    features: Tensor
    """What calling the encoder gives."""
    maps: list[Tensor]
    """Each stage's output from first to last, as (samples, channels, height, width)."""


class Backbone(nn.Module, ABC):
    """An encoder. Calling it gives each image's `feature_width` pooled features."""

    feature_width: int
    patch_side = 1
    """An image whose sides are no multiple of this is padded, or loses its edge."""
    norms_follow_convolutions = False
    """Whether an affine BatchNorm that is declared right after a convolution is its one reader."""
    is_frozen_copy = False
    """Then nothing watches its parts, so a call may leave out whatever its features do not read."""

    @abstractmethod
    def forward_stages(self, images: Tensor) -> Stages:
        """The pooled features and every stage's feature maps, from one pass."""

    @abstractmethod
    def taps(self) -> list[Layer]:
        """The layers that coloring can read, in order, numbered from 1."""

    @abstractmethod
    def default_tap(self) -> int | str:
        """The layer that coloring reads unless told otherwise."""

    @abstractmethod
    def trunk_to(self, tap: Layer) -> nn.Module:
        """The modules up to the activation of `tap`, which they give unpooled."""

    def find_tap(self, wanted: int | str | None) -> Layer:
        """A layer by number, by its own or its norm's name, or as the last one in a named block."""
        layers = self.taps()
        name = str(self.default_tap() if wanted is None else wanted)
        for layer in reversed(layers):
            if name in (str(layer.number), layer.source) or f"{layer.name}.".startswith(f"{name}."):
                return layer
        raise UserError(
            f"coloring.tap cannot be '{name}'. This encoder has layers 1 to {len(layers)}, "
            f"with names such as '{nearest(name, (layer.name for layer in layers))}'."
        )

    def pool_tap(self, output: Tensor) -> Tensor:
        """A layer's activation averaged over the image, from the output of its source."""
        return average_over_image(output.relu())


def freeze_stages(encoder: Backbone, share: float, blank: Tensor) -> None:
    """Stop training whatever this share of the stages, from the first, is computed from."""
    trained = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
    was_training = encoder.training
    try:
        maps = encoder.eval().forward_stages(blank).maps
    except UserError as error:
        log.info("%s So train.frozen_stages leaves all of it to be trained.", error)
        maps = []
    encoder.train(was_training)
    count = int(share * len(maps))
    if not count or not maps[count - 1].requires_grad:
        return
    early = torch.autograd.grad(maps[count - 1].sum(), trained, allow_unused=True)
    for parameter, gradient in zip(trained, early, strict=True):
        parameter.requires_grad_(gradient is None)


class Tap:
    """Watches one layer of an encoder. The hook stays on, or each step would be compiled anew."""

    def __init__(self, encoder: Backbone, layer: Layer) -> None:
        self._encoder = encoder
        self._output: Tensor | None = None
        encoder.get_submodule(layer.source).register_forward_hook(self._keep)

    def _keep(self, module: nn.Module, inputs: object, output: Tensor) -> None:
        # It only looks. Any arithmetic here would be missing when a block is recomputed.
        self._output = output

    def take(self) -> Tensor:
        """The layer's pooled activation in the encoder's latest pass."""
        output, self._output = self._output, None
        assert output is not None
        return self._encoder.pool_tap(output)


@contextmanager
def watching(network: nn.Module, names: Iterable[str]) -> Iterator[list[tuple[str, Tensor]]]:
    """Yield a list, which gains each tensor that a part of these names gives, with its name."""
    outputs: list[tuple[str, Tensor]] = []
    parts = {network.get_submodule(name): name for name in names}

    def keep(part: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            outputs.append((parts[part], output))

    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_hook(keep))
        yield outputs


def tokens_as_map(tokens: Tensor, grid: tuple[int, int]) -> Tensor:
    """The patches' tokens in their places. A class token and registers come before them."""
    return tokens[:, -grid[0] * grid[1] :].unflatten(1, grid).permute(0, 3, 1, 2)


def average_over_image(maps: Tensor) -> Tensor:
    """In this order its gradient is channels-last too, which saves a tenth of a CPU's step."""
    return maps.permute(0, 2, 3, 1).mean((1, 2))
