"""The whole augmentation in batched torch operators, for wherever Triton cannot run."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from dcfast_kernels.augment import torch_crops
from dcfast_kernels.augment.geometry import Crops
from dcfast_kernels.augment.params import (
    LUMA,
    NEUTRAL_JITTER,
    SATURATION,
    Effects,
    Interpolation,
    beside,
    blur_radius,
    constant,
    upload,
)

# A CPU makes some thirty passes over each pixel, so each thread takes as many as stay in its cache.
CPU_CHUNK_VALUES = 3 * 2**17
# Past this area, sorting a few images by their next operator costs more than the calls it saves.
MAX_CHUNKED_PIXELS = 128 * 128


@torch.inference_mode()  # Small operators spend much of their time on autograd's records.
def render(
    images: Tensor | Sequence[Tensor],
    crops: Crops | None,
    effects: Effects,
    interpolation: Interpolation,
    scale: Sequence[float],
    shift: Sequence[float],
    views: Tensor,
) -> None:
    """Fill `views`. `crops` is None where `images` is a tensor of finished crops."""
    count, channels, height, width = views.shape
    step = count
    if views.is_cpu:
        chunk_pixels = CPU_CHUNK_VALUES * torch.get_num_threads() // channels
        step = chunk_pixels // (height * width) if height * width <= MAX_CHUNKED_PIXELS else 1
    gain, bias = constant([scale, shift], views).view(2, channels, 1, 1)
    due, amounts = plan_jitter(effects)
    size = height, width
    by_matrices = torch_crops.suits_matrices(images, crops, size)
    for start in range(0, count, step):
        rows = slice(start, start + step)
        chunk, mirror_x, mirror_y = images[rows], effects.mirror_x[rows], effects.mirror_y[rows]
        if crops and by_matrices:
            assert isinstance(chunk, Tensor)
            boxes = crops.boxes[rows]
            pixels = torch_crops.by_matrices(chunk, boxes, mirror_x, mirror_y, size, interpolation)
        else:
            pixels = torch_crops.one_by_one(chunk, crops and crops.of(rows), size, interpolation)
            pixels = _where(mirror_x, pixels, lambda chosen: chosen.flip(-1))
            pixels = _where(mirror_y, pixels, lambda chosen: chosen.flip(-2))
        pixels = _where(effects.transpose[rows], pixels, lambda chosen: chosen.mT.contiguous())
        pixels = jitter(pixels, due[rows], amounts[rows], effects.rgb)
        pixels = _where(effects.gray[rows], pixels, lambda chosen: chosen.copy_(luma(chosen)))
        sigma = effects.sigma[rows]
        pixels = _where(sigma, pixels, partial(_blur, sigmas=sigma[sigma > 0].tolist()))
        pixels = _where(effects.solarize[rows], pixels, lambda p: p.clamp_(max=255 - p))
        # Channel by channel: one copy of all three would run an inner loop of three values.
        for view, levels in zip(
            views[rows].unbind(1), pixels.mul_(gain).add_(bias).unbind(1), strict=True
        ):
            view.copy_(levels)


def _where(chosen: NDArray[Any], pixels: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    (places,) = chosen.nonzero()
    if len(places) == len(chosen):
        return change(pixels)
    if len(places):
        rows = beside(places, pixels)
        pixels.index_copy_(0, rows, change(pixels.index_select(0, rows)))
    return pixels


def _blur(pixels: Tensor, sigmas: list[float]) -> Tensor:
    """A row is a weighted sum of its neighbours, which `embedding_bag` takes in a single pass."""
    count, channels = pixels.shape[:2]
    radius = blur_radius(max(sigmas))
    bells = constant([_gaussian(sigma, radius) for sigma in sigmas], pixels)[:, None]
    weights = None
    for _ in range(2):
        height, width = pixels.shape[2:]
        neighbours = _neighbours(channels * count, height, radius, pixels.device)
        if weights is None or height != width:
            weights = bells.expand(-1, channels * height, -1).reshape(neighbours.shape)
        lines = pixels.reshape(-1, width)
        lines = embedding_bag(neighbours, lines, mode="sum", per_sample_weights=weights)
        pixels = lines.view(count, channels, height, width).mT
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


def plan_jitter(effects: Effects) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """For each image, the operator and its amount at each of four turns."""
    changes = effects.jitter != NEUTRAL_JITTER
    changes[:, SATURATION:] &= effects.rgb
    turns = np.arange(len(changes))[:, None], effects.order
    return np.where(changes[turns], effects.order, _IDLE), effects.jitter[turns].astype(np.float32)


def jitter(
    pixels: Tensor, due: NDArray[np.int64], amounts: NDArray[np.float32], rgb: bool
) -> Tensor:
    """Adjust each image in its own order. `pixels`, of levels from 0 to 255, is overwritten.

    At each turn the images are sorted by the operator that is due, so an operator runs in place
    on one slice and no image pays for another's work.
    """
    operators: tuple[Callable[[Tensor, Tensor], None], ...]
    operators = (_brightness, partial(_contrast, rgb=rgb), _saturation, _hue)
    if len(pixels) == 1:
        alone = beside(amounts.reshape(4, 1, 1, 1, 1), pixels)
        for op, amount in zip(due.tolist()[0], alone.unbind(), strict=True):
            if op != _IDLE:
                operators[op](pixels, amount)
        return pixels
    origin, spare = np.arange(len(due)), torch.empty_like(pixels)
    for turn_due, turn_amounts in zip(due.T, amounts.T, strict=True):
        pixels, spare, origin = _sort(pixels, spare, origin, turn_due[origin])
        amount = beside(turn_amounts[origin].reshape(-1, 1, 1, 1), pixels)
        start = 0
        for operator, count in zip(operators, np.bincount(turn_due).tolist(), strict=False):
            if count:
                operator(pixels[start : start + count], amount[start : start + count])
            start += count
    return _sort(pixels, spare, origin, origin)[0]


def luma(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.chunk(3, 1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def _sort(
    pixels: Tensor, spare: Tensor, origin: NDArray[np.int64], keys: NDArray[np.int64]
) -> tuple[Tensor, Tensor, NDArray[np.int64]]:
    """Sort the images by `keys`, and with them `origin`, which holds each one's first place.

    The two buffers take turns, because a new one would come with page faults.
    """
    if (keys[:-1] <= keys[1:]).all():
        return pixels, spare, origin
    rows = keys.argsort(kind="stable")
    torch.index_select(pixels, 0, beside(rows, pixels), out=spare)
    return spare, pixels, origin[rows]


@lru_cache(maxsize=16)
def _by_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1).to(device)


def _brightness(pixels: Tensor, factor: Tensor) -> None:
    pixels.mul_(factor).clamp_(max=255)


def _contrast(pixels: Tensor, factor: Tensor, rgb: bool) -> None:
    means = pixels.mean((2, 3), keepdim=True)
    if rgb:
        means = (means * _by_channel(LUMA, pixels.device)).sum(1, keepdim=True)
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
    offset = (6 * shift + _by_channel((3.0, 1.0, 5.0), shift.device)).remainder_(6).sub_(3)
    torch.mul(chroma, offset, out=pixels).add_(hue).abs_().sub_(chroma, alpha=3).abs_()
    pixels.add_(foot).clamp_(low, high)
