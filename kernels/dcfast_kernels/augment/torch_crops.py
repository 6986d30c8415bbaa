"""Resizing boxes in torch operators. uint8 is rounded as Pillow rounds it, and float32 never is."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from dcfast_kernels.augment.geometry import Boxes, Crops, Size, fill_values, overlap, sides
from dcfast_kernels.augment.params import Flags, Interpolation, beside, constant

# Up to this side, two batched matrix products beat one call of `interpolate` for each image.
MATRIX_SIDE = 64
# Whole pixels times weights of 14 bits sum exactly in float32. The result is then the same
# whatever order the matrix library adds in, and so whatever the batch holds.
WEIGHT_STEPS = 2**14


def resized_crop(
    image: Tensor,
    box: Sequence[int],
    size: Size,
    interpolation: Interpolation,
    fill: Sequence[float] | None = None,
) -> Tensor:
    """Resize the box (top, left, height, width) of one image (c, h, w), in the image's own dtype.

    The image is uint8, or float32 from 0 to 1. With `fill`, a colour from 0 to 1, the box may reach
    past the image, and the result has that colour there.
    """
    if fill is None:
        return _resize(image, box, sides(size), interpolation)
    inner, place = overlap(box, image.shape[1:], size)
    colour = constant(fill_values(fill, deep=image.is_floating_point()), image)
    crop = colour.repeat(*sides(size), 1).permute(2, 0, 1)
    part = _part(crop, place.tolist())
    part.copy_(_resize(image, inner.tolist(), part.shape[1:], interpolation))
    return crop


def _resize(
    image: Tensor, box: Sequence[int], size: Sequence[int], interpolation: Interpolation
) -> Tensor:
    # Added here, the batch axis lets torch see interleaved pixels, which it resizes twice as fast.
    crop = _part(image, box).permute(1, 2, 0)[None].permute(0, 3, 1, 2)
    if image.is_floating_point():
        return interpolate(crop, size, mode=interpolation, antialias=True)[0].clamp_(0, 1)
    if image.is_cpu:
        return interpolate(crop, size, mode=interpolation, antialias=True)[0]
    # A GPU resizes only floats. To match a CPU, take the rows first and round after each direction.
    for shape in (crop.shape[2], size[1]), size:
        resized = interpolate(crop.float(), shape, mode=interpolation, antialias=True)
        crop = _to_levels(resized, interpolation)
    return crop[0].byte()


def _part(image: Tensor, box: Sequence[int]) -> Tensor:
    top, left, height, width = box
    return image[:, top : top + height, left : left + width]


def one_by_one(
    images: Tensor | Sequence[Tensor],
    crops: Crops | None,
    size: tuple[int, int],
    interpolation: Interpolation,
) -> Tensor:
    """Return a new float32 tensor (n, c, height, width) of levels from 0 to 255."""
    like = images if isinstance(images, Tensor) else images[0]
    pixels = like.new_empty((len(images), like.shape[-3], *size), dtype=torch.float32)
    if crops is None:
        pixels.copy_(like)
    else:
        if crops.places is not None:
            pixels.copy_(constant(crops.fill, pixels).view(-1, 1, 1))
        for row, box in enumerate(crops.boxes.tolist()):
            part = pixels[row]
            if crops.places is not None:
                part = _part(part, crops.places[row].tolist())
            part.copy_(_resize(images[row], box, part.shape[1:], interpolation))
    return pixels.mul_(255) if like.is_floating_point() else pixels


def suits_matrices(
    images: Tensor | Sequence[Tensor], crops: Crops | None, size: tuple[int, int]
) -> bool:
    if crops is None or crops.places is not None or not isinstance(images, Tensor):
        return False
    return max(*size, *images.shape[2:]) <= MATRIX_SIDE


def by_matrices(
    images: Tensor,
    boxes: Boxes,
    mirror_x: Flags,
    mirror_y: Flags,
    size: tuple[int, int],
    interpolation: Interpolation,
) -> Tensor:
    """As `one_by_one`, and mirrored at no cost."""
    count, channels, height, width = images.shape
    top, left, box_height, box_width = boxes.T
    tall, wide = size
    deep = images.is_floating_point()
    # Two buffers take turns. With more, malloc gives pages back and has to fault them in again.
    room = count * channels * max(height, tall) * max(width, wide)
    first, second = (images.new_empty(room, dtype=torch.float32) for _ in range(2))

    def shaped(buffer: Tensor, *shape: int) -> Tensor:
        return buffer[: math.prod(shape)].view(shape)

    def matrices(side: int, outputs: int, start: Boxes, length: Boxes, mirror: Flags) -> Tensor:
        """For each span of a line, the (side, outputs) matrix that resizes it."""
        rows = (2 * side * (2 * length + mirror) + side - start)[:, None] + np.arange(side)
        weights = _weights(side, outputs, interpolation, deep, images.device)
        return weights.index_select(0, beside(rows.ravel(), images)).view(count, side, outputs)

    rows = shaped(first, *images.shape).copy_(images).flatten(1, 2)
    narrow = shaped(second, count, channels * height, wide)
    # Like Pillow and torchvision, resize the rows first and round uint8 after each direction.
    torch.bmm(rows, matrices(width, wide, left, box_width, mirror_x), out=narrow)
    if not deep:
        _to_levels(narrow, interpolation)
    resized = shaped(first, channels, count, tall, wide)
    down = matrices(height, tall, top, box_height, mirror_y).mT
    for plane, result in zip(narrow.split(height, 1), resized, strict=True):
        torch.bmm(down, plane, out=result)
    levels = shaped(second, count, channels, tall, wide)
    if deep:
        return torch.mul(resized.transpose(0, 1), 255, out=levels).clamp_(0, 255)
    return _to_levels(resized.transpose(0, 1), interpolation, levels)


@lru_cache(maxsize=16)
def _weights(
    side: int, outputs: int, interpolation: Interpolation, deep: bool, device: torch.device
) -> Tensor:
    """For each length, its matrix and its mirrored one.

    They have zeros around them, so that any offset is a run of rows.
    """
    padded = torch.zeros(side + 1, 2 * side, outputs, dtype=torch.float32)
    for length in range(1, side + 1):
        impulses = torch.eye(length, dtype=torch.float64)[None, None]
        weights = interpolate(impulses, (length, outputs), mode=interpolation, antialias=True)[0, 0]
        if not deep:  # Rounded weights do not quite sum to 1, which 16 bits would show as stripes.
            weights = (weights * WEIGHT_STEPS).round() / WEIGHT_STEPS
        padded[length, side : side + length] = weights
    return torch.stack([padded, padded.flip(2)], 1).view(-1, outputs).to(device)


def _to_levels(pixels: Tensor, interpolation: Interpolation, out: Tensor | None = None) -> Tensor:
    """Round, in place unless `out` is given."""
    pixels = torch.add(pixels, 0.5, out=pixels if out is None else out).floor_()
    # Only bicubic has negative weights, which can overshoot.
    return pixels.clamp_(0, 255) if interpolation == "bicubic" else pixels
