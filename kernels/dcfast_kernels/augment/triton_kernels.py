"""The two passes of the augmentation, and the layout of the table that drives them.

The first resizes each crop to uint8, and sums the luma that contrast will blend with. The second
flips, jitters, grays, blurs, solarises and normalises it, on tiles held in registers.
"""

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


@triton.jit(do_not_specialize=["size", "halo", "sum_count"])
def effects_kernel(
    crops,
    table,
    luma_sums,
    views,
    size,
    halo,
    sum_count,
    sample_stride,
    channel_stride,
    row_stride,
    column_stride,
    red_scale,
    green_scale,
    blue_scale,
    red_shift,
    green_shift,
    blue_shift,
    BLUR: tl.constexpr,
    TILE: tl.constexpr,
    SUMS: tl.constexpr,
):
    """Each tile reads `halo` pixels more on every side than it writes, for the blur."""
    sample, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = table + sample * COLUMNS
    step = TILE - 2 * halo
    across = tl.cdiv(size, step)
    span = tl.arange(0, TILE)
    y = tile // across * step - halo + span
    x = tile % across * step - halo + span

    source_x = _mirror(x, size)
    source_x = tl.where(tl.load(row + FLIP) != 0, size - 1 - source_x, source_x)
    lines = crops + sample * sample_stride + _mirror(y, size).to(tl.int64) * row_stride
    pixel = lines[:, None] + source_x[None, :] * column_stride
    needed = (y < size + halo)[:, None] & (x < size + halo)[None, :]
    red, green, blue = load_rgb(pixel, channel_stride, needed)

    parts = tl.arange(0, SUMS)
    total = tl.sum(tl.load(luma_sums + sample * sum_count + parts, parts < sum_count, 0.0))
    red, green, blue = jitter(red, green, blue, row, 4, total / (size * size))
    if tl.load(row + GRAY) != 0:
        red = luma(red, green, blue)
        green, blue = red, red
    if BLUR:  # noqa: SIM102 - The outer test is made when the kernel is compiled.
        if tl.load(row + SIGMA) > 0:
            band = _gaussian_band(tl.load(row + SIGMA), tl.load(row + RADIUS), TILE)
            red, green, blue = _blur(red, band), _blur(green, band), _blur(blue, band)
    if tl.load(row + SOLARIZE) != 0:
        red = tl.minimum(red, 255.0 - red)
        green = tl.minimum(green, 255.0 - green)
        blue = tl.minimum(blue, 255.0 - blue)

    core = (span >= halo) & (span < TILE - halo)
    written = (core & (y < size))[:, None] & (core & (x < size))[None, :]
    out = views + sample * size * size * 3 + (y[:, None] * size + x[None, :]) * 3
    tl.store(out, red * red_scale + red_shift, written)
    tl.store(out + 1, green * green_scale + green_shift, written)
    tl.store(out + 2, blue * blue_scale + blue_shift, written)


@triton.jit
def _mirror(position, size):
    last = size - 1
    return last - tl.abs(tl.abs(position) % tl.maximum(2 * last, 1) - last)


@triton.jit
def _gaussian_band(sigma, radius, TILE: tl.constexpr):
    """The symmetric matrix that blurs a line of the tile."""
    span = tl.arange(0, TILE)
    total = tl.sum(_bell(span - TILE // 2, sigma, radius))
    return (_bell(span[:, None] - span[None, :], sigma, radius) / total).to(tl.float16)


@triton.jit
def _bell(tap, sigma, radius):
    ratio = tap / sigma
    return tl.where(tl.abs(tap) <= radius, tl.exp(-0.5 * ratio * ratio), 0.0)


@triton.jit
def _blur(channel, band):
    """Two products on the tensor cores. Centred on zero, fp16 errs by under a fifth of a level."""
    channel = tl.dot(band, (channel - 128.0).to(tl.float16))
    return tl.dot(channel.to(tl.float16), band) + 128.0
