"""The one definition of how a file becomes an upright RGB picture."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dcfast_loaders.errors import BadImageError
from dcfast_loaders.pixel_format import PixelFormat

Pixels = NDArray[np.uint8]
"""An image as (height, width, channels)."""

MAX_PIXELS = 128_000_000
MAX_FILE_BYTES = 2**30
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)
UNREADABLE_SUFFIXES = (
    *(".heic", ".heif", ".jxl", ".jp2", ".j2k", ".exr", ".tga", ".psd", ".svg", ".dcm", ".fits"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)
CLUTTER = {
    *("__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information"),
    *("lost+found", "__pycache__"),
}
DEPTHS = {
    "1": "1-bit",
    "L": "8-bit gray",
    "LA": "8-bit gray with alpha",
    "P": "8-bit palette",
    "RGB": "8-bit RGB",
    "RGBA": "8-bit RGB with alpha",
    "CMYK": "8-bit CMYK",
    "I;16": "16-bit gray",
    "I;16B": "16-bit gray",
    "I": "32-bit gray",
    "F": "32-bit float",
}
"""Pillow's modes, in words."""
# A file's contents decide its format, but only among these: others start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} pixels"


def is_clutter(name: str) -> bool:
    """Whether an operating system or an editor left this file or folder behind."""
    return name.startswith((".", "~$")) or name.lower() in CLUTTER


def read_file(name: str) -> bytes:
    """Return the bytes of an image file."""
    path = Path(name)
    with _blame(name):
        if not path.is_file():  # Opening a named pipe would wait for ever.
            raise ValueError("it is not a file" if path.exists() else "it does not exist")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it has more than the limit of {MAX_FILE_BYTES:,} bytes")
        return path.read_bytes()


def stored_values(data: bytes, name: str) -> NDArray[np.generic]:
    """The values as the file holds them, as (height, width, bands)."""
    with _blame(name):
        is_tiff = data[:2] in (b"II", b"MM")
        return np.atleast_3d(tifffile.imread(BytesIO(data)) if is_tiff else np.array(_open(data)))


def to_pixels(values: NDArray[np.generic], format: PixelFormat) -> Pixels:
    """Choose the format's bands of (height, width, bands), and scale them to 8 bits."""
    chosen = values[..., list(format.bands)] if format.bands else values
    if format.range:
        black, white = np.array(format.range).T
        chosen = np.nan_to_num((chosen - black) * 255 / (white - black)).clip(0, 255).round()
    return np.broadcast_to(chosen, (*chosen.shape[:2], format.channels)).astype(np.uint8, "C")


def decode(data: bytes, name: str, format: PixelFormat = PixelFormat()) -> Pixels:  # noqa: B008
    """Decode the first frame, turned as its EXIF tag says, with transparency laid over white."""
    if format != PixelFormat():
        return to_pixels(stored_values(data, name), format)
    with _blame(name):
        image = _open(data)
    return upright_rgb(image, name)


def upright_rgb(image: Image.Image, name: str) -> Pixels:
    """The same for an open image, which it may change."""
    with _blame(name):
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return np.array(_to_rgb(image))


def header_extent(data: bytes, name: str) -> tuple[int, int]:
    """Return the stored height and width without decoding."""
    with _blame(name):
        if data[:2] in (b"II", b"MM"):
            return stored_values(data, name).shape[:2]
        return _open(data).size[::-1]


def header_depth(data: bytes, name: str) -> str:
    """Return the depth that Pillow reads the pixels at, without decoding."""
    with _blame(name):
        mode = _open(data).mode
        return DEPTHS.get(mode, mode)


def plain_jpeg_extent(data: bytes, name: str) -> tuple[int, int] | None:
    """Return the height and width of a JPEG on which all decoders agree, or else None.

    That is a complete, upright file in gray or YCbCr. DALI and FFCV decode only these.
    """
    with _blame(name):
        image = _open(data)
        plain = (
            image.format == "JPEG"
            and image.mode in ("RGB", "L")
            and image.info.get("adobe_transform", 1) == 1
            and data.rfind(b"\xff\xd9") > data.rfind(b"\xff\xda")  # The last scan ends.
            and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        )
        return (image.height, image.width) if plain else None


def _open(data: bytes) -> Image.Image:
    if not data:
        raise ValueError("it is empty")
    Image.init()
    image = Image.open(BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255, which turns 16-bit images white.
        levels = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        if not 0 <= levels.min() <= levels.max() <= white:
            raise ValueError(f"its values leave the range from 0 to {white}; save it in 8 bits")
        image = Image.fromarray((levels * np.float32(255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _blame(name: str) -> Iterator[None]:
    """Turn whatever a damaged file makes Pillow raise, which is nearly anything, into one error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except MemoryError:
        raise
    except Exception as error:
        reason = {
            UnidentifiedImageError: "it is not an image in a known format",
            Image.DecompressionBombError: _TOO_LARGE,
        }.get(type(error), getattr(error, "strerror", None) or error)
        raise BadImageError(f"Cannot read {name}: {reason}.") from error
