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
    return load_tile(crop, y, x, T.channel_stride, y_mask, x_mask, T.stored, T)


@triton.jit
def store_tile(image, top, left, flip_y, flip_x, pixels, PIXEL: tl.constexpr, T: tl.constexpr):
    """Store into a square image that has `PIXEL` values for each pixel, mirrored if need be."""
    y, y_mask = _line(top, flip_y, T.size * PIXEL, pixels.shape[0], T)
    x, x_mask = _line(left, flip_x, PIXEL, pixels.shape[1], T)
    pointers, mask = _addresses(image, y, x, 1, y_mask, x_mask, PIXEL, T)
    tl.store(_flat(pointers), _flat(pixels), _flat(mask))


@triton.jit
def _line(start, flip, STRIDE: tl.constexpr, LENGTH: tl.constexpr, T: tl.constexpr):
    first = tl.where(flip, T.size - 1 - start, start).to(tl.int64) * STRIDE
    steps = tl.arange(0, LENGTH).to(tl.int64) * tl.where(flip, -STRIDE, STRIDE)
    return first + steps, inside(start, LENGTH, T)


@triton.jit
def inside(start, LENGTH: tl.constexpr, T: tl.constexpr):
    """Which of a run of places lie within the view. `start` is a multiple of `LENGTH`."""
    if (LENGTH - 1) & T.size == 0:
        mask = tl.full((LENGTH,), True, tl.int1)
    else:
        mask = tl.arange(0, LENGTH) < T.size - start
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
def filter_across(pixels, weights, strip, EXACT: tl.constexpr):
    """Add a tile times `weights` (taps, outputs) to `strip`, which is (rows × lanes, outputs)."""
    lines = tl.reshape(tl.permute(pixels.to(tl.float16), 0, 2, 1), strip.shape[0], pixels.shape[1])
    if EXACT:
        strip = tl.dot(lines, _rounding_error(weights), strip)
    return tl.dot(lines, weights.to(tl.float16), strip)


@triton.jit
def filter_down(strip, weights, total, EXACT: tl.constexpr):
    """Add `weights` (outputs, taps) times a strip to `total`, of (outputs, columns × lanes)."""
    rows: tl.constexpr = weights.shape[1]
    strip = tl.reshape(strip.to(tl.float16), rows, strip.shape[0] // rows, strip.shape[1])
    lines = tl.reshape(tl.permute(strip, 0, 2, 1), rows, total.shape[1])
    if EXACT:
        total = tl.dot(_rounding_error(weights), lines, total)
    return tl.dot(weights.to(tl.float16), lines, total)


@triton.jit
def _rounding_error(weights):
    """Whole levels are exact in fp16, so a second product with this is as good as float32."""
    return (weights - weights.to(tl.float16).to(tl.float32)).to(tl.float16)
