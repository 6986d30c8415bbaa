"""Images that a program already holds, in a map-style data set such as torchvision's."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import Names, Rows, Store
from dcfast_loaders.images import decode
from dcfast_loaders.images.arrays import UNTRANSFORMED, as_pixels, as_raster
from dcfast_loaders.images.pixel_format import PixelFormat
from dcfast_loaders.images.raster import Header, Pixels, Raster
from dcfast_loaders.system.errors import BadImageError, DataError
from dcfast_loaders.system.hashing import UNREADABLE, Hashes, as_hashes, content_hash


def wrap_dataset(data: Any) -> Dataset:
    """`data` is a map-style data set, or a dict of them under `train` and `val`."""
    parts = data if isinstance(data, Mapping) else {"train": data}
    if "train" not in parts or parts.keys() - {"train", "val"}:
        raise DataError(f"A dict of data sets holds 'train' and maybe 'val', not {list(parts)}.")
    stores = {name: MapStore(part, name) for name, part in parts.items()}
    labels = {name: store.labels() for name, store in stores.items()}
    classes = sorted({label for own in labels.values() for label in own} - {None}, key=_order)
    numbers = {None: -1} | {label: number for number, label in enumerate(classes)}
    splits = {}
    for name, own in labels.items():
        known = np.array([numbers[label] for label in own])
        split = Split(Path(f"the {name} data set"), stores[name], known if classes else None)
        # An image with no label can be pre-trained on, but not scored.
        scored = name == "val" and (known >= 0).any()
        splits[name] = split.subset(np.flatnonzero(known >= 0)) if scored else split
    return Dataset(splits["train"], splits.get("val"), tuple(map(str, classes)))


class MapStore(Store):
    def __init__(self, items: Any, name: str) -> None:
        if not (hasattr(items, "__len__") and hasattr(items, "__getitem__") and len(items)):
            raise DataError(
                f"The {name} data is a {type(items).__name__}, but must be a path, or a data set "
                "that has a length above 0 and can be indexed."
            )
        self._items = items
        # torchvision's folders know their files, and a list may hold paths.
        files = getattr(items, "samples", items if isinstance(items, list | tuple) else ())
        paths = [path for path in (_parts(item)[0] for item in files) if _is_path(path)]
        numbered = (f"{name}[{row}]" for row in range(len(items)))
        self.names = Names(map(os.fspath, paths) if len(paths) == len(items) else numbered)

    def labels(self) -> list[int | str | None]:
        """By name where the data set has `classes`, so that two data sets agree."""
        items = self._items
        targets = getattr(items, "targets", None)
        if targets is None or getattr(items, "target_transform", None):
            targets = (_parts(items[row])[1] for row in range(len(items)))
        classes = getattr(items, "classes", None)
        labels = [_label(target) for target in targets]
        return [classes[n] if classes and isinstance(n, int) else n for n in labels]

    def pixels(self, row: int, format: PixelFormat) -> Pixels:
        return as_pixels(self._image(row), self.names[row], format)

    def extent(self, row: int) -> tuple[int, int]:
        header = self.header(row)
        return header.height, header.width

    def header(self, row: int) -> Header:
        if not _is_path(image := self._image(row)):
            return as_raster(image, self.names[row]).header
        with decode.open_file(os.fspath(image)) as file:
            return decode.read_header(file, self.names[row])

    def raster(self, row: int) -> Raster:
        image, name = self._image(row), self.names[row]
        return as_raster(image, name, refuse_normalised=True)

    def format_1_digest(self) -> bytes:
        return b""  # That format's runs were all made from files.

    def _hash(self, rows: Rows) -> Hashes:
        if len(rows) and self._hash_of(int(rows[0])) != self._hash_of(int(rows[0])):
            raise DataError(f"The data set gives another image at each reading. {UNTRANSFORMED}")
        return as_hashes(map(self._hash_of, rows.tolist()))

    def _hash_of(self, row: int) -> bytes:
        try:
            image, name = self._image(row), self.names[row]
            header, values = as_raster(image, name)
        except BadImageError:
            return UNREADABLE.tobytes()
        if header.is_picture:
            with suppress(DataError):  # Stored runs know such images by these pixels.
                values = as_pixels(image, name, PixelFormat(revision=1))
        return content_hash(repr(values.shape).encode() + values.tobytes())

    def _image(self, row: int) -> Any:
        try:
            return _parts(self._items[row])[0]
        except OSError as error:
            raise BadImageError(f"Cannot read {self.names[row]}: {error}.") from error


def _parts(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _label(target: Any) -> int | str | None:
    if isinstance(target, Tensor | np.ndarray | np.generic) and np.prod(target.shape) == 1:
        target = target.item()
    if isinstance(target, float) and target.is_integer():
        target = int(target)
    if not isinstance(target, int | str | None):
        raise DataError(f"A label is a whole number or a name, not {str(target)[:60]}.")
    return None if isinstance(target, int) and target < 0 else target


def _order(label: Any) -> tuple[bool, Any]:
    return isinstance(label, str), label


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)
