"""What happens to each sample after its crop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Interpolation = Literal["bicubic", "bilinear"]
Flags = NDArray[np.bool_]
# How far each filter reaches, in pixels.
FILTER_SUPPORT = {"bicubic": 2, "bilinear": 1}

# The columns of `ViewParams.jitter`, numbered as in torchvision's ColorJitter.
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
NEUTRAL_JITTER = (1.0, 1.0, 1.0, 0.0)
LUMA = (0.2989, 0.587, 0.114)
# The Triton kernel sums its bell over 64 taps, which must hold three sigmas on either side.
MAX_SIGMA = 8.0
MAX_CHANNELS = 16


@dataclass(frozen=True)
class ViewParams:
    """CPU tensors with a row for each sample.

    The flips apply first and the turns next. The other effects follow in the order of the fields.
    """

    flip: Tensor
    """(n,) bool: mirror left to right."""
    jitter: Tensor
    """(n, 4) float: the factors of brightness, contrast and saturation, and the hue shift."""
    order: Tensor
    """(n, 4) int: the order in which the columns of `jitter` apply."""
    gray: Tensor
    """(n,) bool: replace each channel by the luma."""
    sigma: Tensor
    """(n,) float: the Gaussian blur's width in pixels, or 0 for none."""
    solarize: Tensor
    """(n,) bool: invert the upper half of the range."""
    vertical_flip: Tensor | None = None
    """(n,) bool: mirror top to bottom."""
    quarter_turns: Tensor | None = None
    """(n,) int: how many times to turn by 90 degrees, anticlockwise as `torch.rot90` does.

    A view that is not square takes only even counts, since an odd one would change its shape.
    """

    @classmethod
    def neutral(cls, count: int) -> Self:
        """Parameters that change nothing, to be edited in place or with `dataclasses.replace`."""
        return cls(
            flip=torch.zeros(count, dtype=torch.bool),
            jitter=torch.tensor(NEUTRAL_JITTER).repeat(count, 1),
            order=torch.arange(4).repeat(count, 1),
            gray=torch.zeros(count, dtype=torch.bool),
            sigma=torch.zeros(count),
            solarize=torch.zeros(count, dtype=torch.bool),
            vertical_flip=torch.zeros(count, dtype=torch.bool),
            quarter_turns=torch.zeros(count, dtype=torch.int64),
        )


class Effects(NamedTuple):
    """Checked `ViewParams`, as the back ends take them.

    They are in NumPy, where a call on a few hundred numbers costs a fraction of a torch operator's.
    """

    rgb: bool
    mirror_x: Flags
    mirror_y: Flags
    transpose: Flags
    """The flips and turns come to two mirrors and then a transposition."""
    jitter: NDArray[np.floating]
    order: NDArray[np.int64]
    gray: Flags
    sigma: NDArray[np.floating]
    solarize: Flags

    @classmethod
    def of(cls, params: ViewParams, count: int, rgb: bool) -> Self:
        """Raise ValueError unless `params` are valid for `count` images."""

        def read(name: str, *row: int) -> NDArray[Any]:
            value, shape = getattr(params, name), (count, *row)
            if value is None:
                return np.zeros(shape, np.int64)
            if value.shape != shape or not value.is_cpu:
                raise ValueError(
                    f"params.{name} must be a CPU tensor of shape {shape}, "
                    f"not {tuple(value.shape)} on {value.device}"
                )
            if value.requires_grad or value.dtype == torch.bfloat16:
                value = value.detach().float()
            return value.numpy()

        flip, vertical_flip, gray, solarize = (
            read(name).astype(bool) for name in ("flip", "vertical_flip", "gray", "solarize")
        )
        jitter, order = read("jitter", 4), read("order", 4)
        sigma, turns = read("sigma"), read("quarter_turns")
        if (np.sort(order) != (0, 1, 2, 3)).any():
            raise ValueError("each row of params.order must be a permutation of 0, 1, 2, 3")
        if not ((jitter.T[:HUE] >= 0).all() and (abs(jitter[:, HUE]) <= 0.5).all()):
            raise ValueError("params.jitter needs factors of 0 or more and a hue within ±0.5")
        if not ((sigma >= 0) & (sigma <= MAX_SIGMA)).all():
            raise ValueError(f"params.sigma must lie between 0 and {MAX_SIGMA}")
        if turns.dtype.kind == "f":
            raise ValueError("params.quarter_turns must be integers")
        odd, half = turns & 1 != 0, turns & 2 != 0
        mirrors = flip ^ odd ^ half, vertical_flip ^ half
        return cls(rgb, *mirrors, odd, jitter, order.astype(np.int64), gray & rgb, sigma, solarize)


def blur_radius(sigma: float) -> int:
    """The taps on each side of the centre. Beyond three sigmas lies under 0.3% of the weight."""
    return math.ceil(3 * sigma)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy a small CPU tensor to `device`. From pinned memory, the host need not wait for it."""
    if device.type != "cuda":
        return values
    return torch.empty_like(values, pin_memory=True).copy_(values).to(device, non_blocking=True)


def beside(values: NDArray[Any], pixels: Tensor) -> Tensor:
    """An array as a tensor on the device of `pixels`."""
    return upload(torch.from_numpy(values), pixels.device)


def constant(values: Sequence[Any], like: Tensor) -> Tensor:
    """As `like.new_tensor(values)`, which would wait for a GPU."""
    return upload(torch.tensor(values, dtype=like.dtype), like.device)
