"""Read any image of a shard by its offset, after one pass that is kept in the cache.

A plain tar file is read where it lies. Parquet and compressed tar files cannot be read at random,
so the same pass copies their images' bytes, end to end, to the cache.
"""

import functools
import json
import logging
import os
import shutil
import time
import uuid
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from io import BytesIO
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.dataset.stores import FileStore, Names, Rows
from dcfast_loaders.sources import webdataset
from dcfast_loaders.sources.columns import LABEL_TITLES, is_called, looks_like_splits
from dcfast_loaders.sources.samples import Column, Reading
from dcfast_loaders.sources.shard_files import (
    Location,
    ShardContents,
    is_columnar,
    require_fetched,
)
from dcfast_loaders.system.cache import cache_file, write_cache
from dcfast_loaders.system.errors import BadImageError, DataError
from dcfast_loaders.system.files import atomic_write, locked
from dcfast_loaders.system.hashing import (
    HASH,
    PROGRESS_SECONDS,
    UNCACHED,
    UNREADABLE,
    Hashes,
    content_hash,
    file_key,
)

logger = logging.getLogger(__name__)

LOCATION = np.dtype([("offset", "<i8"), ("size", "<i8"), ("hash", HASH)])
# Raise it when a reader would understand the same shard in another way.
INDEX_VERSION = 2
# A column with more values than this in one shard is kept only if it is known to be needed.
MOST_VALUES = 1000
ELSEWHERE = "Set DCFAST_CACHE to a folder that can be written and has room"


class ShardIndex(NamedTuple):
    shard: Path
    contents: ShardContents
    locations: NDArray[np.void]
    file: Path
    """What the offsets refer to: the shard, or the copy of its images."""
    stamp: tuple[int, int]
    """That file's size and modification time when the hashes were taken."""


class ShardStore(FileStore):
    """Each read opens its file, so workers share no position and no descriptors pile up."""

    holds_files = False

    def __init__(self, names: Names, indexes: Sequence[ShardIndex], rows: Rows) -> None:
        """`rows` chooses among the images of all the shards, end to end."""
        super().__init__(names)
        self._files = [(index.file.absolute(), index.stamp, index.shard) for index in indexes]
        self._locations = np.concatenate([index.locations for index in indexes])[rows]
        counts = [len(index.locations) for index in indexes]
        self._owners = np.repeat(np.arange(len(indexes), dtype=np.int32), counts)[rows]

    def encoded(self, row: int) -> bytes:
        offset, size, digest = self._locations[row].item()
        if size < 0:
            reason = "it is a link, a bare path or too large, so its bytes are not read"
            raise BadImageError(f"Cannot read {self.names[row]}: {reason}.")
        path, stamp, shard = self._files[self._owners[row]]
        try:
            with path.open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), size, offset)
                is_untouched = _stamp(os.fstat(file.fileno())) == stamp
            if is_untouched or content_hash(data) == digest:
                return data
            reason = "it has changed"
        except OSError as error:
            reason = str(error.strerror)
        # A whole shard is too much to replace with other images, as one bad image is.
        if path == shard.absolute():
            raise DataError(f"Cannot read {shard} any more: {reason}. Put it back, and run again.")
        raise DataError(
            f"Cannot read {path}, the copy of {shard}: {reason}. "
            "Delete it if it is there, and run the command again to make a new one."
        )

    def format_1_digest(self) -> bytes:
        return content_hash(self._locations["hash"].tobytes())

    def _hash(self, rows: Rows) -> Hashes:
        return self._locations["hash"][rows]


def reader_of(shard: Path) -> ModuleType:
    if is_columnar(shard):
        from dcfast_loaders.sources import parquet  # Only these users wait for pyarrow to load.

        return parquet
    return webdataset


def index_shards(shards: Sequence[Path], label_column: str | None = None) -> list[ShardIndex]:
    """Ranks that share a cache share the work, and a pass that is killed loses one shard's."""
    found = {shard: index for shard in shards if (index := _read_index(shard, label_column))}
    sizes = _copy_sizes([shard for shard in shards if shard not in found])
    if any(sizes.values()):
        _require_room(sizes)
    elif copied := [index for index in found.values() if index.file != index.shard]:
        logger.info(
            "Shards such as %s are read from a copy in %s (%s).",
            *(copied[0].shard, copied[0].file.parent, _bytes(sum(i.stamp[0] for i in copied))),
        )
    progress, keep = _Progress(len(shards), found), True
    for wait in (False, True):
        leftovers = _Leftovers()
        for shard in (shard for shard in sizes if shard not in found):
            lock = _cache(shard).with_suffix(".lock")
            with suppress(TimeoutError), locked(lock, wait=wait) as is_alone:
                index = _read_index(shard, label_column)
                if not index:
                    state = _state(shard)
                    index = _make_index(shard, sizes[shard], progress, leftovers, is_alone)
                    # A cache that takes no index is warned of only once.
                    if keep and state[0] != UNCACHED:
                        keep = write_cache(_cache(shard), _index_bytes(index, state, label_column))
                    columns = index.contents.columns
                    columns[:] = (
                        column if _is_needed(column, label_column) else Column(column.title, [])
                        for column in columns
                    )
                found[shard] = index
    return [found[shard] for shard in shards]


class _Progress:
    def __init__(self, total: int, done: dict[Path, ShardIndex]) -> None:
        self._total, self._done, self._spoke = total, done, time.monotonic()

    def __call__(self, shard: Path, images: int) -> None:
        if time.monotonic() - self._spoke >= PROGRESS_SECONDS:
            self._spoke = time.monotonic()
            logger.info(
                "Reading shard %s of %s, %s, at image %s. Each is read only once.",
                *(f"{len(self._done) + 1:,}", f"{self._total:,}", shard.name, f"{images:,}"),
            )


class _Leftovers:
    """What earlier passes left. Listing a folder again for each shard takes quadratic time."""

    def __init__(self) -> None:
        self._files = functools.cache(_files_by_shard)

    def remove(self, index: Path, suffix: str, but: Path | None = None) -> None:
        for file in self._files(index.parent).get(index.stem, ()):
            if file.suffix == suffix and file != but:
                file.unlink(missing_ok=True)


def _files_by_shard(folder: Path) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for file in folder.iterdir():
        files[file.name.lstrip(".").partition(".")[0]].append(file)
    return files


def _copy_sizes(shards: Sequence[Path]) -> dict[Path, int]:
    """Look at the ends of every shard first, so that a bad one is named before hours of work."""
    sizes, faults = {}, {}
    for shard in shards:
        try:
            require_fetched(shard)
            sizes[shard] = reader_of(shard).copy_size(shard)
        except DataError as error:
            faults[shard.name] = error
    if faults:
        first, *others = faults
        more = f" and {len(others) - 10:,} more" if len(others) > 10 else ""
        also = f" These shards cannot be read either: {', '.join(others[:10])}{more}."
        raise DataError(f"{faults[first]}{also if others else ''}") from faults[first]
    return sizes


def _require_room(sizes: dict[Path, int]) -> None:
    copied = [shard for shard, size in sizes.items() if size]
    folder, needed = _cache(copied[0]).parent, sum(sizes.values())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(folder).free
    except OSError as error:
        raise _cannot_copy(copied[0], error) from error
    # What a killed pass left will be replaced, and what another rank has written is done.
    files = _files_by_shard(folder)
    for file in (file for shard in copied for file in files.get(_cache(shard).stem, ())):
        with suppress(OSError):
            free += file.stat().st_size
    why = f"Shards such as {copied[0]} cannot be read at random, so their images are copied once"
    if needed > free:
        raise DataError(
            f"{why}. That needs {_bytes(needed)}, but {folder} has only {_bytes(free)} free. "
            f"{ELSEWHERE}."
        )
    logger.info(
        "%s, to %s (about %s). DCFAST_CACHE chooses the place. Delete it when no run needs it.",
        *(why, folder, _bytes(needed)),
    )


def _make_index(
    shard: Path, copy_size: int, progress: _Progress, leftovers: _Leftovers, is_alone: bool
) -> ShardIndex:
    cache, before, count = _cache(shard), _stamp(shard.stat()), 0
    whole = cache.with_suffix(f".{uuid.uuid4().hex}.partial")

    def locate(data: bytes | None, offset: int) -> Location:
        nonlocal count
        progress(shard, count := count + 1)
        if data is None:
            return 0, -1, UNREADABLE.tobytes()
        if copy:
            try:
                offset = copy.tell()
                copy.write(data)
            except OSError as error:
                raise _cannot_copy(shard, error) from error
        return offset, len(data), content_hash(data)

    try:
        with ExitStack() as stack:
            copy = None
            if copy_size:
                cache.parent.mkdir(parents=True, exist_ok=True)
                if is_alone:  # Then any draft is that of a process that was killed.
                    leftovers.remove(cache, ".partial")
                copy = stack.enter_context(atomic_write(whole))
            contents, found = reader_of(shard).read_shard(shard, locate)
            if _stamp(shard.stat()) != before:
                raise DataError(f"{shard} changed while it was read. Let its download finish.")
        locations, file = np.array(found, LOCATION), shard
        if copy:
            # Named by its contents, so that no run can read another version at its offsets.
            name = content_hash(locations.tobytes()).hex()
            file = whole.replace(cache.with_suffix(f".{name}.images"))
            leftovers.remove(cache, ".images", but=file)
        return ShardIndex(shard, contents, locations, file, _stamp(file.stat()))
    except OSError as error:
        if not copy_size:
            raise
        raise _cannot_copy(shard, error) from error


def _is_needed(column: Column, label_column: str | None) -> bool:
    """Ten million rows of captions and sizes would fill the memory."""
    is_labels = column.key in LABEL_TITLES or column.classes or is_called(column, label_column)
    return bool(is_labels) or looks_like_splits(column)


def _index_bytes(index: ShardIndex, state: list[object], label_column: str | None) -> bytes:
    """Other columns with few values are kept too, so that choosing one reads no shard again."""
    copy, columns = None if index.file == index.shard else index.file.name, []
    with zipfile.ZipFile(content := BytesIO(), "w") as archive:
        for place, column in enumerate(index.contents.columns):
            columns.append([column.title, column.classes, _is_needed(column, None)])
            if _is_needed(column, label_column) or len(column.distinct) <= MOST_VALUES:
                codes = {cell: code for code, cell in enumerate(column.distinct)}
                cells = [column.distinct, list(map(codes.__getitem__, column.cells))]
                archive.writestr(f"column-{place}.json", json.dumps(cells), zipfile.ZIP_DEFLATED)
        contents = index.contents._replace(columns=columns)  # type: ignore[arg-type]
        archive.writestr("about.json", json.dumps([state, copy, index.stamp, contents]))
        archive.writestr("locations", index.locations.tobytes())
    return content.getvalue()


def _read_index(shard: Path, label_column: str | None) -> ShardIndex | None:
    """An archive has a checksum, so a damaged index is never believed."""
    cache = _cache(shard)
    with (
        suppress(
            OSError, KeyError, EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error
        ),
        zipfile.ZipFile(cache) as archive,
    ):
        state, copy, (size, modified), contents = json.loads(archive.read("about.json"))
        file = cache.with_name(copy) if copy else shard
        if state != _state(shard) or file.stat().st_size != size:
            return None
        (names, stored, left_out), columns = contents, []
        for place, (title, classes, is_needed) in enumerate(stored):
            columns.append(column := Column(title, [], classes))
            if is_needed or is_called(column, label_column):
                values, codes = json.loads(archive.read(f"column-{place}.json"))
                column.cells = list(map(values.__getitem__, codes))
        locations = np.frombuffer(archive.read("locations"), LOCATION)
        contents = ShardContents(names, columns, left_out)
        return ShardIndex(shard, contents, locations, file, (size, modified))
    return None


def _cache(shard: Path) -> Path:
    """A folder for each folder of shards, so that one data set's copy can be deleted alone."""
    real = Path(os.path.realpath(shard))
    name = content_hash(os.fsencode(f"{real.name}/{shard.name}")).hex()
    return cache_file("shards", real.parent, "") / f"{name}.zip"


def _state(shard: Path) -> list[object]:
    """A tar's members are chosen by their suffixes, of which a later release may know more."""
    suffixes = () if is_columnar(shard) else Reading().suffixes
    return [file_key(f"{shard.parent}/", shard.name), INDEX_VERSION, *suffixes]


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _cannot_copy(shard: Path, error: OSError) -> DataError:
    return DataError(
        f"{shard} cannot be read at random, and its images cannot be copied to "
        f"{_cache(shard).parent}: {error.strerror}. {ELSEWHERE}."
    )


def _bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
