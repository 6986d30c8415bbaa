"""The whole augmentation in batched torch operators, for wherever Triton cannot run."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, interpolate

from dcfast_kernels.augment.params import (
    LUMA,
    NEUTRAL_JITTER,
    SATURATION,
    Boxes,
    Effects,
    Interpolation,
    blur_radius,
    constant,
    upload,
)

# A CPU makes some thirty passes over each pixel, so each thread takes as many as stay in its cache.
CPU_CHUNK_VALUES = 3 * 2**17
# Past this side, sorting a few images by their next operator costs more than the calls it saves.
MAX_CHUNKED_SIDE = 128

# Up to this side, two batched matrix products beat one call of `interpolate` for each image.
MATRIX_SIDE = 64
# Whole pixels times weights of 14 bits sum exactly in float32. The result is then the same
# whatever order the matrix library adds in, and so whatever the batch holds.
WEIGHT_STEPS = 2**14


@torch.inference_mode()  # Small operators spend much of their time on autograd's records.
def render(
    images: Tensor | Sequence[Tensor],
    boxes: Boxes | None,
    effects: Effects,
    interpolation: Interpolation,
    scale: Sequence[float],
    shift: Sequence[float],
    views: Tensor,
) -> None:
    """Fill `views`. `boxes` is None where `images` is a tensor of finished crops."""
    count, channels, size, _ = views.shape
    step = count
    if views.is_cpu:
        chunk_pixels = CPU_CHUNK_VALUES * torch.get_num_threads() // channels
        step = chunk_pixels // size**2 if size <= MAX_CHUNKED_SIDE else 1
    gain, bias = constant([scale, shift], views).view(2, channels, 1, 1)
    turns = plan_jitter(effects)
    across, down, transpose = (
        flags.tolist() for flags in (effects.mirror_x, effects.mirror_y, effects.transpose)
    )
    gray, sigma, solarize = (
        column.tolist() for column in (effects.gray, effects.sigma, effects.solarize)
    )
    for start in range(0, count, step):
        rows = slice(start, start + step)
        chunk = images[rows]
        if boxes is None:
            assert isinstance(chunk, Tensor)
            pixels = chunk.to(torch.float32, memory_format=torch.contiguous_format)
        else:
            pixels = resized_crops(chunk, torch.from_numpy(boxes[rows]), size, interpolation)
        pixels = _where(across[rows], pixels, lambda chosen: chosen.flip(-1))
        pixels = _where(down[rows], pixels, lambda chosen: chosen.flip(-2))
        pixels = _where(transpose[rows], pixels, lambda chosen: chosen.mT.contiguous())
        pixels = jitter(pixels, turns[rows], effects.rgb)
        pixels = _where(gray[rows], pixels, lambda chosen: torch.cat([luma(chosen)] * 3, 1))
        pixels = _where(sigma[rows], pixels, partial(_blur, sigmas=[s for s in sigma[rows] if s]))
        pixels = _where(solarize[rows], pixels, lambda chosen: chosen.clamp_(max=255 - chosen))
        # Channel by channel: one copy of all three would run an inner loop of three values.
        for channel, levels in enumerate(pixels.mul_(gain).add_(bias).unbind(1)):
            views[rows, channel] = levels


def _where(chosen: Sequence[float], pixels: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    if all(chosen):
        return change(pixels)
    if any(chosen):
        rows = upload(torch.tensor([row for row, on in enumerate(chosen) if on]), pixels.device)
        pixels.index_copy_(0, rows, change(pixels.index_select(0, rows)))
    return pixels


def _blur(pixels: Tensor, sigmas: list[float]) -> Tensor:
    """A row is a weighted sum of its neighbours, which `embedding_bag` takes in a single pass."""
    (count, channels, size, _), radius = pixels.shape, blur_radius(max(sigmas))
    neighbours = _neighbours(channels * count, size, radius, pixels.device)
    weights = constant([_gaussian(sigma, radius) for sigma in sigmas], pixels)
    weights = weights[:, None].expand(-1, channels * size, -1).reshape(neighbours.shape)
    for _ in range(2):
        lines = pixels.reshape(-1, size)
        lines = embedding_bag(neighbours, lines, mode="sum", per_sample_weights=weights)
        pixels = lines.view(count, channels, size, size).mT
    return pixels


def _gaussian(sigma: float, radius: int) -> list[float]:
    """Zero past this sigma's own radius, so that a wider blur in the batch changes nothing."""
    own = blur_radius(sigma)
    bell = [math.exp(-0.5 * (tap / sigma) ** 2) for tap in range(-own, own + 1)]
    total, padding = sum(bell), [0.0] * (radius - own)
    return padding + [weight / total for weight in bell] + padding


@lru_cache(maxsize=32)
def _neighbours(planes: int, size: int, radius: int, device: torch.device) -> Tensor:
    """The rows within `radius` of each row in a stack of planes, mirrored at a plane's edges."""
    last = size - 1
    near = torch.arange(size)[:, None] + torch.arange(-radius, radius + 1)
    mirrored = last - (near % max(2 * last, 1) - last).abs()
    starts = torch.arange(planes, device=device)[:, None, None] * size
    return (starts + upload(mirrored, device)).flatten(0, 1)


_IDLE = 4

Turns = list[list[tuple[int, float]]]
"""For each image, the operator and its amount at each of four turns."""


def plan_jitter(effects: Effects) -> Turns:
    """Lists, because on a few dozen numbers Python is faster than a torch operator."""
    known = _IDLE if effects.rgb else SATURATION
    return [
        [
            (_IDLE if op >= known or amounts[op] == NEUTRAL_JITTER[op] else op, amounts[op])
            for op in order
        ]
        for amounts, order in zip(effects.jitter.tolist(), effects.order.tolist(), strict=True)
    ]


def jitter(pixels: Tensor, turns: Turns, rgb: bool) -> Tensor:
    """Adjust each image in its own order. `pixels`, of levels from 0 to 255, is overwritten.

    At each turn the images are sorted by the operator that is due, so an operator runs in place
    on one slice and no image pays for another's work.
    """
    origin, spare = list(range(len(turns))), torch.empty_like(pixels)
    for turn in range(4):
        pixels, spare, origin = _sort(pixels, spare, origin, [plan[turn][0] for plan in turns])
        due, amounts = zip(*[turns[image][turn] for image in origin], strict=True)
        amount = constant(amounts, pixels).view(-1, 1, 1, 1)
        start = 0
        for op, operator in enumerate(
            (_brightness, partial(_contrast, rgb=rgb), _saturation, _hue)
        ):
            if (stop := start + due.count(op)) > start:
                operator(pixels[start:stop], amount[start:stop])
            start = stop
    return _sort(pixels, spare, origin, list(range(len(turns))))[0]


def luma(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.chunk(3, 1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def _sort(
    pixels: Tensor, spare: Tensor, origin: list[int], keys: list[int]
) -> tuple[Tensor, Tensor, list[int]]:
    """Sort by `keys`, which are indexed by each image's first place, as `origin` records it.

    The two buffers take turns, because a new one would come with page faults.
    """
    held = [keys[image] for image in origin]
    if held == sorted(held):
        return pixels, spare, origin
    rows = sorted(range(len(held)), key=held.__getitem__)
    torch.index_select(pixels, 0, upload(torch.tensor(rows), pixels.device), out=spare)
    return spare, pixels, [origin[row] for row in rows]


def _brightness(pixels: Tensor, factor: Tensor) -> None:
    pixels.mul_(factor).clamp_(max=255)


def _contrast(pixels: Tensor, factor: Tensor, rgb: bool) -> None:
    means = pixels.mean((2, 3), keepdim=True)
    if rgb:
        means = (means * constant(LUMA, pixels).view(3, 1, 1)).sum(1, keepdim=True)
    pixels.mul_(factor).add_(means * (1 - factor)).clamp_(0, 255)


def _saturation(pixels: Tensor, factor: Tensor) -> None:
    gray = luma(pixels).mul_(1 - factor)
    pixels.mul_(factor).add_(gray).clamp_(0, 255)


def _hue(pixels: Tensor, shift: Tensor) -> None:
    """Turn the hue of HSV with no division and no branch, both of which are slow on a CPU.

    A turn keeps a pixel's highest and lowest level. With the hue counted in sixths of a circle
    and multiplied by their difference, each channel is a clipped triangle wave of it.
    """
    red, green, blue = pixels.chunk(3, 1)
    high = torch.maximum(red, green).clamp_(min=blue)
    low = torch.minimum(red, green).clamp_(max=blue)
    chroma = high - low
    foot = low - chroma
    hue = (green + blue).sub_(red).sub_(foot).copysign_(green - blue)
    # Red, green and blue peak at 0, 2 and 4 sixths. Each offset is wrapped to within 3 of zero.
    offset = (6 * shift + constant([3.0, 1.0, 5.0], shift).view(3, 1, 1)).remainder_(6).sub_(3)
    torch.mul(chroma, offset, out=pixels).add_(hue).abs_().sub_(chroma, alpha=3).abs_()
    pixels.add_(foot).clamp_(low, high)


def resized_crop(
    image: Tensor, box: Sequence[int], size: int | tuple[int, int], interpolation: Interpolation
) -> Tensor:
    """Resize the box (top, left, height, width) of one uint8 image (c, h, w)."""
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
    """Return a float32 tensor (n, c, size, size) of whole levels from 0 to 255."""
    if isinstance(images, Tensor) and max(size, *images.shape[2:]) <= MATRIX_SIDE:
        return _by_matrices(images, upload(boxes.long(), images.device), size, interpolation)
    crops = images[0].new_empty((len(boxes), len(images[0]), size, size), dtype=torch.float32)
    for crop, image, box in zip(crops, images, boxes.tolist(), strict=True):
        crop.copy_(resized_crop(image, box, size, interpolation))
    return crops


def _by_matrices(images: Tensor, boxes: Tensor, size: int, interpolation: Interpolation) -> Tensor:
    count, channels, height, width = images.shape
    top, left, box_height, box_width = boxes.unbind(1)
    # Two buffers take turns. With more, malloc gives pages back and has to fault them in again.
    room = count * channels * max(height, size) * max(width, size)
    first, second = (images.new_empty(room, dtype=torch.float32) for _ in range(2))

    def shaped(buffer: Tensor, *shape: int) -> Tensor:
        return buffer[: count * math.prod(shape)].view(count, *shape)

    rows = shaped(first, height, channels, width).copy_(images.transpose(1, 2)).flatten(1, 2)
    narrow, resized = shaped(second, height * channels, size), shaped(first, size, channels * size)
    # Like Pillow and torchvision, resize the rows first and round after each direction.
    torch.bmm(rows, _matrices(width, left, box_width, size, interpolation), out=narrow)
    columns = _to_levels(narrow, interpolation).view(count, height, -1)
    torch.bmm(_matrices(height, top, box_height, size, interpolation).mT, columns, out=resized)
    levels = _to_levels(resized, interpolation).view(count, size, channels, size)
    return shaped(second, channels, size, size).copy_(levels.transpose(1, 2))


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
