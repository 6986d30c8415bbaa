"""CIFAR-10 and CIFAR-100 as their makers ship them, unpacked or not."""

import hashlib
import logging
import pickle
import tarfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.errors import DataError
from dcfast_loaders.sources.listing import subfolders
from dcfast_loaders.split import Dataset, Split
from dcfast_loaders.stores import ArrayStore, Names

logger = logging.getLogger(__name__)

IMAGE_BYTES = 3 * 32 * 32
# The largest real file, CIFAR-100's training set, has 155 MB.
MAX_FILE_BYTES = 2**29
# The published checksums, as torchvision records them. Nothing else is ever unpickled.
PICKLE_MD5 = {
    "data_batch_1": "c99cafc152244af753f735de768cd75f",
    "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
    "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
    "data_batch_4": "634d18415352ddfa80567beed471001a",
    "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
    "test_batch": "40351d587109b95175f43aff81a1287e",
    "batches.meta": "5ff9c542aee3614f3951f8cda6e48888",
    "train": "16019d7e3df5f24257cddd939b257f8d",
    "test": "f0ef6b0ae62326f3e7ffdfab6717acfc",
    "meta": "7973b15100ade9c7d40fb424638fde48",
}


@dataclass(frozen=True)
class Edition:
    classes: int
    train: tuple[str, ...]
    test: str
    meta: str

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.train, self.test, self.meta)


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
# The binary editions come first, and so are preferred.
EDITIONS = (
    Edition(10, tuple(f"{name}.bin" for name in _BATCHES), "test_batch.bin", "batches.meta.txt"),
    Edition(100, ("train.bin",), "test.bin", "fine_label_names.txt"),
    Edition(10, _BATCHES, "test_batch", "batches.meta"),
    Edition(100, ("train",), "test", "meta"),
)


def open_cifar(root: Path) -> Dataset | None:
    """Open the CIFAR files in `root` or in a cifar folder within it, if there are any."""
    folders = [root, *(f for f in subfolders(root) if f.name.lower().startswith("cifar"))]
    found = [(e, f) for e in EDITIONS for f in folders if (f / e.train[0]).is_file()]
    if len({edition.classes for edition, _ in found}) > 1:
        raise DataError(f"{root} holds both CIFAR-10 and CIFAR-100. Name the folder of one.")
    if not found:
        return None
    edition, folder = found[0]
    present = [folder / name for name in edition.files if (folder / name).is_file()]
    _check_sizes((path.stat().st_size for path in present), folder)
    return _read(edition, folder, {path.name: path.read_bytes() for path in present})


def open_cifar_archive(path: Path) -> Dataset:
    """Read the archive in memory. Nothing is extracted."""
    wanted = {name for edition in EDITIONS for name in edition.files}
    not_cifar = DataError(f"{path} is not a CIFAR archive. Unpack it, and name the folder.")
    files = {}
    try:
        with tarfile.open(path) as archive:
            for count, member in enumerate(archive):
                _check_sizes([member.size], path)
                if count > 100:
                    raise not_cifar
                name = member.name.rpartition("/")[2]
                if name in wanted and member.isfile() and (file := archive.extractfile(member)):
                    files[name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is damaged or incomplete. Download it again.") from error
    for edition in EDITIONS:
        if edition.train[0] in files:
            return _read(edition, path, files)
    raise not_cifar


def _check_sizes(sizes: Iterable[int], path: Path) -> None:
    if max(sizes) > MAX_FILE_BYTES:
        raise DataError(f"{path} is not CIFAR: it holds a file of over {MAX_FILE_BYTES:,} bytes.")


def _read(edition: Edition, place: Path, files: dict[str, bytes]) -> Dataset:
    def split(names: Iterable[str]) -> Split | None:
        parts = {
            name: _records(edition, place / name, files[name]) for name in names if name in files
        }
        if not parts:
            return None
        images, labels = (np.concatenate(arrays) for arrays in zip(*parts.values(), strict=True))
        rows = (f"{name}:{row}" for name, part in parts.items() for row in range(len(part[1])))
        store = ArrayStore(Names(rows, f"{place}/"), images.reshape(-1, 3, 32, 32))
        return Split(place, store, labels)

    train = split(edition.train)
    assert train is not None
    dataset = Dataset(train, split([edition.test]), _classes(edition, place, files))
    if missing := [name for name in edition.files if name not in files]:
        logger.warning("%s is not all of CIFAR: it lacks %s.", place, ", ".join(missing))
    return dataset


def _records(edition: Edition, path: Path, data: bytes) -> tuple[NDArray, NDArray]:
    if path.name in PICKLE_MD5:
        batch = _unpickle(path, data)
        return batch["data"], np.array(batch["labels" if edition.classes == 10 else "fine_labels"])
    # A record starts with its label. CIFAR-100 puts a coarse label before that.
    width = IMAGE_BYTES + (1 if edition.classes == 10 else 2)
    if data and len(data) % width == 0:
        records = np.frombuffer(data, np.uint8).reshape(-1, width)
        labels = records[:, -IMAGE_BYTES - 1]
        if labels.max() < edition.classes:
            return records[:, -IMAGE_BYTES:], labels
    raise DataError(f"{path} is not a whole CIFAR-{edition.classes} file. Download it again.")


def _classes(edition: Edition, place: Path, files: dict[str, bytes]) -> tuple[str, ...]:
    path, data = place / edition.meta, files.get(edition.meta, b"")
    if data and path.name in PICKLE_MD5:
        names = _unpickle(path, data)[
            "label_names" if edition.classes == 10 else "fine_label_names"
        ]
    else:
        names = data.decode(errors="replace").split()
    return (*names, *map(str, range(len(names), edition.classes)))


def _unpickle(path: Path, data: bytes) -> dict[str, Any]:
    if hashlib.md5(data, usedforsecurity=False).hexdigest() != PICKLE_MD5[path.name]:
        raise DataError(
            f"{path} does not have CIFAR's published checksum, and a pickle can run code, so it "
            "is not opened. Download it again, or use the binary version."
        )
    return pickle.loads(data, encoding="latin1")
