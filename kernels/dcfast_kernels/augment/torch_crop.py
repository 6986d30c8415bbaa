"""Antialiased resized crops in torch operators."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from dcfast_kernels.augment.params import Interpolation, upload

# Up to this side, two batched matrix products beat one call of `interpolate` for each image.
MATRIX_SIDE = 64
# Whole pixels times weights of 14 bits sum exactly in float32. The result is then the same
# whatever order the matrix library adds in, and so whatever the batch holds.
WEIGHT_STEPS = 2**14


def resized_crop(
    image: Tensor, box: Sequence[int], size: int | tuple[int, int], interpolation: Interpolation
) -> Tensor:
    """Resize the box (top, left, height, width) of one uint8 image (3, h, w)."""
    top, left, height, width = box
    crop = image[:, top : top + height, left : left + width]
    # Added here, the batch axis lets torch see interleaved pixels, which it resizes twice as fast.
    crop = crop.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
    if image.is_cpu:
        return interpolate(crop, size, mode=interpolation, antialias=True)[0]
    resized = interpolate(crop.float(), size, mode=interpolation, antialias=True)
    return _to_levels(resized[0], interpolation).byte()


def resized_crops(
    images: Tensor | Sequence[Tensor], boxes: Tensor, size: int, interpolation: Interpolation
) -> Tensor:
    """Return a float32 tensor (n, 3, size, size) of whole levels from 0 to 255."""
    if isinstance(images, Tensor) and max(size, *images.shape[2:]) <= MATRIX_SIDE:
        return _by_matrices(images, upload(boxes.long(), images.device), size, interpolation)
    crops = torch.empty(len(boxes), 3, size, size, dtype=torch.float32, device=images[0].device)
    for crop, image, box in zip(crops, images, boxes.tolist(), strict=True):
        crop.copy_(resized_crop(image, box, size, interpolation))
    return crops


def _by_matrices(images: Tensor, boxes: Tensor, size: int, interpolation: Interpolation) -> Tensor:
    count, _, height, width = images.shape
    top, left, box_height, box_width = boxes.unbind(1)
    # Two buffers take turns. With more, malloc gives pages back and has to fault them in again.
    room = count * 3 * max(height, size) * max(width, size)
    first, second = (images.new_empty(room, dtype=torch.float32) for _ in range(2))

    def shaped(buffer: Tensor, *shape: int) -> Tensor:
        return buffer[: count * math.prod(shape)].view(count, *shape)

    rows = shaped(first, height, 3, width).copy_(images.transpose(1, 2)).flatten(1, 2)
    narrow, resized = shaped(second, height * 3, size), shaped(first, size, 3 * size)
    # Like Pillow and torchvision, resize the rows first and round after each direction.
    torch.bmm(rows, _matrices(width, left, box_width, size, interpolation), out=narrow)
    columns = _to_levels(narrow, interpolation).view(count, height, -1)
    torch.bmm(_matrices(height, top, box_height, size, interpolation).mT, columns, out=resized)
    levels = _to_levels(resized, interpolation).view(count, size, 3, size)
    return shaped(second, 3, size, size).copy_(levels.transpose(1, 2))


def _matrices(
    side: int, start: Tensor, length: Tensor, size: int, interpolation: Interpolation
) -> Tensor:
    """For each span of a line, the (side, size) matrix that resizes it."""
    rows = (2 * side * length + side - start)[:, None] + torch.arange(side, device=start.device)
    weights = _weights(side, size, interpolation, start.device)
    return weights.index_select(0, rows.view(-1)).view(-1, side, size)


@lru_cache(maxsize=16)
def _weights(side: int, size: int, interpolation: Interpolation, device: torch.device) -> Tensor:
    """For each length, its matrix with zeros around it, so that any offset is a run of rows."""
    padded = torch.zeros(side + 1, 2 * side, size, dtype=torch.float32)
    for length in range(1, side + 1):
        impulses = torch.eye(length, dtype=torch.float64)[None, None]
        weights = interpolate(impulses, (length, size), mode=interpolation, antialias=True)[0, 0]
        padded[length, side : side + length] = (weights * WEIGHT_STEPS).round() / WEIGHT_STEPS
    return padded.view(-1, size).to(device)


def _to_levels(pixels: Tensor, interpolation: Interpolation) -> Tensor:
    pixels.add_(0.5).floor_()
    # Only bicubic has negative weights, which can overshoot.
    return pixels.clamp_(0, 255) if interpolation == "bicubic" else pixels
