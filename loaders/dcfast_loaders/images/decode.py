"""The one definition of how a file becomes an upright picture, and which library reads it."""

import logging
import os
import stat
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from io import BytesIO
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from PIL import Image, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE

from dcfast_loaders.images import dicom, npy, pillow
from dcfast_loaders.images.pixel_format import ORDINARY, PixelFormat
from dcfast_loaders.images.raster import TOO_MANY_PIXELS, Header, Pixels, Raster
from dcfast_loaders.images.scaling import from_bytes, to_pixels
from dcfast_loaders.system.errors import BadImageError, DataError, MissingExtraError
from dcfast_loaders.system.memory import free_memory

MAX_FILE_BYTES = 2**30
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".heic", ".heif", ".hif", ".dcm", ".dicom"),
)
ARRAY_SUFFIXES = (".npy",)
"""These may hold an image, but beside other images they usually hold labels or features."""
UNREADABLE_SUFFIXES = (
    *(".jxl", ".jp2", ".j2k", ".exr", ".tga", ".psd", ".svg", ".fits"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
    *(".czi", ".nd2", ".lif", ".lsm", ".svs", ".ndpi", ".mrc", ".nii", ".nii.gz", ".nrrd", ".mha"),
)
CLUTTER = {
    *("__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information"),
    *("lost+found", "__pycache__"),
}
SIGNATURE_BYTES = 132
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
LOGGERS = (
    *("tifffile", "imagecodecs", "PIL.TiffImagePlugin"),
    *("pydicom", "pydicom.pixels.decoders.base"),
)


def is_clutter(name: str) -> bool:
    """Whether an operating system or an editor left this file or folder behind."""
    return name.startswith((".", "~$")) or name.lower() in CLUTTER


def open_file(name: str) -> IO[bytes]:
    try:
        return _opened(name, buffering=-1)
    except (OSError, ValueError) as error:
        raise _fault(name, error) from error


def read_start(path: str | Path) -> bytes:
    """The first bytes of a file. One that cannot be opened has none, and is named if it is read."""
    try:
        with _opened(path, buffering=0) as file:
            return file.read(dicom.START_BYTES)
    except (OSError, ValueError):
        return b""


def read_file(name: str) -> bytes:
    """Return the bytes of an image file. Threads may call it, which `blame` would not allow."""
    try:
        with _opened(name, buffering=0) as file:
            return file.read()
    except (OSError, ValueError, MemoryError) as error:
        raise _fault(name, error) from error


def _opened(name: str | Path, buffering: int) -> IO[bytes]:
    """Through a `Path`, a small file would take twice as long to read."""
    try:
        status = os.stat(name)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError("it does not exist") from None
    if not stat.S_ISREG(status.st_mode):  # Opening a named pipe would wait for ever.
        raise ValueError("it is not a file")
    if status.st_size > MAX_FILE_BYTES:
        raise ValueError(f"it has more than the limit of {MAX_FILE_BYTES:,} bytes")
    return open(name, "rb", buffering)  # noqa: PTH123


def decode(data: bytes, name: str, format: PixelFormat = ORDINARY) -> Pixels:
    """Decode the first frame, upright, as (height, width, the format's channels)."""
    if format.keeps_pictures and (picture := pillow.read_small_png(data)) is not None:
        return picture
    if format.keeps_pictures and data.startswith(TIFF_SIGNATURES) and not dicom.is_dicom(data):
        with blame(name), _without_logs():
            picture = pillow.read_lone_tiff(data)
        if picture is not None:
            return picture
    if _is_for_pillow(data, name, format):
        try:
            with blame(name), _quiet(data):
                return from_bytes(pillow.read_rgb(BytesIO(data)), format)
        except BadImageError:
            if not data.startswith(TIFF_SIGNATURES):  # tifffile knows more compressions.
                raise
    raster = read_raster(data, name, format.revision)
    with within_memory(name):
        return to_pixels(raster, format, name)


def _is_for_pillow(data: bytes, name: str, format: PixelFormat) -> bool:
    """Ordinary pictures are read in one way, whatever else their data set holds."""
    if dicom.is_dicom(data[:SIGNATURE_BYTES]) or data.startswith(npy.SIGNATURE):
        return False
    if not format.takes_pictures or format.scales_8_bit:
        return False
    if not data.startswith(TIFF_SIGNATURES) and not pillow.may_be_deep(data):
        return True
    header = read_header(BytesIO(data), name)  # Pillow would not notice a TIFF's lost pages.
    if format.rounds_every_picture:
        return True
    return header.is_picture and not header.is_deep and (header.is_plain or format.revision == 1)


def read_header(file: IO[bytes], name: str) -> Header:
    """Describe an image without decoding it, or reading all of its file."""
    with blame(name):
        start = file.read(SIGNATURE_BYTES)
        file.seek(0)
        with _quiet(start):
            if dicom.is_dicom(start):
                return dicom.read_header(file)
            if start.startswith(npy.SIGNATURE):
                return npy.read_header(file)
            if start.startswith(TIFF_SIGNATURES):
                with _tiff_or_else_pillow(file) as tiff:
                    return tiff.read_header(file)
            return pillow.read_header(file)


def read_raster(data: bytes, name: str, revision: int = ORDINARY.revision) -> Raster:
    """Decode the first frame, upright, with all its bands and bits, for a format of `revision`."""
    file = BytesIO(data)
    with blame(name), _quiet(data):
        if dicom.is_dicom(data[:SIGNATURE_BYTES]):
            return dicom.read_raster(file)
        if data.startswith(npy.SIGNATURE):
            return npy.read_raster(file)
        if data.startswith(TIFF_SIGNATURES):
            with _tiff_or_else_pillow(file) as tiff:
                return tiff.read_raster(file, no_data_by_band=revision == 1)
        return pillow.read_raster(file)


def _quiet(start: bytes) -> AbstractContextManager[None]:
    """TIFF's and DICOM's libraries log each oddity of each file, and raise a fault as well."""
    is_noisy = start.startswith(TIFF_SIGNATURES) or dicom.is_dicom(start[:SIGNATURE_BYTES])
    return _without_logs() if is_noisy else nullcontext()


@contextmanager
def _without_logs() -> Iterator[None]:
    reader = threading.get_ident()

    def is_of_another_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != reader

    loggers = [logging.getLogger(name) for name in LOGGERS]
    for logger in loggers:
        logger.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_of_another_thread)


@contextmanager
def _tiff_or_else_pillow(file: IO[bytes]) -> Iterator[ModuleType]:
    """Pass on an ordinary TIFF that only Pillow reads, such as one in CMYK or a fax's coding."""
    from dcfast_loaders.images import tiff  # It imports imagecodecs, which is 27 MB.

    try:
        yield tiff
    except (MemoryError, EOFError):
        raise
    except Exception:
        with suppress(Exception):
            image: Any = pillow.open_image(file)
            if image.mode == "CMYK" or max(image.tag_v2.get(BITSPERSAMPLE, [1])) <= 8:
                return
        raise


def plain_jpeg_extent(data: bytes, name: str) -> tuple[int, int] | None:
    """Return the height and width of a JPEG on which all decoders agree, or else None.

    That is a complete, upright file in gray or YCbCr. DALI and FFCV decode only these.
    """
    if not data.startswith(b"\xff\xd8"):
        return None
    with blame(name):
        image = pillow.open_image(BytesIO(data))
        plain = (
            image.format == "JPEG"
            and image.mode in ("RGB", "L")
            and image.info.get("adobe_transform", 1) == 1
            and data.rfind(b"\xff\xd9") > data.rfind(b"\xff\xda")  # The last scan ends.
            and pillow.orientation(image) == 1
        )
        return (image.height, image.width) if plain else None


@contextmanager
def blame(name: str) -> Iterator[None]:
    """Turn whatever a damaged file makes a library raise into one error that names the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise _fault(name, error) from error


def _fault(name: str, error: Exception) -> Exception:
    if isinstance(error, MemoryError):
        return _no_memory(name)
    if isinstance(error, MissingExtraError):
        return MissingExtraError(f"Cannot read {name}: {error}")
    reason = {
        UnidentifiedImageError: "it is not an image in a known format",
        Image.DecompressionBombError: TOO_MANY_PIXELS,
    }.get(type(error), getattr(error, "strerror", None) or error)
    words = " ".join(str(reason).split()).rstrip(".")
    return BadImageError(f"Cannot read {name}: {words}.")


@contextmanager
def within_memory(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise _no_memory(name) from None


def _no_memory(name: str) -> DataError:
    """It is no bad image: which images are left out must not depend on the machine."""
    return DataError(
        f"There is not enough memory to read {name}: {free_memory() / 2**30:.1f} GiB is free. "
        "Cut it into tiles, allow more memory, or use fewer data.workers."
    )
