"""What the names of shards say: their format, their split, and whether any is missing."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from dcfast_loaders.sources.classes import SYNSET
from dcfast_loaders.sources.splits import TRAIN, qualifiers, side_of
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
SHARD_SUFFIXES = PARQUET_SUFFIXES + TAR_SUFFIXES
# Older uploads to the Hugging Face hub end in a hash: train-00000-of-00002-3f2a9c.
_NUMBERED = re.compile(r"(.*?)(\d+)(?:[-_]of[-_](\d+)(?:-\w+)?)?")

Location = tuple[int, int, bytes]
"""An image's offset, size and hash. The size is -1 if the shard does not hold its bytes."""
Locate = Callable[[bytes | None, int], Location]
"""Takes an image's bytes and their offset in the shard, and copies them if that is needed."""


class ShardContents(NamedTuple):
    """The images of one shard. An empty name, label or split is one that it does not give."""

    names: list[str]
    labels: list[str]
    splits: list[str]
    classes: list[str]
    """The names of the labels' numbers, if the shard has them."""
    left_out: dict[str, list[str]]
    """Members that are no samples, by the reason."""
    label_warning: str = ""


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


def is_parquet(path: Path) -> bool:
    return path.name.lower().endswith(PARQUET_SUFFIXES)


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
    """A shard's split is in its own name, or else in the name of a folder below `root`."""
    found: dict[str, dict[tuple[Path, frozenset[str]], list[Path]]] = {}
    for shard in shards:
        side, folder, more = _side(root, shard)
        found.setdefault(side, defaultdict(list))[folder, more].append(shard)
    if TRAIN in found and "" in found:
        strays = [shard for group in found.pop("").values() for shard in group]
        report_unread(strays, "their names give no split, as those beside them do")
    sides = {}
    for side, groups in found.items():
        if len(folders := sorted({folder for folder, _ in groups})) > 1:
            raise DataError(
                f"{root} has several sets of {side} shards, such as those in {folders[0]} and "
                f"{folders[1]}. Name the folder of one."
            )
        # As among folders, train_extra is no part of train.
        extra = {key for key in groups if any(other < key[1] for _, other in groups)}
        if extra:
            report_unread(
                sorted(s for k in extra for s in groups[k]), f"they are not {side} itself"
            )
        sides[side or TRAIN] = sorted(
            (shard for key in groups.keys() - extra for shard in groups[key]), key=shard_order
        )
    return sides


def shard_order(path: Path) -> tuple[Path, str, int, str]:
    name = ShardName.of(path)
    return path.parent, name.series, int(name.digits or -1), path.name


def report_unread(shards: Sequence[Path], reason: str, level: int = logging.WARNING) -> None:
    count = "1 shard" if len(shards) == 1 else f"{len(shards):,} shards"
    logger.log(level, "Left out %s, such as %s, because %s.", count, shards[0], reason)


def _side(root: Path, shard: Path) -> tuple[str, Path, frozenset[str]]:
    """The side, the folder where it is named, and what else that name says."""
    names, top = [(shard.parent, ShardName.of(shard).series)], root.absolute()
    names += [(up.parent, up.name) for up in shard.absolute().parents if top in up.parents]
    found = [
        (side, folder, qualifiers(name))
        for folder, name in names
        # The split follows the data set's name, which may hold such a word too.
        if (side := next(filter(None, map(side_of, reversed(name.split("-")))), None))
    ]
    # The hub calls any lone split train, so a folder that holds it out outranks that.
    found.sort(key=lambda each: each[0] == TRAIN)
    return found[0] if found else ("", root, frozenset())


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
    except (ValueError, TypeError, AttributeError) as error:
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
    for key, numbered in own.items():
        example = next(iter(numbered.values()))
        name, first, last = ShardName.of(example), min(numbered), max(numbered)
        others = {n for (f, _), ns in present.items() if f == key[0] and ns != numbered for n in ns}
        if key in promised:
            expected: Sequence[int] = sorted(promised[key])
        elif name.total is not None:
            expected = range(start := int(first > 0 and last == name.total), start + name.total)
        elif first > 1 and name.digits[0] != "0":
            continue  # Years, dates or ids, and no count.
        else:
            # A series may count from 1, or go on from where the other splits' numbers end.
            goes_on = first > 1 and first - 1 in others and first not in others
            after_train = others == {0} and side_of(name.series) != TRAIN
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
