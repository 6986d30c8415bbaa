"""The second pass: flip, jitter, gray, blur, solarise and normalise, from uint8 to the view."""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from dcfast_kernels.augment.triton_color import (
    COLUMNS,
    FLIP,
    GRAY,
    RADIUS,
    SIGMA,
    SOLARIZE,
    jitter,
    luma,
)
from dcfast_kernels.augment.triton_crop import load_rgb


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
