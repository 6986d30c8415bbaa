"""A frozen 3×3 convolution in a quarter of the products."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Winograd's F(4×4, 3×3), with the matrices of Lavin and Gray, 2016. It gives a tile of 4×4 outputs
# from 6×6 inputs in 36 products, where the plain way takes 144.
TILE, SPAN = 4, 6
OF_INPUTS = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
OF_FILTERS = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
OF_PRODUCTS = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
# With fewer channels, or with tiles that mostly overhang, the transforms cost what they save.
FEWEST_CHANNELS, LEAST_FILL = 64, 0.6
# The transformed filters are four times as large, and are read again for every batch.
FEWEST_TILES = 16
# Images are taken a few at a time, so that what is between the transforms stays in the cache.
CACHED_VALUES = 2**19


class WinogradConv(nn.Conv2d):
    filters: Callable[[], Tensor]
    """They are transformed at their first use, once for all copies of the module."""

    @staticmethod
    def suits(conv: Any) -> bool:
        """The gain has been measured only with AVX2. AVX-512 makes the plain way faster."""
        if torch.backends.cpu.get_cpu_capability() != "AVX2" or not is_plain_conv(conv):
            return False
        shape = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
        return (
            (*shape, conv.padding_mode) == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")
            and min(conv.in_channels, conv.out_channels) >= FEWEST_CHANNELS
            and conv.weight.dtype == torch.float32
        )

    @classmethod
    def adopt(cls, conv: Any) -> None:
        conv.__class__, conv.filters = cls, cache(partial(_transformed, conv.weight))

    def forward(self, input: Tensor) -> Tensor:
        count, (height, width) = len(input), input.shape[-2:]
        tiles = -(-height // TILE) * -(-width // TILE)
        is_worth_it = (
            height * width >= LEAST_FILL * tiles * TILE**2 and count * tiles >= FEWEST_TILES
        )
        # The result is channels-last, which a module that chose another layout may not expect.
        is_channels_last = input.ndim == 4 and input.stride(1) == 1
        if not (is_worth_it and is_channels_last) or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        room = max(CACHED_VALUES * torch.get_num_threads(), self.filters().numel())
        step = max(1, room // (SPAN**2 * tiles * self.in_channels))
        parts = [self._by_tiles(part) for part in input.permute(0, 2, 3, 1).split(step)]
        output = torch.cat([part[:, :height, :width] for part in parts])
        return (output if self.bias is None else output.add_(self.bias)).permute(0, 3, 1, 2)

    def _by_tiles(self, pixels: Tensor) -> Tensor:
        """Channels come last on both sides. The result is padded to whole tiles."""
        count, height, width, channels = pixels.shape
        padded = F.pad(pixels, (0, 0, 1, 1 + -width % TILE, 1, 1 + -height % TILE))
        tiles = padded.unfold(1, SPAN, TILE).unfold(2, SPAN, TILE).permute(4, 5, 0, 1, 2, 3)
        down, across = tiles.shape[3:5]
        spectra = _both_ways(OF_INPUTS, tiles).view(SPAN**2, -1, channels)
        outputs = _both_ways(OF_PRODUCTS, torch.bmm(spectra, self.filters()))
        outputs = outputs.view(TILE, TILE, count, down, across, -1).permute(2, 3, 0, 4, 1, 5)
        return outputs.reshape(count, down * TILE, across * TILE, -1)


def _transformed(weight: Tensor) -> Tensor:
    """(36, input channels, output channels)."""
    each_way = torch.tensor(OF_FILTERS, dtype=torch.float64)
    both_ways = torch.kron(each_way, each_way).float()
    taps = weight.detach().permute(2, 3, 1, 0)
    return (both_ways @ taps.reshape(9, -1)).view(SPAN**2, *taps.shape[2:])


def _both_ways(rows: tuple[tuple[int, ...], ...], tiles: Tensor) -> Tensor:
    """A transform down and across the 6×6 places of a tile, which lead in `tiles`."""
    matrix = tiles.new_tensor(rows)
    down = (matrix @ tiles.reshape(SPAN, -1)).view(len(rows), SPAN, -1)
    return torch.bmm(matrix.expand(len(rows), -1, -1), down)


def is_plain_conv(module: nn.Module) -> bool:
    return type(module) is nn.Conv2d or getattr(module, "is_plain_conv", False)
