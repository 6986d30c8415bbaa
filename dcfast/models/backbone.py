"""What dcfast needs from an encoder, and how a layer inside it is tapped."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor, nn

from dcfast.errors import UserError, nearest


@dataclass(frozen=True)
class Layer:
    """One convolution on the encoder's main path."""

    number: int
    name: str
    source: str
    """The module whose output, rectified, is this layer's activation."""
    channels: int


class Backbone(nn.Module, ABC):
    """An encoder. Calling it gives each image's `feature_width` pooled features."""

    feature_width: int

    @abstractmethod
    def layers(self) -> list[Layer]:
        """The main path's convolutions in order, numbered from 1."""

    @abstractmethod
    def default_tap(self) -> int:
        """The number of the layer that coloring reads unless told otherwise."""

    @abstractmethod
    def trunk(self, tap: Layer) -> nn.Sequential:
        """The modules up to the activation of `tap`, which they give unpooled."""

    def find_tap(self, wanted: int | str | None) -> Layer:
        """A layer by number, by its own or its norm's name, or as the last one in a named block."""
        layers = self.layers()
        name = str(self.default_tap() if wanted is None else wanted)
        for layer in reversed(layers):
            if name in (str(layer.number), layer.source) or f"{layer.name}.".startswith(f"{name}."):
                return layer
        raise UserError(
            f"coloring.tap cannot be '{name}'. This encoder has layers 1 to {len(layers)}, "
            f"with names such as '{nearest(name, (layer.name for layer in layers))}'."
        )

    def forward_with_tap(self, images: Tensor, tap: Layer) -> tuple[Tensor, Tensor]:
        """The features, and the activation of `tap` averaged over the image."""
        seen: list[Tensor] = []
        # The hook only looks. Any arithmetic in it would be missing when a block is recomputed.
        with self.get_submodule(tap.source).register_forward_hook(
            lambda module, inputs, output: seen.append(output)
        ):
            features = self(images)
        return features, seen[0].relu().mean((2, 3))
