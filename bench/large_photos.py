"""Stand-ins for a camera's files, whose cost to decode depends on how much detail they hold."""

from io import BytesIO

import numpy as np
from PIL import Image


def mosaics(photos, count=4):
    """JPEGs of 16 photographs each, with a sensor's noise: 4000×3000 pixels and about 3 MB."""
    random = np.random.default_rng(0)
    noise = random.integers(-3, 4, (3000, 4000, 1), np.int16)
    for _ in range(count):
        mosaic = Image.new("RGB", (4000, 3000))
        for tile, source in enumerate(random.choice(photos, 16)):
            photo = Image.open(source).convert("RGB").resize((1000, 750))
            mosaic.paste(photo, (tile % 4 * 1000, tile // 4 * 750))
        levels = (np.asarray(mosaic) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(levels).save(file := BytesIO(), "JPEG", quality=92)
        yield file.getvalue()
