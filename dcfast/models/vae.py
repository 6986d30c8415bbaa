"""A variational autoencoder whose encoder and decoder are each as deep as the coloring tap."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from dcfast.models.backbone import Backbone, Layer
from dcfast.models.small import ConvBlock

# The latents read a 2×2 grid of the tap. One average would lose where things are in the image,
# which the decoder needs, and a finer grid would make this the largest layer of all.
LATENT_GRID = 2
SMALLEST_SIDE = 4
FINEST_WIDTH, GREATEST_WIDTH = 16, 256
# Keeps exp() of a log-variance finite in half precision.
LOG_VARIANCE_LIMIT = 10.0


class Vae(nn.Module):
    def __init__(
        self, backbone: Backbone, tap: Layer, width: int, image_shape: tuple[int, int, int]
    ) -> None:
        super().__init__()
        trunk = backbone.trunk_to(tap)
        self.encoder = nn.Sequential(
            trunk,
            nn.AdaptiveAvgPool2d(LATENT_GRID),
            nn.Flatten(),
            nn.Linear(tap.channels * LATENT_GRID**2, 2 * width),
        )
        # One of a timm model's stages may hold many convolutions.
        spatial = sum(isinstance(m, nn.Conv2d) and m.kernel_size != (1, 1) for m in trunk.modules())
        self.decoder = Decoder(width, max(tap.number, spatial), image_shape)

    def posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log-variance of each image's latents."""
        mean, log_variance = self.encoder(images).float().chunk(2, dim=1)
        return mean, log_variance.clamp(-LOG_VARIANCE_LIMIT, LOG_VARIANCE_LIMIT)

    def forward(self, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's squared error and KL divergence, both divided by its number of values."""
        mean, log_variance = self.posterior(images)
        rebuilt = self.decoder(mean + noise * (log_variance / 2).exp())
        error = (rebuilt.float() - images).square().mean((1, 2, 3))
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        return error, divergence / images[0].numel()


class Decoder(nn.Module):
    """`depth` convolutions, spread over grids that double up to half the image's size."""

    def __init__(self, latent_width: int, depth: int, image_shape: tuple[int, int, int]) -> None:
        super().__init__()
        channels, self.image_size = image_shape[0], image_shape[1:]
        sizes = [_halved(self.image_size)]
        while math.prod(sizes[-1]) > SMALLEST_SIDE**2:
            sizes.append(_halved(sizes[-1]))
        widths = [min(FINEST_WIDTH << level, GREATEST_WIDTH) for level in range(len(sizes))]
        width, size = widths[-1], sizes[-1]
        self.grid = nn.Sequential(
            nn.Linear(latent_width, width * math.prod(size)), nn.Unflatten(1, (width, *size))
        )
        self.blocks = nn.ModuleList()
        self.sizes = []
        for index in range(depth - 1):
            level = len(sizes) - 1 - index * len(sizes) // (depth - 1)
            self.blocks.append(ConvBlock(width, widths[level]))
            self.sizes.append(sizes[level])
            width = widths[level]
        # Four pixels from each cell, so that no convolution runs at the full size.
        self.pixels = nn.Sequential(
            nn.Conv2d(width, channels * 4, 3, padding=1), nn.PixelShuffle(2)
        )
        self.finest_size = sizes[0]

    def forward(self, latents: Tensor) -> Tensor:
        grid = self.grid(latents)
        for block, size in zip(self.blocks, self.sizes, strict=True):
            grid = _resized(grid, size)
            output = block(grid)
            # Without shortcuts, a decoder as deep as ResNet-50's tap hardly trains.
            grid = grid + output if output.shape == grid.shape else output
        pixels = self.pixels(_resized(grid, self.finest_size))
        return pixels[..., : self.image_size[0], : self.image_size[1]]


def _halved(size: tuple[int, int]) -> tuple[int, int]:
    return math.ceil(size[0] / 2), math.ceil(size[1] / 2)


def _resized(grid: Tensor, size: tuple[int, int]) -> Tensor:
    return grid if grid.shape[2:] == size else F.interpolate(grid, size=size)
