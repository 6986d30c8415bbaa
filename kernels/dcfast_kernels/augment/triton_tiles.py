"""How tiles of (rows, columns, lanes) move through memory and through the tensor cores.

The lanes are the channels, padded to a power of two. `PIXEL` is how many of them are in memory, and
`T` is the launch's `Tiling`.
"""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def load_tile(corner, y, x, channel_stride, y_mask, x_mask, PIXEL: tl.constexpr, T: tl.constexpr):
    """Load by one flat index, in the order of memory. `y` and `x` are offsets from `corner`.

    Given several axes, Triton chooses which one neighbouring threads follow, and its versions
    choose differently. With one axis, a warp always reads neighbouring bytes.
    """
    pointers, mask = _addresses(corner, y, x, channel_stride, y_mask, x_mask, PIXEL, T)
    if T.planar:
        pointers, mask = tl.permute(pointers, 2, 0, 1), tl.permute(mask, 2, 0, 1)
    pixels = tl.reshape(tl.load(_flat(pointers), _flat(mask), 0), pointers.shape)
    if T.planar:
        pixels = tl.permute(pixels, 1, 2, 0)
    return pixels


@triton.jit
def load_crop(crop, y, x, y_mask, x_mask, T: tl.constexpr):
    y, x = y.to(tl.int64) * T.row_stride, x.to(tl.int64) * T.column_stride
    pixels = load_tile(crop, y, x, T.channel_stride, y_mask, x_mask, T.stored, T)
    return as_levels(pixels, T)


@triton.jit
def as_levels(pixels, T: tl.constexpr):
    """The operators work from 0 to 255, and deep images are stored from 0 to 1."""
    if T.deep:
        pixels = pixels * 255.0
    return pixels


@triton.jit
def store_tile(image, top, left, flip_y, flip_x, pixels, PIXEL: tl.constexpr, T: tl.constexpr):
    """Store into an image that has `PIXEL` values for each pixel, mirrored if need be."""
    y, y_mask = _line(top, flip_y, T.width * PIXEL, pixels.shape[0], T.height)
    x, x_mask = _line(left, flip_x, PIXEL, pixels.shape[1], T.width)
    pointers, mask = _addresses(image, y, x, 1, y_mask, x_mask, PIXEL, T)
    tl.store(_flat(pointers), _flat(pixels), _flat(mask))


@triton.jit
def _line(start, flip, STRIDE: tl.constexpr, LENGTH: tl.constexpr, SIDE: tl.constexpr):
    first = tl.where(flip, SIDE - 1 - start, start).to(tl.int64) * STRIDE
    steps = tl.arange(0, LENGTH).to(tl.int64) * tl.where(flip, -STRIDE, STRIDE)
    return first + steps, inside(start, LENGTH, SIDE)


@triton.jit
def inside(start, LENGTH: tl.constexpr, SIDE: tl.constexpr):
    """Which of a run of places lie within the view. `start` is a multiple of `LENGTH`."""
    if (LENGTH - 1) & SIDE == 0:
        mask = tl.full((LENGTH,), True, tl.int1)
    else:
        mask = tl.arange(0, LENGTH) < SIDE - start
    return mask


@triton.jit
def _addresses(corner, y, x, channel_stride, y_mask, x_mask, PIXEL: tl.constexpr, T: tl.constexpr):
    lane = tl.arange(0, T.lanes)[None, None, :]
    pointers = corner + (x[None, :, None] + lane.to(tl.int64) * channel_stride) + y[:, None, None]
    return pointers, y_mask[:, None, None] & (x_mask[None, :, None] & (lane < PIXEL))


@triton.jit
def _flat(tile):
    return tl.reshape(tile, [tile.numel])


@triton.jit
def filter_across(pixels, weights, strip, EXACT: tl.constexpr, T: tl.constexpr):
    """Add a tile times `weights` (taps, outputs) to `strip`, which is (rows × lanes, outputs)."""
    lines = _lines_across(pixels.to(tl.float16), strip)
    if T.deep:
        errors = _lines_across(_rounding_error(pixels), strip)
        strip = tl.dot(errors, weights.to(tl.float16), strip)
    if EXACT:
        strip = tl.dot(lines, _rounding_error(weights), strip)
    return tl.dot(lines, weights.to(tl.float16), strip)


@triton.jit
def filter_down(strip, weights, total, EXACT: tl.constexpr, T: tl.constexpr):
    """Add `weights` (outputs, taps) times a strip to `total`, of (outputs, columns × lanes)."""
    lines = _lines_down(strip.to(tl.float16), weights.shape[1], total)
    if T.deep:
        errors = _lines_down(_rounding_error(strip), weights.shape[1], total)
        total = tl.dot(weights.to(tl.float16), errors, total)
    if EXACT:
        total = tl.dot(_rounding_error(weights), lines, total)
    return tl.dot(weights.to(tl.float16), lines, total)


@triton.jit
def _lines_across(pixels, strip):
    return tl.reshape(tl.permute(pixels, 0, 2, 1), strip.shape[0], pixels.shape[1])


@triton.jit
def _lines_down(strip, ROWS: tl.constexpr, total):
    strip = tl.reshape(strip, ROWS, strip.shape[0] // ROWS, strip.shape[1])
    return tl.reshape(tl.permute(strip, 0, 2, 1), ROWS, total.shape[1])


@triton.jit
def _rounding_error(values):
    """A second product with this makes fp16 nearly as good as float32.

    Whole levels are exact in fp16, so of an 8-bit image only the weights need it.
    """
    return (values - values.to(tl.float16).to(tl.float32)).to(tl.float16)
