"""What the names of shards say: their format, their split, and whether any is missing."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from dcfast_loaders.sources.classes import SYNSET
from dcfast_loaders.sources.files import report_left_out
from dcfast_loaders.sources.layout import OUTSIDE, sides_of, split_folders
from dcfast_loaders.sources.samples import Column, Folder
from dcfast_loaders.sources.words import TRAIN, side_of
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

COLUMNAR_SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".feather")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
SHARD_SUFFIXES = COLUMNAR_SUFFIXES + TAR_SUFFIXES
# Older uploads to the Hugging Face hub end in a hash: train-00000-of-00002-3f2a9c.
_NUMBERED = re.compile(r"(.*?)(\d+)(?:[-_]of[-_](\d+)(?:-\w+)?)?")

Location = tuple[int, int, bytes]
"""An image's offset, size and hash. The size is -1 if the shard does not hold its bytes."""
Locate = Callable[[bytes | None, int], Location]
"""Takes an image's bytes and their offset in the shard, and copies them if that is needed."""


class ShardContents(NamedTuple):
    """The images of one shard."""

    names: list[str]
    """Each one's own path, which is empty where the shard does not give it."""
    columns: list[Column]
    left_out: dict[str, tuple[int, str]]
    """By the reason, how many members are no samples, and the first of them."""


class ShardName(NamedTuple):
    """train-00002-of-00294.parquet is the series `train-`, the digits 00002 and the total 294."""

    series: str
    digits: str
    total: int | None

    @classmethod
    def of(cls, path: Path) -> "ShardName":
        stem = shard_stem(path)
        if SYNSET.fullmatch(stem) or not (match := _NUMBERED.fullmatch(stem)):
            return cls(stem, "", None)
        return cls(match[1], match[2], int(match[3]) if match[3] else None)


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def is_columnar(path: Path) -> bool:
    return path.name.lower().endswith(COLUMNAR_SUFFIXES)


def shard_stem(path: Path) -> str:
    suffix = next((s for s in SHARD_SUFFIXES if path.name.lower().endswith(s)), "")
    return path.name[: len(path.name) - len(suffix)]


def sibling(path: Path, number: int) -> Path:
    """The shard of the same series that has this number."""
    series, digits, _ = ShardName.of(path)
    return path.with_name(f"{series}{number:0{len(digits)}}{path.name[len(series + digits) :]}")


def damaged(path: Path, detail: object) -> DataError:
    detail = " ".join(str(detail).split()).rstrip(".")
    return DataError(f"{path} is damaged or incomplete ({detail:.200}). Download or copy it again.")


def require_fetched(path: Path) -> None:
    """A clone without Git LFS holds pointers, and a hub cache may hold links to nothing."""
    if not path.is_file():
        state = "is a broken link" if path.is_symlink() else "is missing, or is not a file"
        raise DataError(f"{path} {state}. Download or copy it again.")
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise DataError(
                f"{path} is a Git LFS pointer, whose data was never fetched. "
                "Run `git lfs pull` in its folder."
            )


def shards_by_side(root: Path, shards: Sequence[Path]) -> dict[str, list[Path]]:
    """A shard's name is read as one more folder below `root`. One with no split is under ""."""
    folders = {shard: _as_folder(root, shard) for shard in shards}
    distinct = dict.fromkeys(folders.values())
    places: dict[str | None, dict[Folder, None]] = defaultdict(dict)
    for folder in distinct:
        for depth in [depth for depth, name in enumerate(folder) if side_of(name)][:1]:
            places[side_of(folder[depth])][folder[:depth]] = None
    for side, parents in places.items():
        if len(parents) > 1:
            first, second = (root.joinpath(*parent) for parent in sorted(parents)[:2])
            raise DataError(
                f"{root} has several sets of {side} shards, such as those in {first} and "
                f"{second}. Name the folder of one."
            )
    splits = split_folders(root, distinct, may_be_classes=False)
    if TRAIN in splits.values():
        sides = sides_of(root, distinct, splits)
    else:  # Nothing is set aside for training, so whatever is not held out is for that.
        sides = {folder: _own_side(folder) for folder in distinct}
    found = defaultdict(list)
    for shard in sorted(shards, key=shard_order):
        found[sides[folders[shard]]].append(shard)
    for _, series in groupby(found.pop(OUTSIDE, ()), _key):
        report_unread(list(series), "they are no part of the splits beside them")
    return dict(found)


def _as_folder(root: Path, shard: Path) -> Folder:
    """The split follows the data set's name, which may hold such a word too."""
    pieces = ShardName.of(shard).series.strip("-_. ").split("-")
    earlier = [place for place, piece in enumerate(pieces) if side_of(piece)][:-1]
    series = "-".join(piece for place, piece in enumerate(pieces) if place not in earlier)
    return *shard.absolute().parent.relative_to(root.absolute()).parts, series, ""


def _own_side(folder: Folder) -> str:
    """The hub calls any lone split train, so a folder that holds it out outranks that."""
    return min(filter(None, map(side_of, folder)), key=TRAIN.__eq__, default="")


def shard_order(path: Path) -> tuple[Path, str, int, str]:
    name = ShardName.of(path)
    return path.parent, name.series, int(name.digits or -1), path.name


def report_unread(shards: Sequence[Path], reason: str, level: int = logging.WARNING) -> None:
    report_left_out(len(shards), shards[0], reason, level, kind="shard")


def promised_lengths(root: Path) -> dict[Path, int]:
    """Each shard that timm's _info.json lists, with its number of samples."""
    if not (path := root / "_info.json").is_file():
        return {}
    try:
        return {
            root / name: int(length)
            for split in json.loads(path.read_bytes()).get("splits", {}).values()
            if "filenames" in split and "shard_lengths" in split
            for name, length in zip(split["filenames"], split["shard_lengths"], strict=True)
        }
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(path, error) from error


def require_whole_series(shards: Sequence[Path], beside: Sequence[Path]) -> None:
    """Name what is missing from the numbered series of `shards`, which are among `beside`."""
    own, present = _series(shards), _series(beside)
    for shard in shards:
        if (digits := ShardName.of(shard).digits) and shard != (
            twin := own[_key(shard)][int(digits)]
        ):
            raise DataError(f"{shard} and {twin} are two versions of one shard. Keep only one.")
    promised = _series([s for folder in {f for f, _ in own} for s in promised_lengths(folder)])
    # How many different series in each folder have each number.
    taken = Counter(
        (folder, number)
        for folder, numbers in {(f, frozenset(each)) for (f, _), each in present.items()}
        for number in numbers
    )
    kinds = Counter(folder for folder, _ in taken)
    for key, numbered in own.items():
        example = next(iter(numbered.values()))
        name, first, last = ShardName.of(example), min(numbered), max(numbered)
        others = {n for n in (0, first - 1, first) if taken[key[0], n] > (n in numbered)}
        if key in promised:
            expected: Sequence[int] = sorted(promised[key])
        elif name.total is not None:
            expected = range(start := int(first > 0 and last == name.total), start + name.total)
        elif first > 1 and name.digits[0] != "0":
            continue  # Years, dates or ids, and no count.
        else:
            # A series may count from 1, or go on from where the other splits' numbers end.
            goes_on = first > 1 and first - 1 in others and first not in others
            only_zero = 0 in others and kinds[key[0]] == len(numbered) + 1 and first not in others
            after_train = only_zero and side_of(name.series) != TRAIN
            from_one = first == 1 and (0 not in others or after_train)
            expected = range(first if goes_on or from_one else 0, last + 1)
            if from_one:
                logger.warning("The series of %s has no shard 0. It is read from 1.", example)
        if (missing := next((n for n in expected if n not in numbered), None)) is not None:
            more = len(expected) - sum(n in expected for n in numbered) - 1
            also = f", with {more:,} more of its series" if more else ""
            raise DataError(
                f"{sibling(example, missing)} is missing{also}. "
                "Download it, or give a text file that lists the shards to use, one a line."
            )


def _series(shards: Sequence[Path]) -> dict[tuple[Path, str], dict[int, Path]]:
    found: dict[tuple[Path, str], dict[int, Path]] = {}
    for shard in shards:
        if digits := ShardName.of(shard).digits:
            found.setdefault(_key(shard), {})[int(digits)] = shard
    return found


def _key(shard: Path) -> tuple[Path, str]:
    return shard.parent, ShardName.of(shard).series
