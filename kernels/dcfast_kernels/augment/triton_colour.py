"""The table that drives the kernels, and the operators that change a pixel by its own levels."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from dcfast_kernels.augment import params

# The table is float32. Its first row holds each channel's scale and then its shift. Each other row
# holds one sample: sixteen settings, and then as int64 the place of its box in memory. Where
# views are padded, the box's place in the view follows, and one last row holds the fill.
ROW = tl.constexpr(32)
SETTINGS = tl.constexpr(16)
AMOUNTS = tl.constexpr(0)  # Four columns, as in `ViewParams.jitter`.
ORDER = tl.constexpr(4)  # The operator at each turn, in two bits each from the lowest.
CONTRAST_TURN = tl.constexpr(5)
GRAY = tl.constexpr(6)
SIGMA = tl.constexpr(7)
RADIUS = tl.constexpr(8)
SOLARIZE = tl.constexpr(9)
MIRROR_X = tl.constexpr(10)
MIRROR_Y = tl.constexpr(11)
TRANSPOSE = tl.constexpr(12)
SAMPLE = tl.constexpr(13)
PLACE = tl.constexpr(28)  # Four columns: top, left, height and width.

_BRIGHTNESS = tl.constexpr(params.BRIGHTNESS)
_CONTRAST = tl.constexpr(params.CONTRAST)
_SATURATION = tl.constexpr(params.SATURATION)
_HUE = tl.constexpr(params.HUE)
_RED, _GREEN, _BLUE = (tl.constexpr(weight) for weight in params.LUMA)


@triton.jit
def setting(settings, column):
    """A warp loads its sample's settings once, and picks each one from its registers."""
    return tl.sum(tl.where(tl.arange(0, SETTINGS) == column, settings, 0.0))


@triton.jit
def jitter_of(settings):
    return (
        setting(settings, ORDER).to(tl.int32),
        setting(settings, AMOUNTS + _BRIGHTNESS),
        setting(settings, AMOUNTS + _CONTRAST),
        setting(settings, AMOUNTS + _SATURATION),
        setting(settings, AMOUNTS + _HUE),
    )


@triton.jit
def contrast_centre(means, T: tl.constexpr):
    """What contrast blends with: the mean luma of RGB, and otherwise each channel's own mean."""
    if T.rgb:
        lane = tl.arange(0, 4)
        centre = tl.sum(means * _luma(lane == 0, lane == 1, lane == 2))
    else:
        centre = means[None, None, :]
    return centre


@triton.jit
def recolour(pixels, jitter, turns, centre, gray, T: tl.constexpr):
    """Apply the first `turns` operators and then gray. Every branch is uniform over the tile."""
    order, brightness, contrast, saturation, hue = jitter
    turn = 0
    if T.rgb:
        even, odd = tl.split(tl.reshape(pixels, pixels.shape[0], pixels.shape[1], 2, 2))
        red, blue = tl.split(even)
        green, _ = tl.split(odd)
        red, green, blue = red.to(tl.float32), green.to(tl.float32), blue.to(tl.float32)
        while turn < turns:
            operator = order >> 2 * turn & 3
            if operator <= _CONTRAST:
                other = tl.where(operator == _CONTRAST, centre, 0.0)
                factor = tl.where(operator == _CONTRAST, contrast, brightness)
                red, green, blue = _blend_rgb(red, green, blue, other, factor)
            elif operator == _SATURATION:
                red, green, blue = _blend_rgb(red, green, blue, _luma(red, green, blue), saturation)
            else:
                red, green, blue = _turn_hue(red, green, blue, hue)
            turn += 1
        if gray:
            red = _luma(red, green, blue)
            green, blue = red, red
        padding = tl.zeros_like(red)
        pixels = tl.reshape(tl.join(tl.join(red, blue), tl.join(green, padding)), pixels.shape)
    else:
        pixels = pixels.to(tl.float32)
        while turn < turns:
            operator = order >> 2 * turn & 3
            if operator == _BRIGHTNESS:
                pixels = _blend(pixels, 0.0, brightness)
            elif operator == _CONTRAST:
                pixels = _blend(pixels, centre, contrast)
            turn += 1
    return pixels


@triton.jit
def clip(value, low, high):
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def _luma(red, green, blue):
    return _RED * red + _GREEN * green + _BLUE * blue


@triton.jit
def _blend(levels, other, factor):
    return clip(levels * factor + other * (1.0 - factor), 0.0, 255.0)


@triton.jit
def _blend_rgb(red, green, blue, other, factor):
    return _blend(red, other, factor), _blend(green, other, factor), _blend(blue, other, factor)


@triton.jit
def _turn_hue(red, green, blue, shift):
    """The triangle waves of `torch_views._hue`."""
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
