"""Version 2 of FFCV's file format, with an RGBImageField and an IntField.

It is written here because FFCV's own writer waits for ever when one of its workers fails, as on
a full disk. A file is a header, two field descriptions, a record for each sample, the images, and
a table of where each image lies.
"""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_HEADER = np.dtype(
    [("version", "<u2"), ("fields", "<u2"), ("page", "<u4"), ("samples", "<u8"), ("table", "<u8")]
)
_FIELD = np.dtype([("type", "u1"), ("name", "S16"), ("arguments", "S1024")])
_FIELDS = np.array([(2, b"image", b""), (1, b"label", b"")], _FIELD)
_IMAGE = np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("start", "<u8")])
_RECORD = np.dtype([("image", _IMAGE), ("label", "<i8")], align=True)
_ALLOCATION = np.dtype([("sample", "<u8"), ("start", "<u8"), ("size", "<u8")])
_RECORDS_START = _HEADER.itemsize + _FIELDS.nbytes

JPEG, RAW = 0, 1
MAX_SIDE = 2**16 - 1
# No image may cross a page boundary, and this holds the largest that can be decoded.
PAGE_BYTES = 2**30


class PackedImage(NamedTuple):
    """One image as the file holds it."""

    mode: int
    height: int
    width: int
    data: bytes


BAD = PackedImage(RAW, 0, 0, b"\0")
"""Holds a bad image's place, so that the others keep their indices."""


def write(path: Path, images: Iterable[PackedImage], labels: NDArray[np.int64]) -> None:
    records, table = np.zeros(len(labels), _RECORD), np.zeros(len(labels), _ALLOCATION)
    with path.open("wb") as file:
        end = _RECORDS_START + records.nbytes
        for row, image in enumerate(images):
            room = PAGE_BYTES - end % PAGE_BYTES
            start = end if len(image.data) <= room else end + room
            file.seek(start)
            end = start + file.write(image.data)
            records[row] = ((image.mode, image.width, image.height, start), labels[row])
            table[row] = (row, start, len(image.data))
        file.write(table.tobytes())
        file.seek(0)
        header = np.array([(2, len(_FIELDS), PAGE_BYTES, len(labels), end)], _HEADER)
        file.write(header.tobytes() + _FIELDS.tobytes() + records.tobytes())
        file.flush()
        os.fsync(file.fileno())


class Beton:
    """Reads a file of `count` samples, with no need for FFCV."""

    def __init__(self, path: Path, count: int) -> None:
        self.path = path
        self._bytes = np.memmap(path, np.uint8, "r")
        self._head = np.array(self._bytes[: _RECORDS_START + count * _RECORD.itemsize])
        self._tail = np.array(self._bytes[-count * _ALLOCATION.itemsize :])
        records = self._head[_RECORDS_START:].view(_RECORD)
        self._images, self.labels = records["image"], records["label"]
        self._table = self._tail.view(_ALLOCATION)

    def checksum(self) -> str:
        """Covers the file's length and everything in it but the images' own bytes."""
        parts = (self._head.tobytes(), self._tail.tobytes(), b"%d" % len(self._bytes))
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def extents(self, rows: int | NDArray[np.int64]) -> NDArray[np.int64]:
        images = self._images[rows]
        return np.stack([images["height"], images["width"]], -1).astype(np.int64)

    def read(self, row: int) -> PackedImage:
        mode, width, height, start = self._images[row].item()
        data = self._bytes[start : start + int(self._table["size"][row])]
        return PackedImage(mode, height, width, data.tobytes())
