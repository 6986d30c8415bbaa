"""The one folder for whatever can be made again: listings, hashes, shards, teachers' features."""

import hashlib
import logging
import os
from pathlib import Path

import platformdirs

from dcfast_loaders.system.files import atomic_write

logger = logging.getLogger(__name__)

CACHE_VERSION = 2


def cache_folder() -> Path:
    """`DCFAST_CACHE`, or else the user's cache."""
    return Path(os.environ.get("DCFAST_CACHE") or platformdirs.user_cache_dir("dcfast"))


def cache_file(kind: str, place: Path, suffix: str) -> Path:
    """Where to keep what is known about a folder. The data's own disk may be read-only."""
    name = hashlib.sha256(os.fsencode(os.path.realpath(place))).hexdigest()[:32]
    return cache_folder() / kind / f"v{CACHE_VERSION}-{name}{suffix}"


def write_cache(cache: Path, content: bytes) -> bool:
    """Return whether it was written. Work goes on without a cache, so a failure is a warning."""
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(cache, shared=True) as file:
            file.write(content)
    except OSError as error:
        logger.warning(
            "The %s are not cached (%s). Set DCFAST_CACHE to a folder that can be written.",
            cache.relative_to(cache_folder()).parts[0],
            error,
        )
        return False
    return True
