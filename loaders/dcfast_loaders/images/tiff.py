"""TIFF files, through tifffile: which axis holds the bands, and which plane is the image."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from dcfast_loaders.images.raster import BYTE, GDAL_NODATA, Header, Raster, upright, without

ORIENTATION, MAX_SAMPLE_VALUE = 274, 281
SIGNIFICANT_BITS = re.compile(r'\bSignificantBits="(\d{1,2})"')
# tifffile's letters for channels, wavelengths and a pixel's samples.
BAND_AXES = "CES"
# Its letters for an axis that an array's writer did not name, and for mere pages.
UNNAMED, PAGES = "Q", "I"
# Without these, tifffile opens other files by the names that this one gives.
ALONE: dict[str, Any] = {"_multifile": False, "is_mmstack": False, "is_ndtiff": False}
BARE = ALONE | {"is_ome": False, "is_shaped": False}
FEW_BANDS = 32
MOST_PADDING = 16
# An image with less than this share of the largest one's area is a thumbnail, marked or not.
THUMBNAIL = 1 / 4
OTHER_COLOURS: dict[int, str] = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.CIELAB: "Lab"}


def read_header(file: IO[bytes]) -> Header:
    with _main_series(file) as series:
        return _header(series, _roles(series))


def read_raster(file: IO[bytes], *, no_data_by_band: bool = False) -> Raster:
    with _main_series(file) as series:
        page, roles = series.keyframe, _roles(series)
        header = _header(series, roles)
        values = _first_plane(series, roles, header)
        orientation = page.tags.valueof(ORIENTATION, 1)
        missing = _no_data(values, page.tags.valueof(GDAL_NODATA))
        if missing is not None and not no_data_by_band:
            # Pure red holds 0 in two bands, and is no gap in a scene whose fill is 0.
            missing = np.all(missing, axis=2, keepdims=True)
        values = _as_brightness(values, page)
    raster = Raster(header, values)
    if header.extra == "alpha":  # Only premultiplied alpha is surely alpha.
        colours = values[..., :-1] * (raster.opaque / np.maximum(values[..., -1:], 1e-9))
        values = np.concatenate([colours, values[..., -1:]], axis=2)
    if missing is not None:
        values = without(values, np.broadcast_to(missing, values.shape))
    return Raster(header, upright(values, orientation))


@contextmanager
def _main_series(file: IO[bytes]) -> Iterator[TiffPageSeries]:
    """The largest image, which is neither a thumbnail nor a pyramid's smaller level."""
    for flags in (ALONE, BARE):
        file.seek(0)
        with TiffFile(file, name="image.tif", **flags) as tiff:
            if not (found := tiff.series):
                raise ValueError("it holds no image")
            series = max(found, key=_area)
            is_shallow = series.dtype.itemsize == found[0].dtype.itemsize == 1
            if is_shallow and _is_scene(found[0], series):
                series = found[0]  # A scanned document's first page need not be its largest.
            # Planes may lie in other files, or have been written one by one as separate arrays.
            partial = series.kind == "ome" and any(page is None for page in series)
            twins = series.kind == "shaped" and sum(s.shape == series.shape for s in found) > 1
            if flags is BARE or not (partial or (twins and series.ndim == 2)):
                _require_whole(series)
                yield series
                return


def _area(series: TiffPageSeries) -> int:
    return series.keyframe.imagelength * series.keyframe.imagewidth


def _is_scene(series: TiffPageSeries, largest: TiffPageSeries) -> bool:
    return not series.keyframe.is_reduced and _area(series) >= THUMBNAIL * _area(largest)


def _require_whole(series: TiffPageSeries) -> None:
    """tifffile fills in missing values with zeros, and ends the pages at one that is missing."""
    tiff: Any = series.keyframe.parent
    file, layout = tiff.filehandle, tiff.tiff
    ends = [
        offset + count
        for page in series
        if page is not None
        for offset, count in zip(page.dataoffsets, page.databytecounts, strict=False)
    ]
    if series.dataoffset is not None:  # The planes after the first may have no pages.
        ends.append(series.dataoffset + series.nbytes)
    if series.kind != "imagej" and _imagej_planes_follow(tiff):
        ends.append(
            tiff.pages.first.dataoffsets[0] + tiff.imagej_metadata["images"] * series.nbytes
        )
    file.seek(tiff.pages.next_page_offset or 0)
    link = file.read(layout.offsetsize)
    loses_pages = len(link) < layout.offsetsize or any(link)
    if loses_pages or max(ends, default=0) > file.size:
        raise EOFError("it is cut short")


def _imagej_planes_follow(tiff: TiffFile) -> bool:
    """A plane that was saved from a stack may keep the stack's description, but ends its file."""
    page, planes = tiff.pages.first, (tiff.imagej_metadata or {}).get("images", 1)
    is_alone = planes > 1 and len(tiff.pages) == 1 and page.offset < page.dataoffsets[0]
    return is_alone and tiff.filehandle.size > page.dataoffsets[0] + page.nbytes + MOST_PADDING


def _roles(series: TiffPageSeries) -> str:
    """For each axis: Y, X, B for bands, or F for frames, such as depth and time."""
    axes, shape = series.axes, series.shape
    if axes == f"{UNNAMED}YX" and shape[1] != shape[2]:
        # tifffile writes an array (height, width, bands) as one narrow page for each row.
        rows, columns, last = shape
        if rows == columns or last < min(rows, columns, FEW_BANDS):
            return "YXB"
    if len(axes) == 3 and axes[0] in UNNAMED + PAGES and series.kind != "imagej":
        return "FYX" if _has_palette(series.keyframe) else "BYX"
    return "".join(axis if axis in "YX" else "B" if axis in BAND_AXES else "F" for axis in axes)


def _header(series: TiffPageSeries, roles: str) -> Header:
    header, page = _layout(series, roles), series.keyframe
    tiff: Any = page.parent
    scenes = sum(_is_scene(other, series) for other in tiff.series)
    if scenes > 1:
        unread = " of ".join(filter(None, [f"{scenes} scenes", header.unread]))
        header = replace(header, unread=unread)
    is_plain = page.offset == tiff.pages.first.offset and GDAL_NODATA not in page.tags
    is_plain &= not _has_palette(page) or _palette_shift(page) > 0
    return replace(header, bits=_declared_bits(page, header), is_plain=is_plain)


def _declared_bits(page: TiffPage, header: Header) -> int | None:
    """Most writers state their type's whole width, whatever they hold, so that says nothing."""
    if not header.is_deep or header.dtype.kind != "u":
        return None
    stated = [int(np.max(page.bitspersample))]
    # Some writers give the image's own maximum here, which is no depth.
    top = int(np.max(page.tags.valueof(MAX_SAMPLE_VALUE, 0)))
    if top in (2**10 - 1, 2**12 - 1, 2**14 - 1):
        stated.append(top.bit_length())
    if page.is_ome and (found := SIGNIFICANT_BITS.search(page.description)):
        stated.append(int(found[1]))
    return min(stated) if 8 <= min(stated) < 8 * header.dtype.itemsize else None


def _layout(series: TiffPageSeries, roles: str) -> Header:
    page = series.keyframe
    sizes = {
        role: math.prod(size for size, own in zip(series.shape, roles, strict=True) if own == role)
        for role in "YXBF"
    }
    height, width, bands, frames = sizes.values()
    dtype = BYTE if series.dtype == bool else series.dtype
    unread = f"{frames} planes" if frames > 1 else ""
    if page.photometric in OTHER_COLOURS:
        return Header(height, width, note=f"from {OTHER_COLOURS[page.photometric]}")
    if _has_palette(page):
        return Header(height, width, note="from a palette", unread=unread)
    rgb = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and page.samplesperpixel >= 3
    header = Header(height, width, bands, dtype, rgb, unread=unread)
    if series.axes == f"{PAGES}YX" and bands > 1 and not header.is_deep:
        return replace(header, extra="pages", unread=f"{bands} pages")
    if bands != page.samplesperpixel or bands != header.colours + 1:
        return header
    if page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):
        return replace(header, extra="alpha")
    if page.extrasamples == (EXTRASAMPLE.UNSPECIFIED,):
        return replace(header, extra="padding or band") if rgb else header
    # GDAL, Pillow and tifffile all call a fourth band alpha unless they are told otherwise.
    return replace(header, extra="alpha or band")


def _has_palette(page: TiffPage) -> bool:
    """A palette on deep values is only how ImageJ last displayed them."""
    return page.photometric == PHOTOMETRIC.PALETTE and page.bitspersample <= 8


def _palette_shift(page: TiffPage) -> int:
    """A palette's entries have 16 bits, but some writers put 8 in them."""
    return 8 if page.colormap is None or page.colormap.max() > 255 else 0


def _first_plane(series: TiffPageSeries, roles: str, header: Header) -> NDArray[Any]:
    """The bands of the first frame, as (height, width, bands)."""
    shape = series.shape
    first = tuple(slice(1 if role == "F" else None) for role in roles)
    outer = next((n for n in range(len(shape)) if math.prod(shape[:n]) == len(series)), 0)
    # Decoding threads would fight the loader's workers for the cores.
    if "F" in roles[:outer] and "F" not in roles[outer:]:
        header.check_size()
        pages = np.arange(len(series)).reshape(shape[:outer])[first[:outer]]
        values = series.asarray(key=pages.ravel().tolist(), maxworkers=1)
        values = values.reshape(pages.shape + shape[outer:])
    else:
        header.check_size(math.prod(n for n, role in zip(shape, roles, strict=True) if role == "F"))
        values = series.asarray(maxworkers=1).reshape(shape)[first]
    values = np.moveaxis(values, [roles.index("Y"), roles.index("X")], [0, 1])
    return values.reshape(header.height, header.width, -1)


def _no_data(values: NDArray[Any], text: str | None) -> NDArray[np.bool_] | None:
    with suppress(ValueError):
        if text is not None:
            fill = float(str(text).replace(",", "."))
            return values == (values.dtype.type(fill) if values.dtype.kind == "f" else fill)
    return None


def _as_brightness(values: NDArray[Any], page: TiffPage) -> NDArray[Any]:
    """Undo whatever makes a stored value mean something else than how bright a band is."""
    kind, top = page.photometric, 2**page.bitspersample - 1 if page.samplesperpixel == 1 else 0
    is_jpeg = page.compression in (6, 7, 33007, 34892)  # Their decoder gives RGB.
    if _has_palette(page) and page.colormap is not None:
        palette = (page.colormap.T >> _palette_shift(page)).astype(np.uint8)
        return palette[values[..., 0].astype(np.uint8)]
    if kind in OTHER_COLOURS or (kind == PHOTOMETRIC.YCBCR and not is_jpeg):
        raise ValueError(f"its colours are {PHOTOMETRIC(kind).name}, in a layout that is not read")
    if 0 < top < 255:
        values, top = values.astype(np.uint8) * np.uint8(255 // top), 255
    if kind == PHOTOMETRIC.MINISWHITE and top and values.dtype.kind == "u":
        values = values.dtype.type(top) - values
    return values
