"""Launch the two passes. Nothing here waits for the GPU."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from dcfast_kernels.augment import triton_colour as columns
from dcfast_kernels.augment.params import (
    CONTRAST,
    FILTER_SUPPORT,
    Boxes,
    Effects,
    Interpolation,
    upload,
)
from dcfast_kernels.augment.triton_kernels import crop_kernel, effects_kernel

# One for each multiprocessor of an H100.
ENOUGH_PROGRAMS = 132
# Given no limit, NVIDIA's assembler sometimes picks 128 registers, and spills to keep to it.
REGISTER_LIMIT = {} if torch.version.hip else {"maxnreg": 255}


class Tiling(NamedTuple):
    """What the kernels are compiled for. Known strides turn most addresses into constants."""

    channels: int
    lanes: int
    rgb: bool
    size: int
    stored: int
    """The values in a pixel of the crops: its channels, or all its lanes."""
    channel_stride: int
    row_stride: int
    column_stride: int
    planar: bool
    """Whether the images that a kernel reads keep their channels apart."""
    tall: int
    wide: int
    rows: int
    """How many rows of its tile a program recolours at once."""
    tap_rows: int
    tap_columns: int
    """The piece of its input that a filter takes at once."""
    warps: int


@lru_cache(maxsize=256)
def _tiling(
    channels: int, rgb: bool, size: int, stored: int, strides: tuple[int, ...], planar: bool
) -> Tiling:
    lanes = _lanes(channels)
    if lanes > 4:
        wide, pixels_at_once, tap_columns, warps = 16, 2048 // lanes, 16, 8
    elif strides[2] > 1:
        wide, pixels_at_once, tap_columns, warps = 32, 1024 // lanes, 16, 4
    else:
        # It takes 32 pixels of one channel to fill a sector. The blur's piece must not hold 1,024
        # pixels too: Triton 3.8 gives loads of one shape one layout, and this one is of vectors.
        wide, pixels_at_once, tap_columns = 32 if size <= 32 else 64, 1024, 32
        warps = 8 if lanes == 4 else 4
    # A blur loads less halo for a larger tile, but past 8,192 values the registers spill.
    tall = min(8192 // (wide * lanes), 32 if size <= 32 else 64)
    layout = (channels, lanes, rgb, size, stored, strides[0], strides[1], strides[2], planar)
    return Tiling(*layout, tall, wide, pixels_at_once // wide, 16, tap_columns, warps)


def _lanes(channels: int) -> int:
    return 1 << (channels - 1).bit_length()


def render(
    images: Tensor | Sequence[Tensor],
    boxes: Boxes | None,
    effects: Effects,
    interpolation: Interpolation,
    scale: Sequence[float],
    shift: Sequence[float],
    views: Tensor,
) -> None:
    """Fill `views`. `boxes` is None where `images` is a tensor of finished crops."""
    if views.is_cuda == bool(triton.knobs.runtime.interpret):
        raise RuntimeError(
            "The triton back end takes images on a GPU, or on the CPU with TRITON_INTERPRET=1. "
            'Use backend="torch" here.'
        )
    count, channels, size, _ = views.shape
    strides = images.stride() if isinstance(images, Tensor) else (0, *images[0].stride())
    planar = channels > 1 and strides[1] > strides[3]
    if boxes is None:
        crops, stored, sources, support = images, channels, None, 0
    else:
        # Padded to its lanes, a pixel of the crops is one aligned word.
        stored = _lanes(channels)
        crops = views.new_empty((count, size, size, stored), dtype=torch.uint8)
        strides = (size * size * stored, 1, size * stored, stored)
        sources, support = _sources(images, boxes), FILTER_SUPPORT[interpolation]
    first = _tiling(channels, effects.rgb, size, stored, strides[1:], planar)
    second = _tiling(channels, effects.rgb, size, stored, strides[1:], planar and boxes is None)
    table = upload(torch.from_numpy(_table(effects, sources, scale, shift)), views.device)
    tiles = -(-size // first.tall) * -(-size // first.wide)
    sums = views.new_empty((count, tiles, first.lanes))

    blurred = int(np.count_nonzero(effects.sigma))
    if min(blurred, count - blurred) * tiles >= ENOUGH_PROGRAMS:
        groups = [(0, blurred), (blurred, count)]
    else:
        groups = [(0, count)]  # Apart, one kind would leave most of the card idle.
    with torch.cuda.device_of(views):
        crop_kernel[count, tiles](
            table,
            crops,
            sums,
            strides[0],
            SUPPORT=support,
            T=first,
            num_warps=first.warps,
            **REGISTER_LIMIT,
        )
        for start, stop in groups:
            effects_kernel[stop - start, tiles](
                *(table, crops, sums, views, start, strides[0]),
                BLUR=start < blurred,
                T=second,
                num_warps=second.warps,
                **REGISTER_LIMIT,
            )


def _table(
    effects: Effects,
    sources: NDArray[np.int64] | None,
    scale: Sequence[float],
    shift: Sequence[float],
) -> NDArray[np.float32]:
    """The rows that `triton_colour` describes, with the blurred samples first."""
    count, half = len(effects.sigma), columns.SETTINGS.value
    table = np.zeros((1 + count, columns.ROW.value), np.float32)
    table[0, : len(scale)], table[0, half : half + len(shift)] = scale, shift
    rows = table[1:]
    rows[:, : columns.ORDER.value] = effects.jitter
    for column, values in (
        (columns.ORDER, effects.order @ (1, 4, 16, 64)),
        (columns.CONTRAST_TURN, (effects.order == CONTRAST).argmax(1)),
        (columns.GRAY, effects.gray),
        (columns.SIGMA, effects.sigma),
        (columns.RADIUS, np.ceil(np.multiply(3, effects.sigma, dtype=np.float64))),
        (columns.SOLARIZE, effects.solarize),
        (columns.MIRROR_X, effects.mirror_x),
        (columns.MIRROR_Y, effects.mirror_y),
        (columns.TRANSPOSE, effects.transpose),
        (columns.SAMPLE, np.arange(count)),
    ):
        rows[:, column.value] = values
    if sources is not None:
        rows[:, half : half + 12].view(np.int64)[:] = sources
    if effects.sigma.any():
        rows[:] = rows[np.argsort(effects.sigma == 0, kind="stable")]
    return table


def _sources(images: Tensor | Sequence[Tensor], boxes: Boxes) -> NDArray[np.int64]:
    """Addresses let one launch read images of any sizes and strides where they lie."""
    sources = np.empty((len(boxes), 6), np.int64)
    if isinstance(images, Tensor):
        sources[:, 0] = images.data_ptr() + np.arange(len(boxes)) * images.stride(0)
        sources[:, 1:4] = images.stride()[1:]
    else:
        sources[:, :4] = [(image.data_ptr(), *image.stride()) for image in images]
    sources[:, 0] += boxes[:, 0] * sources[:, 2] + boxes[:, 1] * sources[:, 3]
    sources[:, 4:] = boxes[:, 2:]
    return sources
