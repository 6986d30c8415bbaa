"""Find the images under a folder, with a cache that notices changes."""

import json
import logging
import os
import time
from pathlib import Path

from dcfast_loaders.decode import SUFFIXES, UNREADABLE_SUFFIXES, is_clutter
from dcfast_loaders.errors import DataError
from dcfast_loaders.hashing import SETTLE_NS, cache_file, write_cache
from dcfast_loaders.sources.files import report_left_out
from dcfast_loaders.sources.splits import qualifiers, side_of

logger = logging.getLogger(__name__)

# Fewer files are listed faster than anyone notices.
MIN_CACHED_FILES = 1000
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt")

Entry = tuple[list[int] | None, list[str], list[str], list[str]]
"""A folder's stamp, its images, its folders, and its tables and images in other formats."""


def list_images(root: Path) -> list[str]:
    """Return the images' paths relative to `root`, in an order that depends on names alone."""
    return [folder + name for folder, names in list_folder(root)[0].items() for name in names]


def list_folder(root: Path) -> tuple[dict[str, list[str]], list[str]]:
    """The images in each folder that has any, by its path with a final slash; and the tables."""
    real = root.resolve()
    cache = cache_file("listings", real, ".2.json")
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
    if unread := [name for name in others if name.lower().endswith(UNREADABLE_SUFFIXES)]:
        reason = "dcfast does not read their format. Convert them to JPEG or PNG"
        if not images:
            raise DataError(f"{root} holds images such as {unread[0]}, but {reason}.")
        report_left_out(len(unread), root / unread[0], reason)
    if not images:
        raise DataError(f"{root} holds no images.")
    return images, [name for name in others if name.lower().endswith(TABLE_SUFFIXES)]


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
            if entry.name.lower().endswith(SUFFIXES):
                # A broken link stays in, to be named when it is read.
                is_folder = entry.is_dir(follow_symlinks=False)
                (folders if is_folder else files).append(entry.name)
            elif entry.is_symlink() and not Path(entry).exists():
                if side_of(entry.name) and not qualifiers(entry.name):
                    entry.stat()  # A split on a disk that is not mounted is an error.
                logger.warning("%s is a broken link. It is left out.", entry.path)
                trusted = False
            elif entry.is_dir():
                folders.append(entry.name)
            elif entry.name.lower().endswith(UNREADABLE_SUFFIXES + TABLE_SUFFIXES):
                others.append(entry.name)
    return list(stamp[1:]) if trusted else None, sorted(files), sorted(folders), sorted(others)


def _read_cache(cache: Path) -> dict[str, Entry]:
    try:
        stored = json.loads(cache.read_bytes())
        return {key: (stamp, a, b, c) for key, (stamp, a, b, c) in stored.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
