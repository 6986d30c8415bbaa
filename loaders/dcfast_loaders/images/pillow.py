"""The formats that Pillow reads, and the bits of 16-bit PNG and PPM that it would drop."""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from operator import add
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    IMAGEDESCRIPTION,
    SAMPLEFORMAT,
    STRIPBYTECOUNTS,
    STRIPOFFSETS,
)

from dcfast_loaders.images.raster import (
    BYTE,
    GDAL_NODATA,
    MAX_PIXELS,
    TOO_MANY_PIXELS,
    WORD,
    Header,
    Pixels,
    Raster,
    upright,
)
from dcfast_loaders.images.scaling import outside
from dcfast_loaders.system import extras

# A file's contents decide its format, but only among these: others start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
PNG = b"\x89PNG\r\n\x1a\n"
PNG_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
PNG_BANDS = {0: 1, 2: 3, 4: 2, 6: 4}
"""By the header's colour type."""
# A header's last five bytes for 8 bits and no interlacing, and the chunks that change no pixel.
PLAIN_PNG_MODES = {b"\x08\0\0\0\0": "L", b"\x08\x02\0\0\0": "RGB"}
PLAIN_PNG_CHUNKS = {b"IHDR", b"IDAT", b"IEND", b"pHYs", b"tIME", b"gAMA", b"cHRM", b"sRGB", b"iCCP"}
SMALL_PNG_BYTES, SMALL_PNG_SIDE = 2**16, 256
# With these, ImageJ and tifffile say that planes without a page of their own follow the first.
STACK_WORDS = re.compile("images=|truncated")
NOTES = {"1": "from 1 bit", "P": "from a palette", "CMYK": "from CMYK", "LAB": "from Lab"}


def open_image(file: IO[bytes]) -> Image.Image:
    """Read a header, and refuse an image that is too large to decode."""
    if not (start := _start(file)):
        raise ValueError("it is empty")
    Image.init()
    if start[4:8] == b"ftyp" and any(brand in start for brand in HEIC_BRANDS):
        # Its class is used directly, as registering it would change Pillow for the whole program.
        image: Image.Image = extras.reader("heic").HeifImageFile(file)
    else:
        try:
            image = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
        except (ValueError, OSError):
            if not start.startswith(PNG):
                raise
            image = Image.open(_without_metadata(file), formats=["PNG"])
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(TOO_MANY_PIXELS)
    return image


def read_header(file: IO[bytes]) -> Header:
    start, image = _start(file), open_image(file)
    if _is_deep_png(start):
        bands = PNG_BANDS[start[25]]
        header = Header(image.height, image.width, bands, WORD, rgb=bands > 2)
        return replace(header, extra="alpha") if bands in (2, 4) else header
    header = header_of(image)
    return replace(header, dtype=WORD) if _deep_ppm_top(image) else header


def header_of(image: Image.Image) -> Header:
    mode = image.mode
    if mode.startswith(("I", "F")):
        dtype = {"I": np.dtype(np.int32), "F": np.dtype(np.float32)}.get(mode, WORD)
        return Header(image.height, image.width, 1, dtype, rgb=False)
    rgb, clear = mode not in ("1", "L", "LA", "La"), image.has_transparency_data
    bands, note = (3 if rgb else 1) + clear, NOTES.get(mode, "")
    return Header(image.height, image.width, bands, BYTE, rgb, "alpha" if clear else None, note)


def read_raster(file: IO[bytes]) -> Raster:
    header, image = read_header(file), open_image(file)
    if image.format == "PNG" and header.is_deep:
        import imagecodecs  # It is 27 MB, which ordinary pictures never need.

        data = _without_metadata(file).getvalue()
        values = np.atleast_3d(imagecodecs.png_decode(data))[..., : header.bands]
        return Raster(header, upright(values, orientation(image) if b"eXIf" in data else 1))
    if top := _deep_ppm_top(image):
        file.seek(image.tile[0][2])  # type: ignore[attr-defined]
        values = np.frombuffer(file.read(), ">u2", 3 * image.height * image.width)
        # Pillow stretches gray files by their stated maximum in the same way.
        return Raster(header, values.reshape(image.height, -1, 3) * np.float32(65535 / top))
    return raster_of(_load(image, file))


def raster_of(image: Image.Image) -> Raster:
    """The same for an open image, which it may change."""
    header = header_of(_turned(image))
    mode = ("RGB" if header.rgb else "L") + "A" * bool(header.extra)
    return Raster(header, np.atleast_3d(np.array(image if header.is_deep else image.convert(mode))))


def read_rgb(file: IO[bytes]) -> Pixels:
    """Decode the first frame, turned as its EXIF tag says, with transparency laid over white."""
    return upright_rgb(_load(open_image(file), file))


def read_lone_tiff(data: bytes) -> Pixels | None:
    """A whole TIFF of one gray or RGB page in 8 bits, on which no rule bears. Otherwise None.

    Asking tifffile what such a file holds would double the time that a small one takes.
    """
    with suppress(OSError, ValueError, SyntaxError, KeyError, TypeError):
        image: Any = open_image(BytesIO(data))
        tags = image.tag_v2
        is_picture = image.mode in ("L", "RGB") and tags[BITSPERSAMPLE] == (8,) * len(image.mode)
        is_picture &= set(tags.get(SAMPLEFORMAT, [1])) == {1}
        is_stack = image.is_animated or STACK_WORDS.search(str(tags.get(IMAGEDESCRIPTION)))
        is_whole = max(map(add, tags[STRIPOFFSETS], tags[STRIPBYTECOUNTS])) <= len(data)
        if is_picture and is_whole and not is_stack and GDAL_NODATA not in tags:
            return upright_rgb(image)
    return None


def read_small_png(data: bytes) -> Pixels | None:
    """A small, whole PNG in 8-bit gray or RGB, on which no rule bears. Otherwise None.

    Pillow's decoder is given the pixels at once, since opening the file takes as long as they do.
    """
    is_png = data.startswith(PNG + b"\0\0\0\x0dIHDR") and len(data) <= SMALL_PNG_BYTES
    if not (is_png and (mode := PLAIN_PNG_MODES.get(data[24:29]))):
        return None
    size, chunks = struct.unpack_from(">II", data, 16), list(_chunks(data))
    is_small = 0 < min(size) <= max(size) <= SMALL_PNG_SIDE
    if not (is_small and chunks[-1][0] == b"IEND" and PLAIN_PNG_CHUNKS.issuperset(dict(chunks))):
        return None
    if any(zlib.crc32(chunk[4:-4]).to_bytes(4) != chunk[-4:] for _, chunk in chunks):
        return None
    stream = b"".join(chunk[8:-4] for kind, chunk in chunks if kind == b"IDAT")
    with suppress(ValueError):
        image = Image.frombytes(mode, size, stream, "zip", mode)
        pixels = (image if mode == "RGB" else image.convert("RGB")).tobytes()
        return np.frombuffer(bytearray(pixels), np.uint8).reshape(size[1], size[0], 3)
    return None


def may_be_deep(data: bytes) -> bool:
    """Of the files that Pillow reads, only these and TIFF can hold more than 8 bits."""
    return _is_deep_png(data) or data.startswith(b"P")  # PNM


def _is_deep_png(start: bytes) -> bool:
    return start.startswith(PNG) and start[24:25] == b"\x10"


def upright_rgb(image: Image.Image) -> Pixels:
    """An open image as 8-bit RGB. It may be changed."""
    image = _turned(image)
    if image.mode.startswith(("I", "F")):
        # Only revision 1 reads deep images here. Pillow's own conversion would clip them at 255.
        levels = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        if not 0 <= levels.min() <= levels.max() <= white:
            raise ValueError(outside(white))
        image = Image.fromarray((levels * np.float32(255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def orientation(image: Image.Image) -> Any:
    """The EXIF orientation, or None if the EXIF block is damaged."""
    with suppress(Exception):
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return None


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(40)
    file.seek(0)
    return start


def _load(image: Image.Image, file: IO[bytes]) -> Image.Image:
    try:
        image.load()
    except (ValueError, OSError, SyntaxError):
        if image.format != "PNG":
            raise
        image = open_image(_without_metadata(file))  # Some may follow the pixels.
    return image


def _turned(image: Image.Image) -> Image.Image:
    image.load()
    if image.format == "PNG" and not image.info:  # Asking would add a tenth to a small one's time.
        return image
    with suppress(Exception):  # A damaged EXIF block is no reason to lose the picture.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _without_metadata(file: IO[bytes]) -> BytesIO:
    """A PNG without its profile and its text, which Pillow refuses if they are large or damaged."""
    file.seek(0)
    kept = (chunk for kind, chunk in _chunks(file.read()) if kind not in PNG_METADATA)
    return BytesIO(b"".join([PNG, *kept]))


def _chunks(png: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk's kind, and all its bytes from its length to its checksum."""
    data, start = memoryview(png), len(PNG)
    while start + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, start)
        yield kind, data[start : start + size + 12]
        start += size + 12


def _deep_ppm_top(image: Any) -> int:
    """The stated maximum of a binary colour PPM with two bytes to a value, or else 0."""
    if image.format == "PPM" and image.mode == "RGB" and image.tile[0][0] == "ppm":
        return top if (top := image.tile[0][3][-1]) > 255 else 0
    return 0
