"""An encoder for small images that learns in seconds: fixed edge filters, and two layers on top."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dcfast.models.backbone import Backbone, Layer, Stages
from dcfast.models.small import ConvBlock

CHANNELS = (64, 96)
# Features are kept for each cell of this grid. One average would lose where things are.
GRID = 4
BELL_SIGMA = 0.85
# Added to a patch's energy, so that the noise in a flat one is not blown up to an edge.
ENERGY_FLOOR = 0.1
# The last filters are plain means, whose sign matters.
MEANS = 3


def edge_filters() -> Tensor:
    """16 filters of 3×3 pixels, from derivatives of a Gaussian.

    In brightness they are edges and lines in four directions, and a spot. In each of two opponent
    colours they are two edges. The gains make up for how weak lines and colours are in photographs.
    """
    y, x = torch.meshgrid(*[torch.tensor([-1.0, 0, 1])] * 2, indexing="ij")
    bell = torch.exp(-(x**2 + y**2) / (2 * BELL_SIGMA**2))

    def derivative(polynomial: Tensor) -> Tensor:
        balanced = (polynomial - (polynomial * bell).sum() / bell.sum()) * bell
        return balanced / balanced.norm()

    along = [x * math.cos(n * math.pi / 4) + y * math.sin(n * math.pi / 4) for n in range(4)]
    edges = [derivative(distance) for distance in along]
    lines = [2 * derivative(square) for square in [*(u**2 for u in along), x**2 + y**2]]
    colours = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))[..., None, None]
    return torch.stack(
        [
            *(colours[0] * pattern for pattern in edges + lines),
            *(gain * colours[n] * edge for n, gain in [(1, 3), (2, 6)] for edge in edges[::2]),
            *(gain * colours[n] * bell / bell.norm() for n, gain in enumerate([0.2, 0.6, 1.5])),
        ]
    )


class Edges(nn.Module):
    """How strong each filter is beside the others, averaged over 2×2 pixels.

    On colour images nothing here is trained, so it costs no backward pass.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        filters = edge_filters()
        self.width = len(filters) + MEANS
        self.conv = nn.Conv2d(channels, len(filters), 3, padding=1, bias=False)
        # They are patterns in three colours, so any other number of channels learns its own.
        if channels == filters.shape[1]:
            del self.conv.weight
            self.conv.register_buffer("weight", filters)
        self.norm = nn.BatchNorm2d(self.width, affine=False)

    def forward(self, images: Tensor) -> Tensor:
        responses = self.conv(images)
        energy = torch.linalg.vector_norm(responses, dim=1, keepdim=True).square()
        scale = (energy / responses.shape[1] + ENERGY_FLOOR).rsqrt()
        responses = responses * scale.to(responses.dtype)
        parts = responses.abs(), responses[:, -MEANS:]
        return self.norm(torch.cat([F.avg_pool2d(part, 2) for part in parts], 1))


def average_over_grid(maps: Tensor) -> Tensor:
    """Each cell's mean, for maps of any size. A pixel on a border counts by its share."""

    def shares(length: int) -> Tensor:
        pixels = torch.arange(length, device=maps.device)
        cells = torch.arange(GRID, device=maps.device)[:, None]
        ends = torch.minimum((pixels + 1) * GRID, (cells + 1) * length)
        return (ends - torch.maximum(pixels * GRID, cells * length)).clamp(min=0) / length

    rows, columns = shares(maps.shape[2]), shares(maps.shape[3])
    weights = (rows[:, None, :, None] * columns[None, :, None, :]).flatten(2).flatten(0, 1)
    pixels = maps.permute(0, 2, 3, 1).flatten(1, 2)
    return torch.bmm(weights.to(maps.dtype).expand(maps.shape[0], -1, -1), pixels).flatten(1)


class ShallowNet(Backbone):
    feature_width = CHANNELS[-1] * GRID**2
    norms_follow_convolutions = True

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.edges = Edges(channels)
        self.layers = nn.Sequential(
            ConvBlock(self.edges.width, CHANNELS[0], stride=2), ConvBlock(*CHANNELS)
        )
        # kNN compares directions, which a shared mean would crowd together.
        self.norm = nn.BatchNorm1d(self.feature_width, affine=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_stages(images).features

    def forward_stages(self, images: Tensor) -> Stages:
        maps = [self.edges(images)]
        for layer in self.layers:
            maps.append(layer(maps[-1]))
        return Stages(self.norm(average_over_grid(maps[-1])), maps)

    def taps(self) -> list[Layer]:
        """The last is the features themselves."""
        layers = [
            Layer(index + 1, f"layers.{index}.conv", f"layers.{index}.norm", channels)
            for index, channels in enumerate(CHANNELS)
        ]
        return [*layers, Layer(len(layers) + 1, "norm", "norm", self.feature_width)]

    def default_tap(self) -> int:
        return len(CHANNELS)

    def pool_tap(self, output: Tensor) -> Tensor:
        return output if output.ndim == 2 else super().pool_tap(output)

    def trunk_to(self, tap: Layer) -> nn.Sequential:
        trunk = nn.Sequential(self.edges, *list(self.layers)[: tap.number])
        return trunk.append(_Cells()) if tap.number > len(CHANNELS) else trunk


class _Cells(nn.Module):
    """The grid's cells as the channels of one pixel."""

    def forward(self, maps: Tensor) -> Tensor:
        return average_over_grid(maps)[:, :, None, None]
