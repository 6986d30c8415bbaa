"""Fused whitening, coloring and VICReg losses. Needs only torch, and Triton on a GPU."""

from dcfast_kernels import reference
from dcfast_kernels.accumulator import CorrelationAccumulator
from dcfast_kernels.backends import Backend
from dcfast_kernels.losses import (
    ColoringLoss,
    WhiteningLoss,
    coloring_loss,
    multiview_loss,
    vicreg_loss,
    whitening_loss,
)
from dcfast_kernels.target import ColoringTarget

# Of all three packages. It is not read from their metadata, which a bare checkout lacks.
__version__ = "0.2.0"

__all__ = [
    "Backend",
    "ColoringLoss",
    "ColoringTarget",
    "CorrelationAccumulator",
    "WhiteningLoss",
    "coloring_loss",
    "multiview_loss",
    "reference",
    "vicreg_loss",
    "whitening_loss",
]
