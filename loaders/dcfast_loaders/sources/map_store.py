"""The images of a map-style data set such as torchvision's, read one item at a time."""

import os
import random
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from dcfast_loaders.dataset.stores import Names, Rows, Store, spread
from dcfast_loaders.images import decode
from dcfast_loaders.images.arrays import UNTRANSFORMED, as_pixels, as_raster
from dcfast_loaders.images.pixel_format import PixelFormat
from dcfast_loaders.images.raster import Header, Pixels, Raster
from dcfast_loaders.images.reduction import Reduction
from dcfast_loaders.sources.columns import PATH_TITLES, PICTURE_TITLES
from dcfast_loaders.sources.words import title_key
from dcfast_loaders.system.errors import BadImageError, DataError
from dcfast_loaders.system.hashing import UNREADABLE, Hashes, as_hashes, content_hash

# A flip gives the same image half the time, and a rarer change more often than that.
READINGS, READINGS_IF_RANDOM, REREAD_IMAGES = 64, 1024, 16

Origin = tuple[Any, int]
"""The innermost data set that gives an item, and the item's row there."""


class MapStore(Store):
    def __init__(self, items: Any, name: str, *, is_earlier: bool = False) -> None:
        """With `is_earlier`, images are read and hashed as an earlier release did."""
        if not (hasattr(items, "__len__") and hasattr(items, "__getitem__") and len(items)):
            raise DataError(
                f"The {name} data is a {type(items).__name__}, but must be a path, or a data set "
                "that has a length above 0 and can be indexed."
            )
        self.items, self._is_earlier = items, is_earlier
        files = (_file(*self.origin(row)) for row in range(len(items)))
        self.names = Names(file or f"{name}[{row}]" for row, file in enumerate(files))

    def origin(self, row: int) -> Origin:
        items: Any = self.items
        while issubclass(type(items), Subset | ConcatDataset):
            if hasattr(items, "indices"):
                items, row = items.dataset, int(items.indices[row]) % len(items.dataset)
            else:
                part = bisect_right(items.cumulative_sizes, row)
                start = items.cumulative_sizes[part - 1] if part else 0
                items, row = items.datasets[part], row - start
        return items, row

    def pixels(self, row: int, format: PixelFormat) -> Pixels:
        return as_pixels(self._image(row), self.names[row], format)

    def reduced(self, row: int, format: PixelFormat, reduction: Reduction) -> Pixels:
        image, name = self._image(row), self.names[row]
        if _is_path(image) and not self._is_earlier:
            return reduction.decode(decode.read_file(os.fspath(image)), name, format)
        return reduction.apply(as_pixels(image, name, format))

    def extent(self, row: int) -> tuple[int, int]:
        header = self.header(row)
        return header.height, header.width

    def header(self, row: int) -> Header:
        image, name = self._image(row), self.names[row]
        return _header(os.fspath(image)) if _is_path(image) else as_raster(image, name).header

    def raster(self, row: int) -> Raster:
        return as_raster(self._image(row), self.names[row], refuse_normalised=True)

    def format_1_digest(self) -> bytes:
        return b""  # That format's runs were all made from files.

    def _hash(self, rows: Rows) -> Hashes:
        before = _random_state()
        hashes = as_hashes(map(self._hash_of, rows.tolist()))
        if not isinstance(self.items, list | tuple):
            readings = READINGS if _random_state() == before else READINGS_IF_RANDOM
            for place in np.resize(spread(len(rows), REREAD_IMAGES), readings * bool(len(rows))):
                if self._hash_of(int(rows[place])) != hashes[place].tobytes():
                    raise DataError(
                        f"The data set gives another image at each reading. {UNTRANSFORMED}"
                    )
        return hashes

    def _hash_of(self, row: int) -> bytes:
        try:
            image, name = self._image(row), self.names[row]
            header, values = as_raster(image, name, revision=1 if self._is_earlier else 2)
        except BadImageError:
            return UNREADABLE.tobytes()
        if self._is_earlier and header.is_picture:
            with suppress(DataError):
                values = as_pixels(image, name, PixelFormat(revision=1))
        elif header.bands == 1 and not header.is_deep:  # It is the same picture as its RGB copy.
            values = values.repeat(3, 2)
        kind = values.dtype.str if header.is_deep and not self._is_earlier else ""
        return content_hash(f"{values.shape}{kind}".encode() + values.tobytes())

    def _image(self, row: int) -> Any:
        try:
            image = parts_of(self.items[row])[0]
        except OSError as error:
            raise BadImageError(f"Cannot read {self.names[row]}: {error}.") from error
        items, place = self.origin(row)
        file = not (self._is_earlier or _is_path(image)) and _file(items, place)
        return _at_full_depth(image, file, items) if file else image


def parts_of(item: Any) -> tuple[Any, dict[str, Any]]:
    """An item's image, and its other values by their titles."""
    if isinstance(item, tuple | list):
        return item[0], {"label": item[1]} if len(item) > 1 else {}
    if isinstance(item, Mapping):
        titles = {title_key(str(title)): title for title in item}
        for key in filter(titles.__contains__, PICTURE_TITLES + PATH_TITLES):
            return item[titles[key]], {t: value for t, value in item.items() if t != titles[key]}
    return item, {}


def plain(value: Any) -> Any:
    """A tensor or an array of one element as that element."""
    is_array = isinstance(value, torch.Tensor | np.ndarray | np.generic)
    return value.item() if is_array and np.prod(value.shape) == 1 else value


def listed_item(items: Any, row: int) -> Any:
    """What a data set notes of an item without reading it, as torchvision's folders do."""
    listed = items if isinstance(items, list | tuple) else getattr(items, "samples", None)
    return listed[row] if isinstance(listed, list | tuple) and len(listed) == len(items) else None


def _file(items: Any, row: int) -> str | None:
    image = parts_of(listed_item(items, row))[0]
    return os.fspath(image) if _is_path(image) else None


def _at_full_depth(image: Any, file: str, items: Any) -> Any:
    """Pillow's `convert`, which ImageFolder calls, clips 16 bits at 255. So the file is read."""
    try:
        header = _header(file)
        if not header.is_deep:
            return image
        given = as_raster(image, file, revision=1)
        if given.header.is_deep and not given.header.fractions:
            return image
        with decode.blame(file), Image.open(file) as opened:
            clipped = np.array(opened.convert("RGB"))
    except BadImageError:  # Its own loader knows more, or its list holds no real paths.
        return image
    if np.array_equal(
        given.values.repeat(3, 2) if given.header.bands == 1 else given.values, clipped
    ):
        return file
    if getattr(getattr(items, "loader", None), "__module__", "") == "torchvision.datasets.folder":
        top = np.iinfo(header.dtype).max if header.dtype.kind in "ui" else "any"
        raise DataError(
            f"{file} is {header}, with values from 0 to {top}, but the data set's loader cuts them "
            f"to the range from 0 to 255. {UNTRANSFORMED}"
        )
    return image


def _header(file: str) -> Header:
    with decode.open_file(file) as opened:
        return decode.read_header(opened, file)


def _random_state() -> tuple[object, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2], torch.get_rng_state().numpy().tobytes()


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)
