"""Fused augmentation: images and each sample's parameters in, normalised views out."""

from dcfast_kernels.augment.api import augment
from dcfast_kernels.augment.geometry import Size, fill_values, sides
from dcfast_kernels.augment.params import MAX_CHANNELS, MAX_SIGMA, Interpolation, ViewParams
from dcfast_kernels.augment.torch_crops import resized_crop

__all__ = [
    "MAX_CHANNELS",
    "MAX_SIGMA",
    "Interpolation",
    "Size",
    "ViewParams",
    "augment",
    "fill_values",
    "resized_crop",
    "sides",
]
