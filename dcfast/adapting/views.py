"""The two views that show an adapter what should not matter. Each is a warp of the whole image."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

DRAWS = 10
SMALLEST_CROP_SIDE, SHEAR, LIGHT = 0.6, 0.2, 0.3


def draw(images: int, seed: int) -> Tensor:
    """A row of numbers from -1 to 1 for each image, so that its views depend on no batch."""
    return 2 * torch.rand(images, DRAWS, generator=torch.Generator().manual_seed(seed)) - 1


def cropped(images: Tensor, draws: Tensor) -> Tensor:
    """A sheared crop in another light, which leaves the class of almost any image as it is."""
    width, height, lean, tilt, across, down, contrast, brightness = draws[:, :8].T
    width, height = (1 - (1 - SMALLEST_CROP_SIDE) * (side + 1) / 2 for side in (width, height))
    rows = [width, SHEAR * lean, (1 - width) * across], [SHEAR * tilt, height, (1 - height) * down]
    crops = _warped(images, rows, "border")
    mean = crops.mean((1, 2, 3), keepdim=True)
    contrast, brightness = (LIGHT * each.view(-1, 1, 1, 1) for each in (contrast, brightness))
    return (crops - mean) * (1 + contrast) + mean + brightness


def turned(images: Tensor, draws: Tensor) -> Tensor:
    """Turned by any angle, and mirrored half of the time. That suits cells, and not letters."""
    angle, mirror = math.pi * draws[:, 8], torch.where(draws[:, 9] < 0, -1, 1)
    cos, sin, still = angle.cos(), angle.sin(), torch.zeros_like(angle)
    return _warped(images, ([mirror * cos, -sin, still], [mirror * sin, cos, still]), "reflection")


def _warped(images: Tensor, rows: tuple[list[Tensor], list[Tensor]], padding: str) -> Tensor:
    matrices = torch.stack([torch.stack(row, 1) for row in rows], 1)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    warped = F.grid_sample(images, grid, padding_mode=padding, align_corners=False)
    return warped.contiguous(memory_format=torch.channels_last)
