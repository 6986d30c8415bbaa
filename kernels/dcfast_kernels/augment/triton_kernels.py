"""The two passes of the augmentation. A program makes one tile of one sample.

The first resizes each crop, and sums the levels that contrast will blend with. The second jitters,
grays, blurs, solarises and normalises it, and flips and turns it by where it stores it.
"""

# Triton reads annotations as types of its own, so its functions go without.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from dcfast_kernels.augment.triton_colour import (
    CONTRAST_TURN,
    GRAY,
    MIRROR_X,
    MIRROR_Y,
    PLACE,
    RADIUS,
    ROW,
    SAMPLE,
    SETTINGS,
    SIGMA,
    SOLARIZE,
    TRANSPOSE,
    clip,
    contrast_centre,
    jitter_of,
    recolour,
    setting,
)
from dcfast_kernels.augment.triton_tiles import (
    as_levels,
    filter_across,
    filter_down,
    inside,
    load_crop,
    load_tile,
    store_tile,
)


@triton.jit
def crop_kernel(table, crops, sums, sample_stride, SUPPORT: tl.constexpr, T: tl.constexpr):
    """`SUPPORT` is 2 for bicubic, 1 for bilinear and 0 where `crops` is already filled."""
    row = table + (1 + tl.program_id(0)) * ROW
    settings = tl.load(row + tl.arange(0, SETTINGS))
    sample = setting(settings, SAMPLE).to(tl.int64)
    crop = crops + sample * sample_stride
    jitter, turns = jitter_of(settings), setting(settings, CONTRAST_TURN).to(tl.int32)
    top, left = _corner(T)
    x = left + tl.arange(0, T.wide)
    if SUPPORT == 0:
        total = tl.full((T.rows, T.wide, T.lanes), 0.0, tl.float32)
        bottom = tl.minimum(top + T.tall, T.height)
        while top < bottom:
            pixels = _load_rows(crop, top, left, x, T)
            total += _within(recolour(pixels, jitter, turns, 0.0, False, T), top, left, T)
            top += T.rows
    else:
        if T.padded:
            fill = table + (1 + tl.num_programs(0)) * ROW
            pixels = _padded(row, crops, fill, top, left, SUPPORT, T)
        else:
            pixels = _resize(row, crops, top, left, T.height, T.width, SUPPORT, T)
        pixels = pixels.to(crops.dtype.element_ty)
        store_tile(crop, top, left, False, False, pixels, T.lanes, T)
        pixels = recolour(as_levels(pixels, T), jitter, turns, 0.0, False, T)
        total = _within(pixels, top, left, T)
    # One sum for each tile, since atomic additions would make the result vary from run to run.
    part = sums + (sample * tl.num_programs(1) + tl.program_id(1)) * T.lanes
    total = tl.reshape(total, total.numel // T.lanes, T.lanes)
    tl.store(part + tl.arange(0, T.lanes), tl.sum(total, 0))


@triton.jit
def _corner(T: tl.constexpr):
    across = tl.cdiv(T.width, T.wide)
    return tl.program_id(1) // across * T.tall, tl.program_id(1) % across * T.wide


@triton.jit
def _load_rows(crop, top, left, x, T: tl.constexpr):
    y = top + tl.arange(0, T.rows)
    return load_crop(crop, y, x, inside(top, T.rows, T.height), inside(left, T.wide, T.width), T)


@triton.jit
def _within(pixels, top, left, T: tl.constexpr):
    y_mask, x_mask = inside(top, pixels.shape[0], T.height), inside(left, pixels.shape[1], T.width)
    return tl.where(y_mask[:, None, None] & x_mask[None, :, None], pixels, 0.0)


@triton.jit
def _padded(row, crops, fill, top, left, SUPPORT: tl.constexpr, T: tl.constexpr):
    """Resize a box to its own place in the view, and fill in the rest."""
    top -= tl.load(row + PLACE).to(tl.int32)
    left -= tl.load(row + PLACE + 1).to(tl.int32)
    tall, wide = tl.load(row + PLACE + 2).to(tl.int32), tl.load(row + PLACE + 3).to(tl.int32)
    pixels = _resize(row, crops, top, left, tall, wide, SUPPORT, T)
    y, x = top + tl.arange(0, T.tall)[:, None, None], left + tl.arange(0, T.wide)[None, :, None]
    colour = tl.load(fill + tl.arange(0, T.lanes))[None, None, :]
    return tl.where((y >= 0) & (y < tall) & (x >= 0) & (x < wide), pixels, colour)


@triton.jit
def _resize(row, crops, top, left, tall, wide, SUPPORT: tl.constexpr, T: tl.constexpr):
    """One tile of a box that is resized to `tall` by `wide`, as Pillow and torchvision do it.

    That is with antialiasing, rows first, and rounding uint8 after each direction.
    """
    # The address of the box's corner, three strides, its height and its width.
    box = (row + SETTINGS).to(tl.pointer_type(tl.int64))
    corner = tl.load(box).to(crops.dtype)
    channel_stride, row_stride, column_stride = tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)
    height, width = tl.load(box + 4).to(tl.int32), tl.load(box + 5).to(tl.int32)
    y_start, y_stop, y_centre, y_spread = _window(top, height, tall, SUPPORT, T.tall, T)
    x_first, x_stop, x_centre, x_spread = _window(left, width, wide, SUPPORT, T.wide, T)

    tile = tl.full((T.tall, T.wide * T.lanes), 0.0, tl.float32)
    y_total = tl.full((T.tall, T.tap_rows), 0.0, tl.float32)
    while y_start < y_stop:
        y = y_start + tl.arange(0, T.tap_rows)
        strip = tl.full((T.tap_rows * T.lanes, T.wide), 0.0, tl.float32)
        x_total = tl.full((T.tap_columns, T.wide), 0.0, tl.float32)
        x_start = x_first
        while x_start < x_stop:
            x = x_start + tl.arange(0, T.tap_columns)
            pixels = load_tile(
                corner,
                y * row_stride,
                x * column_stride,
                channel_stride,
                y < y_stop,
                x < x_stop,
                T.channels,
                T,
            )
            across = _weight(x[:, None], x_centre[None, :], x_spread, x_stop, SUPPORT)
            strip = filter_across(as_levels(pixels, T), across, strip, True, T)
            x_total += across
            x_start += T.tap_columns
        down = _weight(y[None, :], y_centre[:, None], y_spread, y_stop, SUPPORT)
        strip = strip / tl.sum(x_total, 0)[None, :]
        if not T.deep:
            strip = _to_level(strip)
        tile = filter_down(strip, down, tile, True, T)
        y_total += down
        y_start += T.tap_rows
    tile = tile / tl.sum(y_total, 1)[:, None]
    tile = clip(tile * (1.0 / 255.0), 0.0, 1.0) if T.deep else _to_level(tile)
    return tl.reshape(tile, T.tall, T.wide, T.lanes)


@triton.jit
def _window(first, length, side, SUPPORT: tl.constexpr, OUTPUTS: tl.constexpr, T: tl.constexpr):
    """For a run of outputs: where their taps start and stop, each one's centre, and the spread."""
    scale = length.to(tl.float32) / side
    spread = tl.maximum(scale, 1.0)
    outputs, end = tl.minimum(first + tl.arange(0, OUTPUTS), side - 1), first + OUTPUTS
    if T.padded:  # Outputs in the padding repeat the edge, so that their weights have a sum.
        outputs = tl.maximum(outputs, 0)
        first, end = tl.minimum(first, side - 1), clip(end, 1, side)
    centre = (outputs + 0.5) * scale - 0.5
    start = tl.floor((first + 0.5) * scale + 0.5 - SUPPORT * spread).to(tl.int32)
    stop = tl.ceil((end - 0.5) * scale - 0.5 + SUPPORT * spread).to(tl.int32)
    return tl.maximum(start, 0), tl.minimum(stop, length), centre, spread


@triton.jit
def _weight(tap, centre, spread, stop, SUPPORT: tl.constexpr):
    distance = tl.abs(tap - centre) / spread
    if SUPPORT == 1:
        weight = 1.0 - distance
    else:
        # Keys' cubic with a = -0.5.
        near = (1.5 * distance - 2.5) * distance * distance + 1.0
        far = ((2.5 - 0.5 * distance) * distance - 4.0) * distance + 2.0
        weight = tl.where(distance < 1.0, near, far)
    return tl.where((distance < SUPPORT) & (tap < stop), weight, 0.0)


@triton.jit
def _to_level(value):
    return clip(tl.floor(value + 0.5), 0.0, 255.0)


@triton.jit(do_not_specialize=["first_row"])
def effects_kernel(
    table, crops, sums, views, first_row, sample_stride, BLUR: tl.constexpr, T: tl.constexpr
):
    """Without `BLUR` the kernel needs fewer registers, so more programs run at once."""
    settings = tl.load(table + (1 + first_row + tl.program_id(0)) * ROW + tl.arange(0, SETTINGS))
    sample = setting(settings, SAMPLE).to(tl.int64)
    crop = crops + sample * sample_stride
    view = views + sample * T.height * T.width * T.channels
    centre = contrast_centre(_total(sums, sample, T) / (T.height * T.width), T)
    jitter, gray = jitter_of(settings), setting(settings, GRAY) != 0
    lane = tl.arange(0, T.lanes)[None, None, :]
    ending = (
        setting(settings, SOLARIZE) != 0,
        tl.load(table + lane),
        tl.load(table + ROW // 2 + lane),
        setting(settings, MIRROR_X) != 0,
        setting(settings, MIRROR_Y) != 0,
        setting(settings, TRANSPOSE) != 0,
    )
    top, left = _corner(T)
    x = left + tl.arange(0, T.wide)
    bottom = tl.minimum(top + T.tall, T.height)
    if BLUR:  # noqa: SIM102 - The outer test is made when the kernel is compiled.
        if setting(settings, RADIUS) > 0:
            tile = _blur(crop, top, left, settings, jitter, centre, gray, T)
            _finish(view, top, left, tile, ending, T)
            return
    while top < bottom:
        pixels = _load_rows(crop, top, left, x, T)
        _finish(view, top, left, recolour(pixels, jitter, 4, centre, gray, T), ending, T)
        top += T.rows


@triton.jit
def _total(sums, sample, T: tl.constexpr):
    """Each channel's sum over the tiles of a sample."""
    count = tl.num_programs(1) * T.lanes
    total = tl.full((128,), 0.0, tl.float32)
    start = 0
    while start < count:
        part = start + tl.arange(0, 128)
        total += tl.load(sums + sample * count + part, part < count, 0.0)
        start += 128
    return tl.sum(tl.reshape(total, 128 // T.lanes, T.lanes), 0)


@triton.jit
def _finish(view, top, left, pixels, ending, T: tl.constexpr):
    solarize, scale, shift, mirror_x, mirror_y, transpose = ending
    pixels = tl.where(solarize, tl.minimum(pixels, 255.0 - pixels), pixels) * scale + shift
    if T.height == T.width and transpose:
        store_tile(view, left, top, mirror_x, mirror_y, tl.permute(pixels, 1, 0, 2), T.channels, T)
    else:
        store_tile(view, top, left, mirror_y, mirror_x, pixels, T.channels, T)


@triton.jit
def _blur(crop, top, left, settings, jitter, centre, gray, T: tl.constexpr):
    """Recolour a tile and as much around it as this sample's blur reaches, and blur it.

    Centred on zero, the products in fp16 err by under a fifth of a level. That is too much for a
    deep image, which takes three products for each.
    """
    sigma, radius = setting(settings, SIGMA), setting(settings, RADIUS).to(tl.int32)
    share = 1.0 / tl.sum(_bell(tl.arange(0, 64) - 32, sigma, radius))
    y_out, x_out = top + tl.arange(0, T.tall), left + tl.arange(0, T.wide)
    y_stop = tl.minimum(top + T.tall, T.height) + radius
    x_stop = tl.minimum(left + T.wide, T.width) + radius

    tile = tl.full((T.tall, T.wide * T.lanes), 0.0, tl.float32)
    y_start = top - radius
    while y_start < y_stop:
        y = y_start + tl.arange(0, T.tap_rows)
        source_y = _mirror(y, T.height)
        strip = tl.full((T.tap_rows * T.lanes, T.wide), 0.0, tl.float32)
        # A warp reads eight RGB pixels. From a multiple of eight, they span the fewest sectors.
        x_start = left - tl.cdiv(radius, 8) * 8
        while x_start < x_stop:
            x = x_start + tl.arange(0, T.tap_columns)
            needed = (x >= left - radius) & (x < x_stop)
            pixels = load_crop(crop, source_y, _mirror(x, T.width), y < y_stop, needed, T)
            pixels = recolour(pixels, jitter, 4, centre, gray, T) - 128.0
            across = share * _bell(x[:, None] - x_out[None, :], sigma, radius)
            strip = filter_across(pixels, across, strip, T.deep, T)
            x_start += T.tap_columns
        down = share * _bell(y_out[:, None] - y[None, :], sigma, radius)
        tile = filter_down(strip, down, tile, T.deep, T)
        y_start += T.tap_rows
    return tl.reshape(tile + 128.0, T.tall, T.wide, T.lanes)


@triton.jit
def _mirror(position, SIDE: tl.constexpr):
    last = SIDE - 1
    return last - tl.abs(tl.abs(position) % tl.maximum(2 * last, 1) - last)


@triton.jit
def _bell(tap, sigma, radius):
    ratio = tap / sigma
    return tl.where(tl.abs(tap) <= radius, tl.exp(-0.5 * ratio * ratio), 0.0)
