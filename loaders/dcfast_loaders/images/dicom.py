"""DICOM files, through pydicom: the first frame, in the modality's own units."""

import re
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.images.raster import BYTE, Header, Raster, without
from dcfast_loaders.system import extras
from dcfast_loaders.system.errors import MissingExtraError

CODECS = 'pip install "pylibjpeg[all]"'
PALETTE = "PALETTE COLOR"
# Their values mean the same in any depth, even where no rescaling is stated.
WITH_UNITS = ("CT", "PT", "NM", "RTDOSE")
# A header is read without the pixels, and without anything else of their size.
DEFERRED_BYTES = 2**16
SUFFIXES = (".dcm", ".dicom", ".dic", ".ima")
WORD_SUFFIX = re.compile(r"\.[a-z]+\d?$", re.I)
# A file states its SOP class within this many bytes, which lets a listing do without pydicom.
START_BYTES = 512
SOP_CLASS = re.compile(rb"(?:\x02\0\x02\0|\x08\0\x16\0).{4}([\d.]+)", re.S)
NOT_SCANS = (
    "1.2.840.10008.1.3.10",  # DICOMDIR
    *(
        f"1.2.840.10008.5.1.4.1.1.{number}"
        # Spectra, waveforms, presentation states, raw data and segmentations, value maps,
        # reports, documents, and radiotherapy's doses, contours, records and plans.
        for number in ("4.2", 9, 11, 66, 67, 88, 104, *(f"481.{n}" for n in range(2, 23)))
    ),
    "1.3.12.2.1107.5.9.1",  # Siemens' private data
    *(f"1.3.46.670589.11.0.0.12.{n}" for n in (1, 2, 4)),  # Philips' private data
)


def is_dicom(start: bytes) -> bool:
    """The first 128 bytes may imitate a TIFF. Old files lack them, and begin with a tag."""
    return start[128:132] == b"DICM" or (start[:2] in (b"\2\0", b"\x08\0") and start[3:4] == b"\0")


def may_be_dicom(name: str) -> bool:
    """Scanners also give names with no word as a suffix, such as IM0001 or 1.2.840.113619.2.5."""
    return name.lower().endswith(SUFFIXES) or not WORD_SUFFIX.search(name)


def is_no_scan(start: bytes) -> bool:
    """Whether it is one of the other objects that an export holds beside its images."""
    found = SOP_CLASS.search(start) if is_dicom(start) else None
    stated = f"{found[1].decode()}." if found else ""
    return any(stated.startswith(f"{kind}.") for kind in NOT_SCANS)


def read_header(file: IO[bytes]) -> Header:
    return _header(_open(file, defer_size=DEFERRED_BYTES))


def read_raster(file: IO[bytes]) -> Raster:
    data = _open(file)
    from pydicom.pixels import apply_color_lut, apply_modality_lut, pixel_array

    (header := _header(data)).check_size()
    try:
        stored = pixel_array(data, index=0)  # It turns YCbCr into RGB.
    except RuntimeError as error:
        if "does not support" in str(error):
            raise _no_codec(data) from error
        raise ValueError("its compressed pixels are damaged") from error
    if data.PhotometricInterpretation == PALETTE:
        indices = np.arange(2 ** (8 * stored.itemsize)).astype(stored.dtype)
        palette = apply_color_lut(indices, data)[..., :3]
        # Entries of 8 bits may be stored in 16, whatever their descriptor says.
        palette = palette >> 8 if palette.max() > 255 else palette
        return Raster(header, palette.astype(np.uint8)[stored])
    if header.rgb:
        return Raster(header, stored)
    rescale = _rescale(data)
    values = stored if rescale is None else apply_modality_lut(stored, rescale)
    if data.PhotometricInterpretation == "MONOCHROME1":
        # Mirrored within what the bits can hold, it matches a MONOCHROME2 file of the same scene.
        ends = _stored_range(data)
        ends = ends if rescale is None else apply_modality_lut(ends, rescale)
        values = (ends.sum(dtype=float) - values).astype(values.dtype)
    if data.get("BitsStored", 8) < 8 and not header.is_deep:
        values = values * np.uint8(255 // (2**data.BitsStored - 1))
    return Raster(header, without(values, _padding(data, stored))[..., None])


def _open(file: IO[bytes], **options: Any) -> Any:
    pydicom = extras.reader("dicom")
    data = pydicom.dcmread(file, force=True, **options)
    has_pixels = any(f"{kind}PixelData" in data for kind in ("", "Float", "DoubleFloat"))
    if not has_pixels or "Rows" not in data:
        raise ValueError("it is a DICOM file that holds no image, or is cut short")
    if "TransferSyntaxUID" not in data.file_meta:
        implicit, uid = data.original_encoding[0], pydicom.uid
        syntax = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        data.file_meta.TransferSyntaxUID = syntax
    if not pydicom.pixels.get_decoder(data.file_meta.TransferSyntaxUID).is_available:
        raise _no_codec(data)
    return data


def _no_codec(data: Any) -> MissingExtraError:
    name = data.file_meta.TransferSyntaxUID.name
    return MissingExtraError(f"pydicom needs a codec for {name}. Install it with: {CODECS}")


def _header(data: Any) -> Header:
    frames = int(data.get("NumberOfFrames") or 1)
    unread = f"{frames} frames" if frames > 1 else ""
    if data.PhotometricInterpretation == PALETTE:
        return Header(data.Rows, data.Columns, note="DICOM", unread=unread)
    bands, size = data.get("SamplesPerPixel", 1), -(-data.BitsAllocated // 8)
    kind = "f" if "PixelData" not in data else "i" if data.PixelRepresentation else "u"
    dtype = np.dtype(f"{kind}{size}")
    is_rescaled = bands == 1 and _rescale(data) is not None
    has_units = is_rescaled or data.get("Modality") in WITH_UNITS
    bits = data.get("BitsStored") if kind == "u" and size > 1 and not has_units else None
    if dtype == BYTE and is_rescaled:
        dtype = np.dtype(np.float32)  # Its values are no longer levels of 255.
    return Header(
        data.Rows, data.Columns, bands, dtype, bands == 3, note="DICOM", bits=bits, unread=unread
    )


def _rescale(data: Any) -> Any:
    """The part of the file that maps stored values to the modality's, or None if they are equal."""
    groups = (data.get(f"{kind}FunctionalGroupsSequence") for kind in ("PerFrame", "Shared"))
    nested = (group[0].get("PixelValueTransformationSequence") for group in groups if group)
    for part in (*(items[0] for items in nested if items), data):
        line = part.get("RescaleSlope"), part.get("RescaleIntercept")
        if part.get("ModalityLUTSequence") or (None not in line and line != (1, 0)):
            return part
    return None


def _stored_range(data: Any) -> NDArray[np.int64]:
    count = 2**data.BitsStored
    return np.array([0, count - 1]) - (count // 2 if data.PixelRepresentation else 0)


def _padding(data: Any, stored: NDArray[Any]) -> NDArray[np.bool_]:
    """What lies outside the scanner's field of view."""
    named = (data.get("PixelPaddingValue"), data.get("PixelPaddingRangeLimit"))
    if not (ends := [value for value in named if isinstance(value, int)]):
        return np.zeros(stored.shape, bool)
    # Writers often give a signed value as unsigned, or the reverse.
    low, high = np.sort(np.array(ends).astype(stored.dtype))[[0, -1]]
    return (stored >= low) & (stored <= high)
