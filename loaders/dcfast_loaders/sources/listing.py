"""Find the images under a folder, with a cache that notices changes."""

import json
import logging
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from dcfast_loaders.images import dicom
from dcfast_loaders.images.decode import UNREADABLE_SUFFIXES, is_clutter, read_start
from dcfast_loaders.sources.files import report_left_out
from dcfast_loaders.sources.samples import Reading
from dcfast_loaders.sources.shard_files import COLUMNAR_SUFFIXES, SHARD_SUFFIXES, is_shard
from dcfast_loaders.sources.words import SIDES, qualifiers, side_of
from dcfast_loaders.system.cache import cache_file, write_cache
from dcfast_loaders.system.errors import DataError
from dcfast_loaders.system.hashing import SETTLE_NS, content_hash

logger = logging.getLogger(__name__)

# Fewer files are listed faster than anyone notices.
MIN_CACHED_FILES = 1000
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".mat")
TABLE_SUFFIXES = (
    *(".csv", ".tsv", ".jsonl", ".json", ".txt", ".lst", ".list"),
    *COLUMNAR_SUFFIXES,
    *SPREADSHEET_SUFFIXES,
)

Entry = tuple[list[int] | None, list[str], list[str], list[str], list[str]]
"""A folder's stamp, its images, its folders, and its other files, and DICOM that is no scan."""


class Listing(NamedTuple):
    """Paths relative to `root`, in an order that depends on names alone."""

    root: Path
    images: dict[str, list[str]]
    """The images in each folder that has any, by its path with a final slash."""
    others: list[str]
    """Every other file, but for clutter."""
    no_scans: list[str]
    """The DICOM files that hold something else than an image."""

    @property
    def tables(self) -> list[str]:
        """By their suffix, or by a bare name such as `test`."""
        return [
            name
            for name in self.others
            if name.lower().endswith(TABLE_SUFFIXES) or name.rpartition("/")[2].lower() in SIDES
        ]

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
        if self.no_scans:
            logger.info(
                "Passed over DICOM files that hold no scan (%s in all), such as %s.",
                *(f"{len(self.no_scans):,}", root / self.no_scans[0]),
            )
        if not self.images:
            only = f", but only files such as {self.others[0]}" if self.others else ""
            raise DataError(f"{root} holds no images{only}.")
        return self.images

    def report_unused(self, used: Collection[str] = ()) -> None:
        """Count the other files, but for those with a path or a name in `used`."""
        unused = [
            name
            for name in self.others
            if not (name in used or name.lower().endswith(UNREADABLE_SUFFIXES))
            and name.rpartition("/")[2] not in used
        ]
        if unused:
            reason = "they are neither images nor tables of them"
            report_left_out(len(unused), self.root / unused[0], reason, logging.INFO, kind="file")


def list_folder(root: Path, suffixes: tuple[str, ...] = Reading().suffixes) -> Listing:
    """`suffixes` are those of the files that count as images."""
    real = root.resolve()
    kinds = repr((suffixes, SHARD_SUFFIXES, dicom.SUFFIXES, dicom.NOT_SCANS)).encode()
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
            entry = _scan(root / prefix, stamp, suffixes)
        seen[prefix] = entry
        stack += [(f"{prefix}{name}/", above | {stamp[:2]}) for name in reversed(entry[2])]
    images = {prefix: entry[1] for prefix, entry in seen.items() if entry[1]}
    if sum(map(len, images.values())) >= MIN_CACHED_FILES and seen != known:
        write_cache(cache, json.dumps(seen).encode())
    others = [prefix + name for prefix, entry in seen.items() for name in entry[3]]
    no_scans = [prefix + name for prefix, entry in seen.items() for name in entry[4]]
    return Listing(root, images, others, no_scans)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    # tar and rsync set the modification time back, but nothing can set the change time.
    return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _scan(folder: Path, stamp: tuple[int, ...], suffixes: tuple[str, ...]) -> Entry:
    trusted = time.time_ns() - stamp[-1] > SETTLE_NS
    files: list[str] = []
    folders: list[str] = []
    others: list[str] = []
    no_scans: list[str] = []
    reads_dicom = dicom.SUFFIXES[0] in suffixes
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_clutter(entry.name):
                continue
            name = entry.name.lower()
            if reads_dicom and dicom.may_be_dicom(name) and Path(entry).is_file():
                start = read_start(entry.path)
                if dicom.is_no_scan(start):
                    no_scans.append(entry.name)
                elif dicom.is_dicom(start) or name.endswith(suffixes):
                    files.append(entry.name)
                else:
                    others.append(entry.name)
                # Filling a file that is still being copied does not change its folder's stamp.
                trusted &= bool(start) or time.time_ns() - entry.stat().st_ctime_ns > SETTLE_NS
            elif name.endswith(suffixes):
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
            else:
                others.append(entry.name)
    kept = list(stamp[1:]) if trusted else None
    return kept, sorted(files), sorted(folders), sorted(others), sorted(no_scans)


def _read_cache(cache: Path) -> dict[str, Entry]:
    try:
        stored = json.loads(cache.read_bytes())
        return {key: (stamp, a, b, c, d) for key, (stamp, a, b, c, d) in stored.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
