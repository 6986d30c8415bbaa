"""Class names: their numbers, and a list of those to keep, as ImageNet-100 is of ImageNet."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.sources.files import read_lines
from dcfast_loaders.system.errors import DataError

TITLE = re.compile(r"(class|label|wnid|synset|category|name)(es|s)?([ _]?(id|name))?", re.I)
SYNSET = re.compile(r"n\d{8}")


class ClassIndex:
    """Finds a class by name, and by any letter case or Unicode form that fits only one."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = tuple(classes)
        spellings = Counter(map(_fold, classes))
        self._exact = {"": -1} | {name: number for number, name in enumerate(classes)}
        self._loose = {_fold(n): i for i, n in enumerate(classes) if spellings[_fold(n)] == 1}

    def __contains__(self, name: str) -> bool:
        return name in self._exact or _fold(name) in self._loose

    def add_names(self, numbers: dict[str, int]) -> None:
        """Let some classes answer to a further name."""
        self._exact |= numbers

    def numbers(self, names: Sequence[str], source: Path) -> NDArray[np.int64]:
        """An empty name is no label, and gets -1."""
        distinct = set(names)
        if unknown := sorted(name for name in distinct if name not in self):
            more = f" and {len(unknown) - 5} more" if len(unknown) > 5 else ""
            raise DataError(
                f"{source} has classes that the training images lack: "
                f"{', '.join(repr(name[:80]) for name in unknown[:5])}{more}."
            )
        known = {n: self._exact[n] if n in self._exact else self._loose[_fold(n)] for n in distinct}
        return np.fromiter(map(known.__getitem__, names), np.int64, len(names))


def class_order(names: set[str], source: Path, as_text: bool = False) -> list[str]:
    """Names are sorted as torchvision sorts them, and numbers by their value.

    With `as_text`, only the numbers 0 to n - 1 are, which is the order that earlier runs know.
    """
    first: dict[str, str] = {}
    for name in sorted(names):
        # Single letters differ by their case in sets of handwriting.
        if len(name) > 1 and (twin := first.setdefault(_fold(name), name)) != name:
            raise DataError(
                f"{source} has the classes {twin!r} and {name!r}. Spell them alike if they are one "
                "class, and rename one if they are two."
            )
    is_counted = names == set(map(str, range(len(names))))
    if is_counted or (not as_text and all(map(str.isdecimal, names))):
        return sorted(names, key=lambda name: (len(name.lstrip("0")), name.lstrip("0"), name))
    return sorted(names)


def keep_classes(dataset: Dataset, path: Path) -> Dataset:
    """The classes kept are numbered in the data set's own order. Images with no label stay."""
    index = ClassIndex(dataset.classes)
    lines = read_lines(path)
    if SYNSET.search("".join(lines)) and not any(map(SYNSET.fullmatch, dataset.classes)):
        index.add_names(_synset_numbers(dataset.classes))
    if not (wanted := _listed_classes(path, lines, index)):
        raise DataError(f"{path} lists no classes. Give one class name a line.")
    if dataset.train.labels is None:
        raise DataError(f"{path} lists classes, but {dataset.train.path} has no labels.")
    kept = np.unique(index.numbers(wanted, path))
    renumber = np.full(len(dataset.classes) + 1, -1)
    renumber[kept] = np.arange(len(kept))

    def narrow(split: Split) -> Split:
        assert split.labels is not None
        chosen = np.isin(split.labels, [-1, *kept])
        return Split(split.path, split.store, renumber[split.labels[chosen]], split.rows[chosen])

    val = narrow(dataset.val) if dataset.val else None
    return Dataset(narrow(dataset.train), val or None, tuple(dataset.classes[i] for i in kept))


def imagenet_synsets() -> dict[str, str]:
    """ImageNet's thousand synsets in their usual order, each with its words."""
    from timm.data import ImageNetInfo  # It takes seconds to import.

    return ImageNetInfo().label_descriptions(as_dict=True)  # type: ignore[return-value]


def _synset_numbers(classes: Sequence[str]) -> dict[str, int]:
    """The hub's ImageNet names a class "tench, Tinca tinca", where its folder is n01440764."""
    synsets = imagenet_synsets()
    # Two classes are called crane, and each edition tells them apart in its own way.
    in_order = (
        name.startswith(text) for name, text in zip(classes, synsets.values(), strict=False)
    )
    if len(classes) == len(synsets) and sum(in_order) >= 0.99 * len(synsets):
        return {synset: number for number, synset in enumerate(synsets)}
    counts, numbers = Counter(synsets.values()), {name: n for n, name in enumerate(classes)}
    return {
        s: numbers[text] for s, text in synsets.items() if text in numbers and counts[text] == 1
    }


def _listed_classes(path: Path, lines: list[str], index: ClassIndex) -> list[str]:
    """A list is nothing but classes, or a table with one column of them."""
    rows = [row for line in lines if (row := _cells(line, index))]
    top = list(takewhile(lambda row: not any(cell in index for cell in row), rows))
    titles = next((row for row in reversed(top) if any(map(TITLE.fullmatch, row))), [])
    rows = rows[rows.index(titles) + 1 :] if titles else rows
    cells = [cell for row in rows for cell in row]
    # Beside classes that are numbers, a count or a position would pass for one more.
    several = any(len({c for c in row if c in index and not c.isdigit()}) > 1 for row in rows)
    if len(cells) == len(rows) or (not titles and (several or len(rows) == 1)):
        return cells
    columns = [[row[min(c, len(row) - 1)] for row in rows] for c in range(max(map(len, rows)))]
    columns = [c for c, t in zip(columns, titles, strict=False) if TITLE.fullmatch(t)] or columns
    if len({frozenset(c) for c in columns if all(name in index for name in c)}) > 1:
        raise DataError(f"{path} has several columns that could be classes. Keep only one.")
    return max(columns, key=lambda column: sum(name in index for name in column))


def _cells(line: str, index: ClassIndex) -> list[str]:
    line = line.strip().strip(",;").strip()
    if line and line.strip('"') in index:
        return [line.strip('"')]
    if line.startswith(("#", "sep=", "```")):
        return []
    if all(word in index for word in line.split()):
        return line.split()
    # ImageNet's own list has a description after each synset.
    if synset := re.match(r"(n\d{8}) +(?!n\d{8})\w", line):
        return [synset[1]]
    return [cell for part in re.split(r"[,;\t|]", line) if (cell := part.strip().strip('"'))]


def _fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
