"""Large images, read at the smallest scale that their crops need.

A reduced image holds the means of blocks of 2×2, 4×4 or 8×8 pixels. libjpeg gives just that when it
decodes at a smaller scale, so a JPEG and a copy of its pixels are reduced alike.
"""

import math
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from PIL import Image

from dcfast_loaders.images import decode, pillow
from dcfast_loaders.images.pixel_format import PixelFormat
from dcfast_loaders.images.raster import Pixels

# Up to this area, which holds a frame of 1920×1080, an image is never reduced.
LARGE_PIXELS = 2**21
FACTORS = (8, 4, 2)
JPEG_SIGNATURE = b"\xff\xd8\xff"


@dataclass(frozen=True)
class Reduction:
    """The least that must be left of an image. It never depends on the crops that were drawn."""

    area: float = 0
    short_side: int = 1

    def factor(self, height: int, width: int) -> int:
        """What both sides are divided by, rounding up."""
        area, short_side = height * width, min(height, width)
        for factor in FACTORS if area > LARGE_PIXELS else ():
            if area >= factor**2 * self.area and short_side >= factor * self.short_side:
                return factor
        return 1

    def extent(self, height: int, width: int) -> tuple[int, int]:
        factor = self.factor(height, width)
        return -(-height // factor), -(-width // factor)

    def apply(self, pixels: Pixels) -> Pixels:
        """Reduce an image that was decoded whole."""
        if (factor := self.factor(*pixels.shape[:2])) == 1:
            return pixels
        bands = (Image.fromarray(band).reduce(factor) for band in np.moveaxis(pixels, 2, 0))
        return np.stack([np.asarray(band) for band in bands], 2)

    def decode(self, data: bytes, name: str, format: PixelFormat) -> Pixels:
        """As `apply` of `decode.decode`, without ever holding a large JPEG's full pixels."""
        if not format.keeps_pictures or not data.startswith(JPEG_SIGNATURE):
            pixels = decode.decode(data, name, format)
            if self.factor(*pixels.shape[:2]) == 1:
                return pixels
            with decode.within_memory(name):
                return self.apply(pixels)
        with decode.blame(name):
            image = pillow.open_image(BytesIO(data))
            factor = self.factor(image.height, image.width)
            if factor == 1 or not _can_draft(image, factor):
                return self.apply(pillow.upright_rgb(image))
            image.draft(None, (image.width // factor, image.height // factor))
            return pillow.upright_rgb(image)


WHOLE = Reduction(area=math.inf)


def _can_draft(image: Image.Image, factor: int) -> bool:
    """Blocks start at the upright picture's corner, and turning would put partial ones there."""
    has_whole_blocks = image.width % factor == image.height % factor == 0
    return image.mode in ("RGB", "L") and (has_whole_blocks or pillow.orientation(image) == 1)
