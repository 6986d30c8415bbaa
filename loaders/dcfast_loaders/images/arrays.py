"""Images that a program holds: paths, PIL images, tensors and arrays."""

import os
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from dcfast_loaders.images import decode, pillow
from dcfast_loaders.images.pixel_format import ORDINARY, PixelFormat
from dcfast_loaders.images.raster import Pixels, Raster
from dcfast_loaders.images.scaling import from_bytes, is_8_bit_copy, to_pixels
from dcfast_loaders.system.errors import DataError

UNTRANSFORMED = "Give it no transform: dcfast draws the views, and normalises them itself."
# Normalising 8-bit pictures by any usual mean and deviation leaves them within this of zero.
NORMALISED = 6


def as_pixels(image: Any, name: str, format: PixelFormat = ORDINARY) -> Pixels:
    """From a path, a PIL image, a tensor (channels, h, w) or an array (h, w, channels)."""
    if isinstance(image, str | os.PathLike):
        return decode.decode(decode.read_file(os.fspath(image)), name, format)
    if isinstance(image, Image.Image) and format.takes_pictures and not format.scales_8_bit:
        with decode.blame(name):
            if format.rounds_every_picture or not pillow.header_of(image).is_deep:
                return from_bytes(pillow.upright_rgb(image.copy()), format)
    raster = as_raster(image, name, refuse_normalised=not format.range, revision=format.revision)
    with decode.within_memory(name):
        return to_pixels(raster, format, name)


def as_raster(
    image: Any, name: str, *, refuse_normalised: bool = False, revision: int = ORDINARY.revision
) -> Raster:
    """The image's own values. `revision` is that of the format which will read them."""
    if isinstance(image, str | os.PathLike):
        return decode.read_raster(decode.read_file(os.fspath(image)), name, revision)
    if isinstance(image, Image.Image):
        with decode.blame(name):
            return pillow.raster_of(image.copy())
    values = _as_array(image, name)
    with decode.blame(name):
        raster = Raster.of(values)
    if refuse_normalised and _looks_normalised(raster):
        raise DataError(
            f"{name} looks normalised. {UNTRANSFORMED} If these are its own values, give "
            "their black and white as data.range."
        )
    # ToTensor made such floats from 8 bits. But a frame of only 0 and 1 may hold counts.
    is_picture = raster.header.fractions and is_8_bit_copy(raster)
    if is_picture and (revision == 1 or (values % 1).any()):
        return Raster.of((255 * values).round().astype(np.uint8))
    return raster


def _as_array(image: Any, name: str) -> Pixels:
    if isinstance(image, Tensor):
        image = (image.movedim(0, -1) if image.ndim == 3 else image).numpy(force=True)
    if not isinstance(image, np.ndarray):
        raise DataError(
            f"{name} is a {type(image).__name__}, where an image or (image, label) is needed."
        )
    values = np.atleast_3d(image)
    if image.ndim not in (2, 3) or values.shape[1] == values.shape[2] > max(4, len(values)):
        raise DataError(
            f"{name} must be a tensor (channels, height, width), "
            "or an array (height, width, channels)."
        )
    return values


def _looks_normalised(raster: Raster) -> bool:
    header, values = raster
    if header.dtype.kind != "f" or not header.is_picture:
        return False
    return bool(-NORMALISED < values.min() < 0 and values.max() < NORMALISED)
