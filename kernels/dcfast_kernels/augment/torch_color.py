"""Colour jitter in torch operators, on float images (n, 3, h, w) of levels from 0 to 255."""

import torch
from torch import Tensor

from dcfast_kernels.augment.params import LUMA, NEUTRAL_JITTER


def jitter(pixels: Tensor, amounts: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Adjust each image in its own order. Returns the images shuffled, and where each came from.

    At each of the four turns the images are sorted by the operator that is due, so an operator
    runs in place on one slice and no image pays for another's work. `pixels` is overwritten.
    """
    idle = len(_OPERATORS)
    due = torch.where(amounts == torch.tensor(NEUTRAL_JITTER), idle, torch.arange(idle))
    due, amounts = due.gather(1, order.long()), amounts.float().gather(1, order.long())
    origin = torch.arange(len(pixels))
    for turn in range(4):
        operators, shuffle = due[origin, turn].sort(stable=True)
        counts = operators.bincount(minlength=idle + 1).tolist()
        if max(counts) < len(pixels):
            pixels, origin = pixels.index_select(0, shuffle.to(pixels.device)), origin[shuffle]
        amount = amounts[origin, turn].view(-1, 1, 1, 1).to(pixels.device)
        start = 0
        for operator, count in zip(_OPERATORS, counts, strict=False):
            if count:
                operator(pixels[start : start + count], amount[start : start + count])
            start += count
    return pixels, origin


def luma(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.split(1, 1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def _brightness(pixels: Tensor, factor: Tensor) -> None:
    pixels.mul_(factor).clamp_(max=255)


def _contrast(pixels: Tensor, factor: Tensor) -> None:
    means = pixels.mean((2, 3), keepdim=True) * pixels.new_tensor(LUMA).view(3, 1, 1)
    pixels.mul_(factor).add_(means.sum(1, keepdim=True) * (1 - factor)).clamp_(0, 255)


def _saturation(pixels: Tensor, factor: Tensor) -> None:
    gray = luma(pixels).mul_(1 - factor)
    pixels.mul_(factor).add_(gray).clamp_(0, 255)


def _hue(pixels: Tensor, shift: Tensor) -> None:
    """Turn the hue of HSV with no division and no branch, both of which are slow on a CPU.

    A turn keeps a pixel's highest and lowest level. With the hue counted in sixths of a circle
    and multiplied by their difference, each channel is a clipped triangle wave of it.
    """
    red, green, blue = pixels.split(1, 1)
    high = torch.maximum(red, green).clamp_(min=blue)
    low = torch.minimum(red, green).clamp_(max=blue)
    chroma = high - low
    foot = low - chroma
    hue = (green + blue).sub_(red).sub_(foot).copysign_(green - blue)
    # Red, green and blue peak at 0, 2 and 4 sixths. Each offset is wrapped to within 3 of zero.
    offset = (6 * shift + shift.new_tensor([3.0, 1.0, 5.0]).view(3, 1, 1)).remainder_(6).sub_(3)
    torch.mul(chroma, offset, out=pixels).add_(hue).abs_().sub_(chroma, alpha=3).abs_()
    pixels.add_(foot).clamp_(low, high)


_OPERATORS = (_brightness, _contrast, _saturation, _hue)
