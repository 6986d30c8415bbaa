"""The public function: checks its arguments and picks a back end."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from dcfast_kernels.augment import torch_views
from dcfast_kernels.augment.params import Interpolation, ViewParams
from dcfast_kernels.backends import uses_triton


def augment(
    images: Tensor | Sequence[Tensor],
    params: ViewParams,
    *,
    size: int,
    boxes: Tensor | None = None,
    interpolation: Interpolation = "bicubic",
    mean: Sequence[float] = (0.0, 0.0, 0.0),
    std: Sequence[float] = (1.0, 1.0, 1.0),
    backend: Literal["auto", "triton", "torch"] = "auto",
) -> Tensor:
    """Return one view of each image, as a channels-last float32 tensor (n, 3, size, size).

    `images` is a uint8 tensor (n, 3, h, w) of any strides, or n tensors (3, h, w) of any sizes.
    `boxes` is a CPU integer tensor (n, 4) of top, left, height and width; without it the whole
    image is resized. `mean` and `std` are on a scale of 0 to 1. Every operator follows
    torchvision's definition, and a sample's view does not depend on the rest of the batch.
    """
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be auto, triton or torch, not {backend!r}")
    if interpolation not in ("bicubic", "bilinear"):
        raise ValueError(f"interpolation must be bicubic or bilinear, not {interpolation!r}")
    if size < 1 or len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise ValueError("size must be positive, with three means and three positive stds")
    extents, device = _measure(images)
    params.check(len(extents))
    if boxes is not None:
        _check_boxes(boxes, extents)
    elif not isinstance(images, Tensor) or images.shape[2:] != (size, size):
        boxes = torch.cat([torch.zeros_like(extents), extents], 1)

    views = torch.empty((len(extents), size, size, 3), dtype=torch.float32, device=device)
    views = views.permute(0, 3, 1, 2)
    if len(views) == 0:
        return views
    scale = [1 / (255 * deviation) for deviation in std]
    shift = [-centre / deviation for centre, deviation in zip(mean, std, strict=True)]
    if uses_triton(backend, device, "Augmentation"):
        from dcfast_kernels.augment.triton_views import render
    else:
        render = torch_views.render
    render(images, boxes, params, interpolation, scale, shift, views)
    return views


def _measure(images: Tensor | Sequence[Tensor]) -> tuple[Tensor, torch.device]:
    """Return each image's height and width, and the device that holds them all."""
    dense = isinstance(images, Tensor)
    tensors = [images] if isinstance(images, Tensor) else images
    if not tensors or not all(
        tensor.dtype == torch.uint8
        and tensor.ndim == 3 + dense
        and tensor.shape[-3] == 3
        and min(tensor.shape[-2:]) > 0
        for tensor in tensors
    ):
        raise ValueError("images must be a uint8 tensor (n, 3, h, w), or uint8 tensors (3, h, w)")
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        raise ValueError(f"images lie on several devices: {sorted(map(str, devices))}")
    extents = torch.tensor([tensor.shape[-2:] for tensor in tensors])
    return extents.expand(len(images), 2), devices.pop()


def _check_boxes(boxes: Tensor, extents: Tensor) -> None:
    if boxes.shape != (len(extents), 4) or boxes.is_floating_point() or not boxes.is_cpu:
        raise ValueError(f"boxes must be a CPU integer tensor of shape ({len(extents)}, 4)")
    corner, sides = boxes[:, :2], boxes[:, 2:]
    outside = ((corner < 0) | (sides < 1) | (sides > extents - corner)).any(1)
    if outside.any():
        row = int(outside.nonzero()[0])
        raise ValueError(
            f"box {boxes[row].tolist()} is empty or leaves image {row}, "
            f"whose height and width are {extents[row].tolist()}"
        )
