"""The public function: checks its arguments and picks a back end."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from dcfast_kernels.augment import torch_views
from dcfast_kernels.augment.geometry import Boxes, Crops, Size, fill_values, overlap, sides
from dcfast_kernels.augment.params import MAX_CHANNELS, Effects, Interpolation, ViewParams
from dcfast_kernels.backends import uses_triton


def augment(
    images: Tensor | Sequence[Tensor],
    params: ViewParams,
    *,
    size: Size,
    boxes: Tensor | None = None,
    fill: Sequence[float] | None = None,
    interpolation: Interpolation = "bicubic",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    rgb: bool | None = None,
    backend: Literal["auto", "triton", "torch"] = "auto",
) -> Tensor:
    """Return one view of each image, as a channels-last float32 tensor (n, c, height, width).

    `images` is a tensor (n, c, h, w) of any strides, or n tensors (c, h, w) of any sizes. They are
    uint8, or float32 from 0 for black to 1 for white, which is never rounded. `size` is one side,
    or a height and a width. `boxes` is a CPU integer tensor (n, 4) of top, left, height and width;
    without it the whole image is resized. With `fill`, a box may reach past its image, and the view
    has that colour there.

    `fill`, `mean` and `std` have a value for each channel, on a scale of 0 to 1. Every operator
    follows torchvision's definition, and a view does not depend on the rest of its batch.

    There may be 1 to 16 channels. Three are red, green and blue unless `rgb` is False. Any other
    channels are each treated as a gray image, which saturation, hue and gray leave as it is.
    """
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be auto, triton or torch, not {backend!r}")
    if interpolation not in ("bicubic", "bilinear"):
        raise ValueError(f"interpolation must be bicubic or bilinear, not {interpolation!r}")
    height, width = sides(size)
    if min(height, width) < 1:
        raise ValueError(f"size must be positive, not {size}")
    extents, channels, device = _measure(images)
    mean = (0.0,) * channels if mean is None else mean
    std = (1.0,) * channels if std is None else std
    if len(mean) != channels or len(std) != channels or min(std) <= 0:
        raise ValueError(
            f"the images need a mean and a positive std for each of their {channels} channels, "
            f"not {tuple(mean)} and {tuple(std)}"
        )
    if fill is not None and len(fill) != channels:
        raise ValueError(f"fill needs a value for each of {channels} channels, not {tuple(fill)}")
    if rgb and channels != 3:
        raise ValueError(f"RGB images have 3 channels, and these have {channels}")
    count = len(extents)
    effects = Effects.of(params, count, channels == 3 if rgb is None else bool(rgb))
    if height != width and effects.transpose.any():
        raise ValueError(f"params.quarter_turns must be even for views of {height}×{width}")

    shape = (count, channels, height, width)
    strides = (height * width * channels, 1, width * channels, channels)
    views = torch.empty_strided(shape, strides, dtype=torch.float32, device=device)
    if count == 0:
        return views
    crops = None
    if boxes is not None and fill is not None:
        inner, places = overlap(_checked_boxes(boxes, extents, padded=True), extents, size)
        crops = Crops(inner, places, fill_values(fill, deep=images[0].is_floating_point()))
    elif boxes is not None:
        crops = Crops(_checked_boxes(boxes, extents, padded=False))
    elif not isinstance(images, Tensor) or images.shape[2:] != (height, width):
        crops = Crops(np.hstack([np.zeros_like(extents), extents]))
    scale = [1 / (255 * deviation) for deviation in std]
    shift = [-centre / deviation for centre, deviation in zip(mean, std, strict=True)]
    if uses_triton(backend, device, "Augmentation"):
        from dcfast_kernels.augment.triton_views import render
    else:
        render = torch_views.render
    render(images, crops, effects, interpolation, scale, shift, views)
    return views


def _measure(images: Tensor | Sequence[Tensor]) -> tuple[Boxes, int, torch.device]:
    """Return each image's height and width, the channel count, and their one device."""
    dense = isinstance(images, Tensor)
    tensors = [images] if isinstance(images, Tensor) else images
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if (
        {tensor.dtype for tensor in tensors} not in ({torch.uint8}, {torch.float32})
        or set(map(len, shapes)) != {3 + dense}
        or not (extents := np.array(shapes)[:, -2:]).all()
    ):
        raise ValueError(
            "images must be one tensor (n, c, h, w) or several (c, h, w), "
            "and all uint8 or all float32"
        )
    channels, *others = sorted({shape[-3] for shape in shapes})
    if others or not 1 <= channels <= MAX_CHANNELS:
        raise ValueError(
            f"images must have one channel count from 1 to {MAX_CHANNELS}, on the axis before "
            f"their height, not {' and '.join(map(str, [channels, *others]))}"
        )
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        raise ValueError(f"images lie on several devices: {sorted(map(str, devices))}")
    return extents.repeat(shapes[0][0], 0) if dense else extents, channels, devices.pop()


def _checked_boxes(boxes: Tensor, extents: Boxes, *, padded: bool) -> Boxes:
    if boxes.shape != (len(extents), 4) or boxes.is_floating_point() or not boxes.is_cpu:
        raise ValueError(f"boxes must be a CPU integer tensor of shape ({len(extents)}, 4)")
    checked = boxes.numpy().astype(np.int64)
    corner, length = checked.T.copy().reshape(2, 2, -1)
    if padded:
        outside = (length < 1) | (corner <= -length) | (corner >= extents.T)
    else:
        outside = (length < 1) | (corner < 0) | (length > extents.T - corner)
    if outside.any():
        row = outside.any(0).argmax()
        raise ValueError(
            f"box {checked[row].tolist()} is empty or {'misses' if padded else 'leaves'} "
            f"image {row}, whose height and width are {extents[row].tolist()}"
        )
    return checked
