"""What happens to each sample after its crop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

import torch
from torch import Tensor

Interpolation = Literal["bicubic", "bilinear"]
# How far each filter reaches, in pixels.
FILTER_SUPPORT = {"bicubic": 2, "bilinear": 1}

# The columns of `ViewParams.jitter`, numbered as in torchvision's ColorJitter.
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
NEUTRAL_JITTER = (1.0, 1.0, 1.0, 0.0)
LUMA = (0.2989, 0.587, 0.114)
# The Triton kernel blurs within one tile, which must hold three sigmas on either side.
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
    """(n,) int: how many times to turn by 90 degrees, anticlockwise as `torch.rot90` does."""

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

    def check(self, count: int) -> None:
        """Raise ValueError unless these are valid parameters for `count` images."""
        for field in fields(self):
            value = getattr(self, field.name)
            shape = (count, 4) if field.name in ("jitter", "order") else (count,)
            if value is not None and (value.shape != shape or not value.is_cpu):
                raise ValueError(
                    f"params.{field.name} must be a CPU tensor of shape {shape}, "
                    f"not {tuple(value.shape)} on {value.device}"
                )
        if not (self.order.sort(1).values == torch.arange(4)).all():
            raise ValueError("each row of params.order must be a permutation of 0, 1, 2, 3")
        if not ((self.jitter[:, :HUE] >= 0).all() and (self.jitter[:, HUE].abs() <= 0.5).all()):
            raise ValueError("params.jitter needs factors of 0 or more and a hue within ±0.5")
        if not ((self.sigma >= 0) & (self.sigma <= MAX_SIGMA)).all():
            raise ValueError(f"params.sigma must lie between 0 and {MAX_SIGMA}")
        if self.quarter_turns is not None and self.quarter_turns.is_floating_point():
            raise ValueError("params.quarter_turns must be integers")

    def orientation(self) -> tuple[Tensor, Tensor, Tensor]:
        """Whether to mirror left to right, then top to bottom, and then to transpose."""
        across = self.flip.bool()
        none = torch.zeros_like(across)
        down = none if self.vertical_flip is None else self.vertical_flip.bool()
        if self.quarter_turns is None:
            return across, down, none
        turns = self.quarter_turns % 4
        return across ^ ((turns == 1) | (turns == 2)), down ^ (turns >= 2), turns % 2 == 1


def blur_radius(sigma: float) -> int:
    """The taps on each side of the centre. Beyond three sigmas lies under 0.3% of the weight."""
    return math.ceil(3 * sigma)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy a small CPU tensor to `device`. From pinned memory, the host need not wait for it."""
    if device.type != "cuda":
        return values
    return torch.empty_like(values, pin_memory=True).copy_(values).to(device, non_blocking=True)


def constant(values: Sequence[Any], like: Tensor) -> Tensor:
    """As `like.new_tensor(values)`, which would wait for a GPU."""
    return upload(torch.tensor(values, dtype=like.dtype), like.device)
