"""Colour jitter on tiles held in registers, and the layout of the table that drives it."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from dcfast_kernels.augment import params

# The columns of the float32 table, which has a row for each sample.
OPERATORS = tl.constexpr(0)  # Four columns: the operator at each turn.
AMOUNTS = tl.constexpr(4)  # Four columns: its amount.
CONTRAST_TURN = tl.constexpr(8)
FLIP = tl.constexpr(9)
GRAY = tl.constexpr(10)
SIGMA = tl.constexpr(11)
RADIUS = tl.constexpr(12)
SOLARIZE = tl.constexpr(13)
COLUMNS = tl.constexpr(14)

_BRIGHTNESS = tl.constexpr(params.BRIGHTNESS)
_CONTRAST = tl.constexpr(params.CONTRAST)
_HUE = tl.constexpr(params.HUE)
_RED, _GREEN, _BLUE = (tl.constexpr(weight) for weight in params.LUMA)


@triton.jit
def luma(red, green, blue):
    return _RED * red + _GREEN * green + _BLUE * blue


@triton.jit
def clip(value, low, high):
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def jitter(red, green, blue, row, turns, mean_luma):
    """Apply the first `turns` operators of a sample. Every branch is uniform over the tile."""
    turn = 0
    while turn < turns:
        operator = tl.load(row + OPERATORS + turn)
        amount = tl.load(row + AMOUNTS + turn)
        if operator == _HUE:
            red, green, blue = _turn_hue(red, green, blue, amount)
        else:
            # The other three blend with black, with the image's mean luma or with the pixel's.
            other = tl.where(operator == _CONTRAST, mean_luma, luma(red, green, blue))
            other *= tl.where(operator == _BRIGHTNESS, 0.0, 1.0 - amount)
            red = clip(red * amount + other, 0.0, 255.0)
            green = clip(green * amount + other, 0.0, 255.0)
            blue = clip(blue * amount + other, 0.0, 255.0)
        turn += 1
    return red, green, blue


@triton.jit
def _turn_hue(red, green, blue, shift):
    """The triangle waves of `torch_color._hue`."""
    high = tl.maximum(tl.maximum(red, green), blue)
    low = tl.minimum(tl.minimum(red, green), blue)
    hue = green + blue - red + high - 2.0 * low
    hue = tl.where(green >= blue, hue, -hue)
    red = _hue_wave(hue, low, high, 6.0 * shift)
    green = _hue_wave(hue, low, high, 6.0 * shift - 2.0)
    blue = _hue_wave(hue, low, high, 6.0 * shift - 4.0)
    return red, green, blue


@triton.jit
def _hue_wave(hue, low, high, offset):
    chroma = high - low
    offset = tl.where(offset < -3.0, offset + 6.0, offset)
    return clip(tl.abs(tl.abs(hue + offset * chroma) - 3.0 * chroma) + low - chroma, low, high)
