"""Small scientific images, and what reading them should give."""

import numpy as np
from PIL import Image

from dcfast_loaders import measure_format, open_images


def picture(seed, bands=3):
    """Smooth 8-bit values, as (32, 40, bands)."""
    coarse = np.random.default_rng(seed).integers(0, 256, (bands, 4, 4), dtype=np.uint8)
    return np.dstack([Image.fromarray(band).resize((40, 32)) for band in coarse])


def read(path, index=0, **settings):
    """One image's `levels`, in the format measured on `path`."""
    split = open_images(path)
    split = split.with_format(measure_format(split, **settings))
    return levels(split, index)


def levels(split, index=0):
    """An image as (height, width, channels) in levels of 255, a deep one to a hundredth of one."""
    pixels = split.read(index).permute(1, 2, 0).numpy()
    assert pixels.dtype == split.format.dtype
    return (255 * pixels.astype(float)).round(2) if split.format.keeps_depth else pixels


def stored(path):
    """A file's own values."""
    return open_images(path).store.raster(0).values


def eight_bits(values, pairs):
    """The levels of 255 that a range gives, unrounded."""
    black, white = np.array(pairs).T
    return np.nan_to_num(255 * (values - black) / (white - black)).clip(0, 255)
