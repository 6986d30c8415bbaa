"""Colour jitter in torch operators, on float images (n, 3, h, w) of levels from 0 to 255."""

import torch
from torch import Tensor

from dcfast_kernels.augment.params import LUMA, NEUTRAL_JITTER, ViewParams, constant, upload

_IDLE = 4

Turns = list[list[tuple[int, float]]]
"""For each image, the operator and its amount at each of four turns."""


def plan_jitter(params: ViewParams) -> Turns:
    """Lists, because on a few dozen numbers Python is faster than a torch operator."""
    return [
        [(_IDLE if amounts[op] == NEUTRAL_JITTER[op] else op, amounts[op]) for op in order]
        for amounts, order in zip(params.jitter.tolist(), params.order.tolist(), strict=True)
    ]


def jitter(pixels: Tensor, turns: Turns) -> Tensor:
    """Adjust each image in its own order. `pixels` is overwritten.

    At each turn the images are sorted by the operator that is due, so an operator runs in place
    on one slice and no image pays for another's work.
    """
    origin, spare = list(range(len(turns))), torch.empty_like(pixels)
    for turn in range(4):
        pixels, spare, origin = _sort(pixels, spare, origin, [plan[turn][0] for plan in turns])
        due, amounts = zip(*[turns[image][turn] for image in origin], strict=True)
        amount = constant(amounts, pixels).view(-1, 1, 1, 1)
        start = 0
        for op, operator in enumerate((_brightness, _contrast, _saturation, _hue)):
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


def _contrast(pixels: Tensor, factor: Tensor) -> None:
    means = pixels.mean((2, 3), keepdim=True) * constant(LUMA, pixels).view(3, 1, 1)
    pixels.mul_(factor).add_(means.sum(1, keepdim=True) * (1 - factor)).clamp_(0, 255)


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
