"""What dcfast needs from an encoder, and how a layer inside it is tapped."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor, nn

from dcfast.errors import UserError, nearest


@dataclass(frozen=True)
class Layer:
    """One convolution on the encoder's main path, or one stage of a timm model."""

    number: int
    name: str
    source: str
    """The module whose output `Backbone.pool_tap` reads."""
    channels: int


class Backbone(nn.Module, ABC):
    """An encoder. Calling it gives each image's `feature_width` pooled features."""

    feature_width: int
    patch_side = 1
    """An image whose sides are no multiple of this is padded, or loses its edge."""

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


def average_over_image(maps: Tensor) -> Tensor:
    """In this order its gradient is channels-last too, which saves a tenth of a CPU's step."""
    return maps.permute(0, 2, 3, 1).mean((1, 2))
