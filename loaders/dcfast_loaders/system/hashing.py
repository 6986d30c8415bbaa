"""A hash of each image's bytes, cached for as long as its file does not change."""

import hashlib
import logging
import os
import time
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.system.cache import cache_file, write_cache
from dcfast_loaders.system.files import locked

logger = logging.getLogger(__name__)

HASH = np.dtype("V16")
Hashes = NDArray[np.void]
UNREADABLE = np.void(bytes(HASH.itemsize))
"""The hash of an image that cannot be read. It is never cached."""
UNCACHED = 0
"""The key of a file that is missing, or that may yet change without a new stamp."""
_ENTRY = np.dtype([("key", "<u8"), ("hash", HASH)])

# Some file systems stamp in steps of two seconds, so a file as fresh may change unnoticed.
SETTLE_NS = 2 * 10**9
# Reading and hashing both release the GIL, and a network disk needs several requests in flight.
THREADS = 8
IMAGES_PER_TASK = 64
PROGRESS_SECONDS = 5


def content_hash(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[: HASH.itemsize]


def as_hashes(hashes: Iterable[bytes]) -> Hashes:
    return np.frombuffer(bytearray().join(hashes), HASH)


def file_key(prefix: str, name: str) -> int:
    """Names one state of a file. Tools set the modification time back, but not the change time.

    The device's number is left out, since it differs between the nodes that mount one disk.
    """
    try:
        status = os.stat(prefix + name)  # noqa: PTH116 - a Path for each file doubles the time
    except OSError:
        return UNCACHED
    if time.time_ns() - status.st_ctime_ns <= SETTLE_NS:
        return UNCACHED
    state = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    # Some network file systems have no inode numbers, so the name counts too.
    text = b"%d %d %d %d %s" % (*state, os.fsencode(name))
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


def cached_hashes(place: Path, keys: NDArray[np.uint64], compute: Callable[[int], bytes]) -> Hashes:
    """A hash for each key: from the cache of `place`, or else `compute` of the key's position."""
    cache = cache_file("hashes", place, ".npz")
    hashes = np.zeros(len(keys), HASH)
    # One rank reads the images while the others wait. With no locks, each reads them itself.
    with locked(cache.with_suffix(".lock")):
        known = _read_cache(cache)
        places = known["key"].searchsorted(keys)
        found = places < len(known)
        found[found] = known["key"][places[found]] == keys[found]
        hashes[found] = known["hash"][places[found]]
        try:
            _compute(hashes, np.flatnonzero(~found).tolist(), compute, place)
        finally:  # So that a first pass that is interrupted goes on where it stopped.
            if (new := ~found & (keys != UNCACHED) & (hashes != UNREADABLE)).any():
                table = np.append(known, np.rec.fromarrays([keys[new], hashes[new]], _ENTRY))
                np.savez(content := BytesIO(), table=table[table["key"].argsort()])
                write_cache(cache, content.getvalue())
    return hashes


def _read_cache(cache: Path) -> NDArray[np.void]:
    """An archive has a checksum, so a damaged cache is never believed."""
    try:
        with zipfile.ZipFile(cache) as archive:
            return np.load(BytesIO(archive.read("table.npy")))
    except (OSError, KeyError, EOFError, zipfile.BadZipFile):
        return np.zeros(0, _ENTRY)


def _compute(
    hashes: Hashes, positions: list[int], compute: Callable[[int], bytes], place: Path
) -> None:
    def work(start: int) -> int:
        part = positions[start : start + IMAGES_PER_TASK]
        hashes[part] = as_hashes(map(compute, part))
        return start + len(part)

    spoke, pool = time.monotonic(), ThreadPoolExecutor(THREADS, "dcfast-hash")
    try:
        for done in pool.map(work, range(0, len(positions), IMAGES_PER_TASK)):
            if time.monotonic() - spoke >= PROGRESS_SECONDS:
                spoke = time.monotonic()
                logger.info(
                    "Fingerprinted %s of %s new images in %s. Each is read only once.",
                    *(f"{done:,}", f"{len(positions):,}", place),
                )
    finally:
        pool.shutdown(cancel_futures=True)
