"""Find the images under a folder, with a cache that notices changes."""

import json
import logging
import os
import time
from pathlib import Path
from typing import NamedTuple

from dcfast_loaders.images import dicom
from dcfast_loaders.images.decode import SUFFIXES, UNREADABLE_SUFFIXES, is_clutter, read_start
from dcfast_loaders.sources.files import report_left_out
from dcfast_loaders.sources.shard_files import SHARD_SUFFIXES, is_shard
from dcfast_loaders.sources.splits import qualifiers, side_of
from dcfast_loaders.system.errors import DataError
from dcfast_loaders.system.hashing import SETTLE_NS, cache_file, content_hash, write_cache

logger = logging.getLogger(__name__)

# Fewer files are listed faster than anyone notices.
MIN_CACHED_FILES = 1000
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt")

Entry = tuple[list[int] | None, list[str], list[str], list[str]]
"""A folder's stamp, its images, its folders, and its tables, shards and unread files."""


class Listing(NamedTuple):
    """Paths relative to `root`, in an order that depends on names alone."""

    root: Path
    images: dict[str, list[str]]
    """The images in each folder that has any, by its path with a final slash."""
    others: list[str]

    @property
    def tables(self) -> list[str]:
        return [name for name in self.others if name.lower().endswith(TABLE_SUFFIXES)]

    @property
    def shards(self) -> list[str]:
        return list(filter(is_shard, self.others))

    def require_images(self) -> dict[str, list[str]]:
        """The images, after naming those that are in a format that dcfast does not read."""
        root = self.root
        if unread := [name for name in self.others if name.lower().endswith(UNREADABLE_SUFFIXES)]:
            reason = "dcfast does not read their format. Convert them to TIFF, PNG or JPEG"
            if not self.images:
                raise DataError(f"{root} holds images such as {unread[0]}, but {reason}.")
            report_left_out(len(unread), root / unread[0], reason)
        if objects := list(filter(dicom.may_be_dicom, self.others)):
            logger.info(
                "Passed over DICOM files that hold no scan (%s in all), such as %s.",
                *(f"{len(objects):,}", root / objects[0]),
            )
        if not self.images:
            raise DataError(f"{root} holds no images.")
        return self.images


def list_folder(root: Path) -> Listing:
    real = root.resolve()
    # A listing holds only the kinds of file that the release that made it knew.
    suffixes = SUFFIXES, UNREADABLE_SUFFIXES, TABLE_SUFFIXES, SHARD_SUFFIXES, dicom.SUFFIXES
    kinds = repr((suffixes, dicom.NOT_SCANS)).encode()
    cache = cache_file("listings", real, f"-{content_hash(kinds).hex()[:8]}.json")
    known = _read_cache(cache)
    seen: dict[str, Entry] = {}
    # A link to a folder above itself would bring in the other splits, and then itself again.
    stack = [("", frozenset(_stamp(parent.stat())[:2] for parent in real.parents))]
    while stack:
        prefix, above = stack.pop()
        stamp = _stamp((root / prefix).stat())
        if stamp[:2] in above:
            continue
        entry = known.get(prefix)
        if entry is None or entry[0] != list(stamp[1:]):
            entry = _scan(root / prefix, stamp)
        seen[prefix] = entry
        stack += [(f"{prefix}{name}/", above | {stamp[:2]}) for name in reversed(entry[2])]
    images = {prefix: entry[1] for prefix, entry in seen.items() if entry[1]}
    if sum(map(len, images.values())) >= MIN_CACHED_FILES and seen != known:
        write_cache(cache, json.dumps(seen).encode())
    others = [prefix + name for prefix, entry in seen.items() for name in entry[3]]
    return Listing(root, images, others)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    # tar and rsync set the modification time back, but nothing can set the change time.
    return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _scan(folder: Path, stamp: tuple[int, ...]) -> Entry:
    trusted = time.time_ns() - stamp[-1] > SETTLE_NS
    files: list[str] = []
    folders: list[str] = []
    others: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_clutter(entry.name):
                continue
            name = entry.name.lower()
            if dicom.may_be_dicom(name) and Path(entry).is_file():
                start = read_start(entry.path)
                if dicom.is_no_scan(start):
                    others.append(entry.name)
                elif dicom.is_dicom(start) or name.endswith(SUFFIXES):
                    files.append(entry.name)
                # Filling a file that is still being copied does not change its folder's stamp.
                trusted &= bool(start) or time.time_ns() - entry.stat().st_ctime_ns > SETTLE_NS
            elif name.endswith(SUFFIXES):
                # A broken link stays in, to be named when it is read.
                is_folder = entry.is_dir(follow_symlinks=False)
                (folders if is_folder else files).append(entry.name)
            elif is_shard(entry.name) and not entry.is_dir():
                others.append(entry.name)
            elif entry.is_symlink() and not Path(entry).exists():
                if side_of(entry.name) and not qualifiers(entry.name):
                    entry.stat()  # A split on a disk that is not mounted is an error.
                logger.warning("%s is a broken link. It is left out.", entry.path)
                trusted = False
            elif entry.is_dir():
                folders.append(entry.name)
            elif name.endswith(UNREADABLE_SUFFIXES + TABLE_SUFFIXES):
                others.append(entry.name)
    return list(stamp[1:]) if trusted else None, sorted(files), sorted(folders), sorted(others)


def _read_cache(cache: Path) -> dict[str, Entry]:
    try:
        stored = json.loads(cache.read_bytes())
        return {key: (stamp, a, b, c) for key, (stamp, a, b, c) in stored.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
