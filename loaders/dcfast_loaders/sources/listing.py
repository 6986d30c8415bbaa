"""Find the images under a folder, with a cache that notices changes."""

import json
import logging
import os
import time
from pathlib import Path

from dcfast_loaders.decode import SUFFIXES
from dcfast_loaders.errors import DataError
from dcfast_loaders.hashing import SETTLE_NS, cache_file, write_cache

logger = logging.getLogger(__name__)

# Fewer files are listed faster than anyone notices.
MIN_CACHED_FILES = 1000
CLUTTER = {
    *("__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information"),
    *("lost+found", "__pycache__"),
}
UNREADABLE_SUFFIXES = (".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw", ".dcm")

Entry = tuple[list[int] | None, list[str], list[str]]
"""A folder's stamp, its image files and its folders."""


def is_clutter(name: str) -> bool:
    """Whether an operating system or an editor left this behind."""
    return name.startswith((".", "~$")) or name.lower() in CLUTTER


def subfolders(folder: Path) -> list[Path]:
    """Broken links count, so that a split on a disk that is not mounted is missed aloud."""
    with os.scandir(folder) as entries:
        return sorted(
            folder / entry.name
            for entry in entries
            if (entry.is_dir(follow_symlinks=False) or _may_link_to_folder(entry))
            and not is_clutter(entry.name)
        )


def list_images(root: Path) -> list[str]:
    """Return the images' paths relative to `root`, in an order that depends on names alone."""
    real = root.resolve()
    cache = cache_file("listings", real, ".json")
    known = _read_cache(cache)
    seen: dict[str, Entry] = {}
    names: list[str] = []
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
        names += [prefix + name for name in entry[1]]
        stack += [(f"{prefix}{name}/", above | {stamp[:2]}) for name in reversed(entry[2])]
    if len(names) >= MIN_CACHED_FILES and seen != known:
        write_cache(cache, json.dumps(seen).encode())
    return _readable(names, root)


def _may_link_to_folder(entry: os.DirEntry) -> bool:
    is_image = entry.name.lower().endswith(SUFFIXES)
    return entry.is_symlink() and not is_image and not Path(entry).is_file()


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    # tar and rsync set the modification time back, but nothing can set the change time.
    return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _scan(folder: Path, stamp: tuple[int, ...]) -> Entry:
    trusted = time.time_ns() - stamp[-1] > SETTLE_NS
    files: list[str] = []
    folders: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_clutter(entry.name):
                continue
            if entry.name.lower().endswith(SUFFIXES + UNREADABLE_SUFFIXES):
                # A broken link stays in, to be named when it is read.
                is_folder = entry.is_dir(follow_symlinks=False)
                (folders if is_folder else files).append(entry.name)
            elif entry.is_symlink() and not Path(entry).exists():
                logger.warning("%s is a broken link. It is left out.", entry.path)
                trusted = False
            elif entry.is_dir():
                folders.append(entry.name)
    return list(stamp[1:]) if trusted else None, sorted(files), sorted(folders)


def _readable(names: list[str], root: Path) -> list[str]:
    readable = [name for name in names if not name.lower().endswith(UNREADABLE_SUFFIXES)]
    if len(readable) < len(names):
        example = next(name for name in names if name.lower().endswith(UNREADABLE_SUFFIXES))
        message = (
            f"{len(names) - len(readable):,} images, such as {root / example}, are in a format "
            "that dcfast does not read. Convert them to JPEG or PNG."
        )
        if not readable:
            raise DataError(message)
        logger.warning(message)
    return readable


def _read_cache(cache: Path) -> dict[str, Entry]:
    try:
        stored = json.loads(cache.read_bytes())
        return {key: (stamp, files, folders) for key, (stamp, files, folders) in stored.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
