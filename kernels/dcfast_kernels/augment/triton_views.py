"""Launch the two passes. Nothing here waits for the GPU."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from dcfast_kernels.augment.params import (
    CONTRAST,
    FILTER_SUPPORT,
    Interpolation,
    ViewParams,
    blur_radius,
    upload,
)
from dcfast_kernels.augment.triton_kernels import crop_kernel, effects_kernel

TILE, WARPS = 32, 8
# A blurred tile is larger, so that less of it is halo.
BLUR_TILE, BLUR_WARPS = 64, 8


def render(
    images: Tensor | Sequence[Tensor],
    boxes: Tensor | None,
    params: ViewParams,
    interpolation: Interpolation,
    scale: Sequence[float],
    shift: Sequence[float],
    rgb: bool,
    views: Tensor,
) -> None:
    """Fill `views`. `boxes` is None where `images` is a tensor of finished crops."""
    if views.is_cuda == bool(triton.knobs.runtime.interpret):
        raise RuntimeError(
            "The triton back end takes images on a GPU, or on the CPU with TRITON_INTERPRET=1. "
            'Use backend="torch" here.'
        )
    if not rgb or any(flags.any() for flags in params.orientation()[1:]):
        raise ValueError('The triton back end takes upright RGB views. Use backend="torch" here.')
    count, _, size, _ = views.shape
    table = upload(_table(params), views.device)
    if boxes is None:
        assert isinstance(images, Tensor)
        crops, sources, support = images, None, 0
    else:
        crops = views.new_empty(views.shape, dtype=torch.uint8)
        sources = upload(_sources(images, boxes), views.device)
        support = FILTER_SUPPORT[interpolation]
    tiles = triton.cdiv(size, TILE) ** 2
    luma_sums = views.new_empty((count, tiles))
    halo = blur_radius(float(params.sigma.max()))
    tile, warps = (BLUR_TILE, BLUR_WARPS) if halo else (TILE, WARPS)
    with torch.cuda.device_of(views):
        crop_kernel[count, tiles](
            *(sources, table, crops, luma_sums, size, *crops.stride()),
            SUPPORT=support,
            TILE=TILE,
            num_warps=WARPS,
        )
        effects_kernel[count, triton.cdiv(size, tile - 2 * halo) ** 2](
            *(crops, table, luma_sums, views, size, halo, tiles, *crops.stride(), *scale, *shift),
            BLUR=halo > 0,
            TILE=tile,
            SUMS=triton.next_power_of_2(tiles),
            num_warps=warps,
        )


def _table(params: ViewParams) -> Tensor:
    """The columns that `triton_kernels` names."""
    order = params.order.long()
    contrast_turn = (order == CONTRAST).byte().argmax(1)
    radius = (3 * params.sigma.double()).ceil()
    flip = params.orientation()[0]
    singles = (contrast_turn, flip, params.gray, params.sigma, radius, params.solarize)
    return torch.column_stack([order, params.jitter.gather(1, order), *singles]).float()


def _sources(images: Tensor | Sequence[Tensor], boxes: Tensor) -> Tensor:
    """Addresses let one launch read images of any sizes and strides where they lie."""
    if isinstance(images, Tensor):
        layout = torch.tensor([images.data_ptr(), *images.stride()[1:]]).repeat(len(images), 1)
        layout[:, 0] += torch.arange(len(images)) * images.stride(0)
    else:
        layout = torch.tensor([(image.data_ptr(), *image.stride()) for image in images])
    layout[:, 0] += (boxes[:, :2] * layout[:, 2:]).sum(1)
    return torch.cat([layout, boxes[:, 2:]], 1)
