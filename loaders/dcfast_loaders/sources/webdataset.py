"""WebDataset shards: tar files in which 1.jpg, 1.cls and 1.json are one sample."""

import bz2
import gzip
import json
import lzma
import os
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Self

from dcfast_loaders.images.decode import ARRAY_SUFFIXES, MAX_FILE_BYTES, SUFFIXES, is_clutter
from dcfast_loaders.sources.classes import SYNSET
from dcfast_loaders.sources.samples import cell_text, columns_of
from dcfast_loaders.sources.shard_files import (
    Locate,
    Location,
    ShardContents,
    ShardName,
    damaged,
    shard_stem,
    sibling,
)
from dcfast_loaders.sources.words import MASK_WORDS, words
from dcfast_loaders.system.errors import DataError

LABEL_SUFFIXES = (".cls", ".class", ".label")
# tar pads its end with zeros, but a longer run is the room that a stopped download had reserved.
MAX_PADDING_BYTES = 2**20
# Beside that many images in folders, WebDataset would have put some label or caption.
PROBED_IMAGES = 100
NO_END = "it lacks the end mark of a tar file"
MASKS = "they are masks, or second versions of a sample's image"
NO_IMAGE = "they are in no image format that dcfast reads"
UNUSED = "they are neither images nor labels"
TABLES = "a table is read only beside the shards. Put it there; data.label_column names its labels"

Sample = tuple[str, int]
"""A member's name without its suffix, and how often that member came before in the shard."""


def _open_zstd(path: Path) -> Any:
    import pyarrow as pa

    return pa.input_stream(path.open("rb"), compression="zstd")


DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
}


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or broken header for the end, which would lose the rest unseen."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from error


def copy_size(path: Path) -> int:
    """0 for a plain tar, which needs no copy. Images hardly compress, so a copy is as large."""
    if _decompressor(path):
        return path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - tarfile.BLOCKSIZE))
        if file.read() != bytes(tarfile.BLOCKSIZE):
            raise damaged(path, NO_END)
    return 0


def read_shard(path: Path, locate: Locate) -> tuple[ShardContents, list[Location]]:
    """A sample's members need not be neighbours, since tar does not sort a folder's files."""
    images: dict[Sample, tuple[str, Location]] = {}
    notes: dict[Sample, dict[str, object]] = defaultdict(dict)
    left_out: dict[str, list[str]] = {MASKS: [], UNUSED: []}
    others: dict[str, str] = {}
    repeats = Counter[str]()
    for name, offset, read in _members(path):
        sample, lower = (name.rpartition(".")[0] or name, repeats[name]), name.lower()
        repeats[name] += 1
        if lower.endswith(ARRAY_SUFFIXES):  # It yields to any picture, and so is sorted out later.
            images[name, sample[1]] = name, locate(read(), offset)
        elif not lower.endswith(SUFFIXES):
            others.setdefault(_key(name), name)
            if lower.endswith(LABEL_SUFFIXES):
                notes[sample]["label"] = (read() or b"").decode(errors="replace").strip()
            elif lower.endswith(".json"):
                notes[sample] = _from_json(read(), path / name) | notes[sample]
            else:
                left_out[UNUSED].append(name)
        elif _is_mask(name) or (sample in images and lower.endswith(".png")):
            left_out[MASKS].append(name)
        else:
            # Beside 1.jpg, 1.png is a mask or a depth map.
            left_out[MASKS] += [images[sample][0]] if sample in images else []
            images[sample] = name, locate(read(), offset)
            if len(images) == PROBED_IMAGES:
                _require_samples(path, images, others)
    _require_samples(path, images, others)
    keys = {_key(name) for name, _ in images.values()}
    for name in (name for key, name in others.items() if key not in keys):
        is_table = name.lower().endswith((".csv", ".tsv", ".jsonl", ".parquet"))
        left_out.setdefault(TABLES if is_table else NO_IMAGE, []).append(name)
    left_out[UNUSED] = [name for name in left_out[UNUSED] if _key(name) in keys]
    # ImageNet's own training archive unpacks to a tar for each class.
    default = {"label": stem} if SYNSET.fullmatch(stem := shard_stem(path)) else {}
    records = (
        default | (notes.get((name.rpartition(".")[0], n)) or notes.get((_key(name), n), {}))
        for (_, n), (name, _) in images.items()
    )
    counts = {reason: (len(names), names[0]) for reason, names in left_out.items() if names}
    found = ShardContents([name for name, _ in images.values()], columns_of(records), counts)
    return found, [location for _, location in images.values()]


def _members(path: Path) -> Iterator[tuple[str, int, Callable[[], bytes | None]]]:
    """Each file's name and offset, and what reads it. That gives None for a link."""

    def read() -> bytes | None:
        if not member.isreg() or member.issparse() or member.size > MAX_FILE_BYTES:  # type: ignore[union-attr]
            return None
        try:
            return archive.extractfile(member).read()  # type: ignore[arg-type, union-attr]
        except faults as error:
            raise damaged(path, error) from error

    faults = (tarfile.TarError, EOFError, OSError, ValueError, zlib.error, lzma.LZMAError)
    decompress = _decompressor(path)
    with decompress(path) if decompress else path.open("rb") as file:
        try:
            mode: Any = "r|" if decompress else "r:"
            with tarfile.open(None, mode, file, tarinfo=_StrictHeader) as archive:
                while member := archive.next():
                    name = member.name.removeprefix("./")
                    if not member.isdir() and not any(map(is_clutter, name.split("/"))):
                        yield name, member.offset_data, read
                _require_end(path, archive.fileobj)  # type: ignore[arg-type]
        except faults as error:
            raise damaged(path, error) from error


def _require_end(path: Path, rest: IO[bytes]) -> None:
    """Reading to the end also makes a decompressor compare its checksum."""
    padding = rest.read(MAX_PADDING_BYTES + 1)
    if len(padding) > MAX_PADDING_BYTES or padding.strip(b"\0"):
        raise damaged(path, "it goes on after a run of zeros that ends a tar file")


def _decompressor(path: Path) -> Callable[[Path], Any] | None:
    """The contents decide, since browsers and writers compress or unpack without renaming."""
    with path.open("rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
    if start[257:262] == b"ustar":
        return None
    return next(
        (opener for magic, opener in DECOMPRESSORS.items() if start.startswith(magic)), None
    )


def _require_samples(
    path: Path, images: dict[Sample, tuple[str, Location]], others: dict[str, str]
) -> None:
    """An archive of a folder has its classes, masks and tables in a layout of its own."""
    names = [name for name, _ in images.values()]
    _, digits, total = ShardName.of(path)
    neighbours = (sibling(path, int(digits) + step) for step in (-1, 1) if digits)
    is_counted = total or digits.startswith("0") or any(map(Path.exists, neighbours))
    in_folders = any("/" in name for name in names)
    keys = Counter(map(_key, names))
    has_notes = any(key in others or count > 1 for key, count in keys.items())
    if not is_counted and in_folders and not has_notes:
        raise DataError(
            f"{path} is an archive of a folder, and no WebDataset shard. "
            "Unpack it, and name the folder."
        )


def _key(name: str) -> str:
    """WebDataset's key ends at the first dot, so 1.left.jpg shares the label in 1.cls."""
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.partition(".")[0]


def _is_mask(name: str) -> bool:
    return not {*MASK_WORDS, "depth"}.isdisjoint(words(name[len(_key(name)) :]))


def _from_json(data: bytes | None, name: Path) -> dict[str, object]:
    try:
        record = json.loads(data or b"{}")
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} is not valid JSON ({error}). Write the shard again.") from error
    fields = record.items() if isinstance(record, dict) else ()
    # What no cell can hold, such as a list of boxes, is not kept until the end of the shard.
    return {title: ... if cell_text(value) is None else value for title, value in fields}
