"""Long images whose class shows only at one end or the other."""

from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ("bars", "cross", "disc", "ring")


def mark(name, side, random):
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    y, x = (axis * random.uniform(1, 1.3) + random.uniform(-0.1, 0.1) for axis in (y, x))
    radius, inside = np.hypot(y, x), np.maximum(abs(y), abs(x)) < 0.85
    return {
        "bars": inside & (abs(y) > 0.45),
        "cross": inside & (np.minimum(abs(y), abs(x)) < 0.22),
        "disc": radius < 0.8,
        "ring": (radius < 0.9) & (radius > 0.55),
    }[name]


def write_strips(root, *, train=16, val=8, shape=(32, 192), by_hand=None):
    """`train` and `val` images of each class. `by_hand` changes each before it is saved."""
    random, (height, width) = np.random.RandomState(0), shape
    for split, count in {"train": train, "val": val}.items():
        for name in CLASSES:
            for number in range(count):
                pixels = random.normal(110, 8, shape)
                end = pixels[:, :height] if number % 2 else pixels[:, width - height :]
                end += 120 * mark(name, height, random)
                image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
                path = Path(root, split, name, f"{number}.png")
                path.parent.mkdir(parents=True, exist_ok=True)
                (by_hand(image) if by_hand else image).save(path)
    return Path(root)
