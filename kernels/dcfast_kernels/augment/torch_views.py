"""The whole augmentation in batched torch operators, for machines with no GPU."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dcfast_kernels.augment.params import Interpolation, ViewParams, blur_radius
from dcfast_kernels.augment.torch_color import jitter, luma
from dcfast_kernels.augment.torch_crop import resized_crops

# A CPU makes some thirty passes over each pixel, so it takes as many as stay in its cache.
CPU_CHUNK_PIXELS = 2**18


def render(
    images: Tensor | Sequence[Tensor],
    boxes: Tensor | None,
    params: ViewParams,
    interpolation: Interpolation,
    scale: Sequence[float],
    shift: Sequence[float],
    views: Tensor,
) -> None:
    """Fill `views`. `boxes` is None where `images` is a tensor of finished crops."""
    count, _, size, _ = views.shape
    step = max(1, CPU_CHUNK_PIXELS // size**2) if views.is_cpu else count
    gain, bias = views.new_tensor([scale, shift]).view(2, 3, 1, 1)
    for start in range(0, count, step):
        rows = slice(start, start + step)
        chunk = images[rows]
        if boxes is None:
            assert isinstance(chunk, Tensor)
            pixels = chunk.to(torch.float32, memory_format=torch.contiguous_format)
        else:
            pixels = resized_crops(chunk, boxes[rows], size, interpolation)
        pixels = _apply_effects(pixels, params[rows]).mul_(gain).add_(bias)
        torch.stack(pixels.unbind(1), -1, out=views[rows].permute(0, 2, 3, 1))


def _apply_effects(pixels: Tensor, params: ViewParams) -> Tensor:
    _update(pixels, params.flip, lambda chosen: chosen.flip(-1))
    pixels, origin = jitter(pixels, params.jitter, params.order)
    if len(pixels) > 1:
        pixels = pixels.index_select(0, origin.argsort().to(pixels.device))
    _update(pixels, params.gray, lambda chosen: luma(chosen).expand_as(chosen))
    blurred = params.sigma > 0
    _update(pixels, blurred, lambda chosen: _blur(chosen, params.sigma[blurred]))
    _update(pixels, params.solarize, lambda chosen: torch.minimum(chosen, 255 - chosen))
    return pixels


def _update(pixels: Tensor, chosen: Tensor, change: Callable[[Tensor], Tensor]) -> None:
    rows = chosen.nonzero()[:, 0].to(pixels.device)
    if len(rows):
        pixels.index_copy_(0, rows, change(pixels.index_select(0, rows)))


def _blur(pixels: Tensor, sigma: Tensor) -> Tensor:
    radii = blur_radius(sigma)
    radius, size = int(radii.max()), pixels.shape[-1]
    taps = torch.arange(-radius, radius + 1, dtype=torch.float64)[:, None]
    weights = (-0.5 * (taps / sigma) ** 2).exp() * (taps.abs() <= radii)
    weights = (weights / weights.sum(0)).to(pixels)[..., None, None, None]
    # Mirrored edges. Unlike torch's own padding, this allows a radius past the image's side.
    last = size - 1
    mirror = last - (torch.arange(-radius, size + radius) % max(2 * last, 1) - last).abs()
    for _ in range(2):
        padded = pixels.index_select(2, mirror.to(pixels.device))
        pixels = padded[:, :, :size] * weights[0]
        for tap in range(1, len(weights)):
            pixels.addcmul_(padded[:, :, tap : tap + size], weights[tap])
        pixels = pixels.mT.contiguous()
    return pixels
