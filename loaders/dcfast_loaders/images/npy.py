"""NumPy's `.npy` files, with one image in each. Nothing is unpickled."""

from dataclasses import replace
from typing import IO

import numpy as np
from numpy.lib import format as npy

from dcfast_loaders.images.raster import BYTE, Header, Raster

SIGNATURE = b"\x93NUMPY"


def read_header(file: IO[bytes]) -> Header:
    major, _ = npy.read_magic(file)
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which dcfast does not open")
    sides, bands_axis = _layout(shape)
    bands = sides.pop(bands_axis)
    dtype = BYTE if dtype.kind == "b" else dtype.newbyteorder("=")
    return Header(sides[0], sides[1], bands, dtype, bands == 3)


def read_raster(file: IO[bytes]) -> Raster:
    header = read_header(file)
    header.check_size()
    file.seek(0)
    values = npy.read_array(file, allow_pickle=False)
    sides, bands_axis = _layout(values.shape)
    values = np.moveaxis(values.reshape(sides), bands_axis, 2)
    if values.dtype.kind == "b":
        return Raster(header, values * np.uint8(255))
    return Raster(replace(header, fractions=Raster.of(values).header.fractions), values)


def _layout(shape: tuple[int, ...]) -> tuple[list[int], int]:
    """The array's shape with three axes, and which of those holds the bands."""
    sides = list(shape)
    while len(sides) > 3 and sides[0] == 1:  # A batch of one.
        del sides[0]
    if len(sides) == 2:
        return [*sides, 1], 2
    if len(sides) != 3:
        raise ValueError(f"its shape is {shape}, where one image has two axes, or three with bands")
    first, middle, last = sides
    is_first = first != middle and (middle == last or first < last)
    return sides, 0 if is_first else 2
