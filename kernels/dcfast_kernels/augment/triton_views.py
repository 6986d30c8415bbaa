"""Launch the two passes. Nothing here waits for the GPU."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from dcfast_kernels.augment import triton_colour as columns
from dcfast_kernels.augment.geometry import Boxes, Crops
from dcfast_kernels.augment.params import CONTRAST, FILTER_SUPPORT, Effects, Interpolation, upload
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
    deep: bool
    """Whether the images and the crops are float32."""
    height: int
    width: int
    stored: int
    """The values in a pixel of the crops: its channels, or all its lanes."""
    channel_stride: int
    row_stride: int
    column_stride: int
    planar: bool
    """Whether the images that a kernel reads keep their channels apart."""
    padded: bool
    """Whether each box has a place of its own in the view."""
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
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    *,
    stored: int,
    rgb: bool,
    deep: bool,
    planar: bool,
    padded: bool,
) -> Tiling:
    """`shape` is that of one view, and `strides` are those of one crop."""
    channels, height, width = shape
    channel_stride, row_stride, column_stride = strides
    lanes = _lanes(channels)
    if lanes > 4:
        wide, pixels_at_once, tap_columns, warps = 16, 2048 // lanes, 16, 8
    elif column_stride > 1:
        wide, pixels_at_once, tap_columns, warps = 32, 1024 // lanes, 16, 4
    else:
        # It takes 32 pixels of one channel to fill a sector. The blur's piece must not hold 1,024
        # pixels too: Triton 3.8 gives loads of one shape one layout, and this one is of vectors.
        wide, pixels_at_once, tap_columns = 32 if width <= 32 else 64, 1024, 32
        warps = 8 if lanes == 4 else 4
    # A blur loads less halo for a larger tile, but past 8,192 values the registers spill.
    tall = min(8192 // (wide * lanes), 32 if height <= 32 else 64)
    return Tiling(
        channels=channels,
        lanes=lanes,
        rgb=rgb,
        deep=deep,
        height=height,
        width=width,
        stored=stored,
        channel_stride=channel_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        planar=planar,
        padded=padded,
        tall=tall,
        wide=wide,
        rows=pixels_at_once // wide,
        tap_rows=16,
        tap_columns=tap_columns,
        warps=warps,
    )


def _lanes(channels: int) -> int:
    return 1 << (channels - 1).bit_length()


def render(
    images: Tensor | Sequence[Tensor],
    crops: Crops | None,
    effects: Effects,
    interpolation: Interpolation,
    scale: Sequence[float],
    shift: Sequence[float],
    views: Tensor,
) -> None:
    """Fill `views`. `crops` is None where `images` is a tensor of finished crops."""
    if views.is_cuda == bool(triton.knobs.runtime.interpret):
        raise RuntimeError(
            "The triton back end takes images on a GPU, or on the CPU with TRITON_INTERPRET=1. "
            'Use backend="torch" here.'
        )
    count, channels, height, width = views.shape
    dtype = images.dtype if isinstance(images, Tensor) else images[0].dtype
    strides = images.stride() if isinstance(images, Tensor) else (0, *images[0].stride())
    planar = channels > 1 and strides[1] > strides[3]
    if crops is None:
        resized, stored, support = images, channels, 0
    else:
        # Padded to its lanes, a pixel of the crops is one aligned word.
        stored, support = _lanes(channels), FILTER_SUPPORT[interpolation]
        resized = views.new_empty((count, height, width, stored), dtype=dtype)
        strides = (height * width * stored, 1, width * stored, stored)
    deep, padded = dtype.is_floating_point, crops is not None and crops.places is not None
    tiling = partial(
        _tiling, views.shape[1:], strides[1:], stored=stored, rgb=effects.rgb, deep=deep
    )
    first = tiling(planar=planar, padded=padded)
    second = tiling(planar=planar and crops is None, padded=False)
    table = upload(torch.from_numpy(_table(images, crops, effects, scale, shift)), views.device)
    tiles = -(-height // first.tall) * -(-width // first.wide)
    sums = views.new_empty((count, tiles, first.lanes))

    blurred = int(np.count_nonzero(effects.sigma))
    if min(blurred, count - blurred) * tiles >= ENOUGH_PROGRAMS:
        groups = [(0, blurred), (blurred, count)]
    else:
        groups = [(0, count)]  # Apart, one kind would leave most of the card idle.
    with torch.cuda.device_of(views):
        crop_kernel[count, tiles](
            table,
            resized,
            sums,
            strides[0],
            SUPPORT=support,
            T=first,
            num_warps=first.warps,
            **REGISTER_LIMIT,
        )
        for start, stop in groups:
            effects_kernel[stop - start, tiles](
                *(table, resized, sums, views, start, strides[0]),
                BLUR=start < blurred,
                T=second,
                num_warps=second.warps,
                **REGISTER_LIMIT,
            )


def _table(
    images: Tensor | Sequence[Tensor],
    crops: Crops | None,
    effects: Effects,
    scale: Sequence[float],
    shift: Sequence[float],
) -> NDArray[np.float32]:
    """The rows that `triton_colour` describes, with the blurred samples first."""
    count, half = len(effects.sigma), columns.SETTINGS.value
    table = np.zeros((count + 2, columns.ROW.value), np.float32)
    table[0, : len(scale)], table[0, half : half + len(shift)] = scale, shift
    rows = table[1:-1]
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
    if crops is not None:
        rows[:, half : columns.PLACE.value].view(np.int64)[:] = _sources(images, crops.boxes)
        if crops.places is not None:
            rows[:, columns.PLACE.value :] = crops.places
            table[-1, : len(crops.fill)] = crops.fill
    if effects.sigma.any():
        rows[:] = rows[np.argsort(effects.sigma == 0, kind="stable")]
    return table


def _sources(images: Tensor | Sequence[Tensor], boxes: Boxes) -> NDArray[np.int64]:
    """Addresses let one launch read images of any sizes and strides where they lie."""
    sources = np.empty((len(boxes), 6), np.int64)
    value_bytes = (images if isinstance(images, Tensor) else images[0]).element_size()
    if isinstance(images, Tensor):
        sources[:, 0] = images.data_ptr() + np.arange(len(boxes)) * images.stride(0) * value_bytes
        sources[:, 1:4] = images.stride()[1:]
    else:
        sources[:, :4] = [(image.data_ptr(), *image.stride()) for image in images]
    sources[:, 0] += (boxes[:, 0] * sources[:, 2] + boxes[:, 1] * sources[:, 3]) * value_bytes
    sources[:, 4:] = boxes[:, 2:]
    return sources
