"""CIFAR-10 and CIFAR-100 as their makers ship them, unpacked or not."""

import hashlib
import logging
import pickle
import tarfile
import zlib
from collections.abc import Iterable
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import ArrayStore, Names
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

IMAGE_BYTES = 3 * 32 * 32
# The largest real file, CIFAR-100's training set, has 155 MB.
MAX_FILE_BYTES = 2**29


class Edition(NamedTuple):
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
    """Open an archive, or the CIFAR files in a folder or in a cifar folder within it, if any."""
    if root.is_file():
        return _open_archive(root)
    folders = [root, *sorted(root.glob("[Cc][Ii][Ff][Aa][Rr]*"))]
    found = [(e, f) for e in EDITIONS for f in folders if (f / e.train[0]).is_file()]
    if len({edition.classes for edition, _ in found}) > 1:
        raise DataError(f"{root} holds both CIFAR-10 and CIFAR-100. Name the folder of one.")
    if not found:
        return None
    edition, folder = found[0]
    present = [folder / name for name in edition.files if (folder / name).is_file()]
    if max(path.stat().st_size for path in present) > MAX_FILE_BYTES:
        raise DataError(f"{folder} is not CIFAR: it holds a file of over {MAX_FILE_BYTES:,} bytes.")
    return _read(edition, folder, {path.name: path.read_bytes() for path in present})


def _open_archive(path: Path) -> Dataset | None:
    """Read the archive in memory, and give up early on another one. Nothing is extracted."""
    wanted, files = {name for edition in EDITIONS for name in edition.files}, {}
    try:
        with tarfile.open(path) as archive:
            for member in takewhile(lambda m: m.size <= MAX_FILE_BYTES, islice(archive, 100)):
                name = member.name.rpartition("/")[2]
                if name in wanted and member.isfile() and (file := archive.extractfile(member)):
                    files[name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error) as error:
        if not files:  # If it is a shard, its own reader says what is wrong.
            return None
        raise DataError(f"{path} is damaged or incomplete. Download it again.") from error
    if edition := next((edition for edition in EDITIONS if edition.train[0] in files), None):
        return _read(edition, path, files)
    return None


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
    if path.suffix != ".bin":
        batch = _unpickle(path, data)
        return batch["data"], np.array(batch["labels"])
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
    if data and path.suffix != ".txt":
        names = _unpickle(path, data)["label_names"]
    else:
        names = data.decode(errors="replace").split()
    return (*names, *map(str, range(len(names), edition.classes)))


def _unpickle(path: Path, data: bytes) -> dict[str, Any]:
    """Only a file with one of the published checksums, which torchvision records, is opened."""
    from torchvision.datasets import CIFAR10, CIFAR100  # It takes seconds to import.

    checksum = hashlib.md5(data, usedforsecurity=False).hexdigest()
    if not any(
        [path.name, checksum] in kind.train_list + kind.test_list
        or (path.name, checksum) == (kind.meta["filename"], kind.meta["md5"])
        for kind in (CIFAR10, CIFAR100)
    ):
        raise DataError(
            f"{path} does not have CIFAR's published checksum, and a pickle can run code, so it "
            "is not opened. Download it again, or use the binary version."
        )
    contents = pickle.loads(data, encoding="latin1")
    return {key.removeprefix("fine_"): value for key, value in contents.items()}
