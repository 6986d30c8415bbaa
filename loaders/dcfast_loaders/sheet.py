"""A contact sheet of originals and their views."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from dcfast_loaders.choose import make_loader
from dcfast_loaders.split import Split
from dcfast_loaders.views import ViewSpec

COLUMNS = 8
TILE, GAP, MARGIN = 160, 6, 72


def draw_sheet(split: Split, views: Sequence[ViewSpec], *, seed: int, count: int) -> Image.Image:
    """Draw the first `count` samples that training with this seed meets, each above its views."""
    count = min(count, len(split))
    mean, std = (0.0,) * 3, (1 / 255,) * 3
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

    captions = ["original", *(f"view {number + 1}" for number in range(len(views)))]
    pitch = TILE + GAP
    band = len(captions) * pitch + 3 * GAP
    size = (MARGIN + min(count, COLUMNS) * pitch, -(-count // COLUMNS) * band - 2 * GAP)
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    for place, index in enumerate(batch.indices.tolist()):
        pictures = [split.read(index), *(view[place].round().byte() for view in batch.views)]
        for row, (caption, picture) in enumerate(zip(captions, pictures, strict=True)):
            top = GAP + place // COLUMNS * band + row * pitch
            sheet.paste(_tile(picture), (MARGIN + place % COLUMNS * pitch, top))
            if place % COLUMNS == 0:
                draw.text((GAP, top + TILE // 2 - 8), caption, "black", font_size=15)
    return sheet


def _tile(picture: Tensor) -> Image.Image:
    """Small pictures are enlarged without smoothing, to show the pixels that the network gets."""
    image = Image.fromarray(picture.permute(1, 2, 0).numpy())
    method = Image.Resampling.NEAREST if max(image.size) < TILE else Image.Resampling.BICUBIC
    fitted = image.resize([max(1, side * TILE // max(image.size)) for side in image.size], method)
    return ImageOps.pad(fitted, (TILE, TILE), color="white")
