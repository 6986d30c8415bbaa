"""The first pass: resize each crop to uint8, and sum the luma that contrast will blend with."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from dcfast_kernels.augment.triton_color import COLUMNS, CONTRAST_TURN, clip, jitter, luma


@triton.jit(do_not_specialize=["size"])
def crop_kernel(
    sources,
    table,
    crops,
    luma_sums,
    size,
    sample_stride,
    channel_stride,
    row_stride,
    column_stride,
    SUPPORT: tl.constexpr,
    TILE: tl.constexpr,
):
    """`SUPPORT` is 2 for bicubic, 1 for bilinear and 0 where `crops` is already filled.

    A row of `sources` holds the address of a box's corner, three strides, its height and width.
    """
    sample, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    across = tl.cdiv(size, TILE)
    y = (tile // across * TILE + tl.arange(0, TILE))[:, None]
    x = (tile % across * TILE + tl.arange(0, TILE))[None, :]
    inside = (y < size) & (x < size)
    pixel = crops + sample * sample_stride + y.to(tl.int64) * row_stride + x * column_stride
    if SUPPORT == 0:
        red, green, blue = load_rgb(pixel, channel_stride, inside)
    else:
        y, x = tl.minimum(y, size - 1), tl.minimum(x, size - 1)
        red, green, blue = _resize(sources + sample * 6, y, x, size, SUPPORT, TILE)
        tl.store(pixel, red.to(tl.uint8), inside)
        tl.store(pixel + channel_stride, green.to(tl.uint8), inside)
        tl.store(pixel + channel_stride + channel_stride, blue.to(tl.uint8), inside)
    row = table + sample * COLUMNS
    red, green, blue = jitter(red, green, blue, row, tl.load(row + CONTRAST_TURN), 0.0)
    # One sum for each tile, since atomic additions would make the result vary from run to run.
    total = tl.sum(tl.where(inside, luma(red, green, blue), 0.0))
    tl.store(luma_sums + sample * tl.num_programs(1) + tile, total)


@triton.jit
def load_rgb(pixel, channel_stride, mask):
    red = tl.load(pixel, mask, 0).to(tl.float32)
    green = tl.load(pixel + channel_stride, mask, 0).to(tl.float32)
    blue = tl.load(pixel + channel_stride + channel_stride, mask, 0).to(tl.float32)
    return red, green, blue


@triton.jit
def _resize(source, y, x, size, SUPPORT: tl.constexpr, TILE: tl.constexpr):
    """Pillow's and torchvision's antialiased resize: rows first, rounding after each direction."""
    corner = tl.load(source).to(tl.pointer_type(tl.uint8))
    channel_stride, row_stride = tl.load(source + 1), tl.load(source + 2)
    column_stride = tl.load(source + 3)
    height, width = tl.load(source + 4).to(tl.int32), tl.load(source + 5).to(tl.int32)
    y_first, y_centre, y_spread, y_taps = _window(y, height, size, SUPPORT)
    x_first, x_centre, x_spread, x_taps = _window(x, width, size, SUPPORT)

    zeros = tl.zeros((TILE, TILE), tl.float32)
    red, green, blue, y_total = zeros, zeros, zeros, tl.zeros((TILE, 1), tl.float32)
    i = 0
    while i < y_taps:
        line = corner + (y_first + i) * row_stride
        r, g, b, x_total = zeros, zeros, zeros, tl.zeros((1, TILE), tl.float32)
        j = 0
        while j < x_taps:
            x_weight = _weight(x_first + j, x_centre, x_spread, width, SUPPORT)
            within = (y_first + i < height) & (x_first + j < width)
            dr, dg, db = load_rgb(line + (x_first + j) * column_stride, channel_stride, within)
            r, g, b = r + x_weight * dr, g + x_weight * dg, b + x_weight * db
            x_total += x_weight
            j += 1
        y_weight = _weight(y_first + i, y_centre, y_spread, height, SUPPORT)
        red += y_weight * _to_level(r / x_total)
        green += y_weight * _to_level(g / x_total)
        blue += y_weight * _to_level(b / x_total)
        y_total += y_weight
        i += 1
    return _to_level(red / y_total), _to_level(green / y_total), _to_level(blue / y_total)


@triton.jit
def _window(position, length, size, SUPPORT: tl.constexpr):
    """For output positions: the first tap, the filter's centre and spread, and the tap count."""
    scale = length.to(tl.float32) / size
    spread = tl.maximum(scale, 1.0)
    centre = (position + 0.5) * scale - 0.5
    first = tl.maximum(tl.floor(centre - SUPPORT * spread) + 1.0, 0.0).to(tl.int32)
    return first, centre, spread, tl.ceil(2 * SUPPORT * spread).to(tl.int32)


@triton.jit
def _weight(tap, centre, spread, length, SUPPORT: tl.constexpr):
    distance = tl.abs(tap - centre) / spread
    if SUPPORT == 1:
        weight = 1.0 - distance
    else:
        # Keys' cubic with a = -0.5.
        near = (1.5 * distance - 2.5) * distance * distance + 1.0
        far = ((2.5 - 0.5 * distance) * distance - 4.0) * distance + 2.0
        weight = tl.where(distance < 1.0, near, far)
    return tl.where((distance < SUPPORT) & (tap < length), weight, 0.0)


@triton.jit
def _to_level(value):
    return clip(tl.floor(value + 0.5), 0.0, 255.0)
