"""A contact sheet of originals and their views."""

import math
import textwrap
from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from dcfast_loaders.dataset.split import Split
from dcfast_loaders.images.pixel_format import PixelFormat
from dcfast_loaders.loading.choose import make_loader
from dcfast_loaders.loading.views import ViewSpec

COLUMNS = 8
TILE, GAP, MARGIN = 160, 6, 72
LINE, FONT = 20, 15


def draw_sheet(
    split: Split,
    views: Sequence[ViewSpec],
    *,
    seed: int,
    count: int,
    mean: Sequence[float] | None = None,
) -> Image.Image:
    """Draw the first `count` samples that training with this seed meets, each above its views.

    `mean` is the run's, which is the colour of its padding. Without it, padding is black.
    """
    count = min(count, len(split))
    mean, std = mean or (0.0,) * split.channels, (1.0,) * split.channels
    with make_loader(
        "folder",
        split,
        views,
        batch_size=count,
        seed=seed,
        mean=mean,
        std=std,
        device="cpu",
        workers=0,
    ) as loader:
        batch = next(loader.epoch(0))

    shift = torch.tensor(mean).view(-1, 1, 1)
    shown, legend = shown_channels(split.format)
    # The channels that the colour picture leaves out can be seen in a mosaic.
    mosaic = split.channels > 3
    captions = ["original", *["bands"] * mosaic, *(f"view {n + 1}" for n in range(len(views)))]
    if mosaic:
        legend += ' The row "bands" shows each band in gray, in order from left to right.'
    pitch = TILE + GAP
    band = len(captions) * pitch + 3 * GAP
    width, height = MARGIN + min(count, COLUMNS) * pitch, -(-count // COLUMNS) * band - 2 * GAP
    lines = textwrap.wrap(legend, width // 8)
    sheet = Image.new("RGB", (width, height + LINE * len(lines)), "white")
    draw = ImageDraw.Draw(sheet)
    for number, line in enumerate(lines):
        draw.text((GAP, height + number * LINE), line, "black", font_size=FONT)
    for place, index in enumerate(batch.indices.tolist()):
        original = _as_bytes(split.read(index))
        pictures = [_tile(original[shown]), *([_mosaic(original)] if mosaic else [])]
        pictures += [_tile(_as_bytes((view[place] + shift)[shown])) for view in batch.views]
        for row, (caption, picture) in enumerate(zip(captions, pictures, strict=True)):
            top = GAP + place // COLUMNS * band + row * pitch
            sheet.paste(picture, (MARGIN + place % COLUMNS * pitch, top))
            if place % COLUMNS == 0:
                draw.text((GAP, top + TILE // 2 - 8), caption, "black", font_size=FONT)
    return sheet


def shown_channels(format: PixelFormat) -> tuple[list[int], str]:
    """The channels that a picture shows as red, green and blue, and a sentence that says so."""
    if format.is_rgb:
        return [0, 1, 2], ""
    bands = format.bands or range(format.channels)
    if format.channels == 1:
        return [0, 0, 0], f"Gray shows band {bands[0]}."
    # Neighbouring bands are much alike, so those far apart show the most.
    shown = [0, format.channels // 2, format.channels - 1]
    red, green, blue = (bands[channel] for channel in shown)
    return shown, f"False colour: red shows band {red}, green band {green} and blue band {blue}."


def _as_bytes(picture: Tensor) -> Tensor:
    return (255 * picture.clamp(0, 1)).round().byte() if picture.is_floating_point() else picture


def _mosaic(picture: Tensor) -> Image.Image:
    columns = math.ceil(math.sqrt(len(picture)))
    pitch, mosaic = TILE // columns, Image.new("RGB", (TILE, TILE), "white")
    for number, band in enumerate(picture):
        corner = number % columns * pitch, number // columns * pitch
        mosaic.paste(_tile(band.expand(3, -1, -1), pitch - 1), corner)
    return mosaic


def _tile(picture: Tensor, size: int = TILE) -> Image.Image:
    """Small pictures are enlarged without smoothing, to show the pixels that the network gets."""
    image = Image.fromarray(picture.permute(1, 2, 0).numpy())
    method = Image.Resampling.NEAREST if max(image.size) < size else Image.Resampling.BICUBIC
    fitted = image.resize([max(1, side * size // max(image.size)) for side in image.size], method)
    return ImageOps.pad(fitted, (size, size), color="white")
