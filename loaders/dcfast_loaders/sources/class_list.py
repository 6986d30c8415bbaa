"""Narrow a data set to the classes that a file lists, as ImageNet-100 narrows ImageNet."""

import re
from pathlib import Path

import numpy as np

from dcfast_loaders.errors import DataError
from dcfast_loaders.sources.labels import ClassIndex
from dcfast_loaders.sources.text import read_lines
from dcfast_loaders.split import Dataset, Split

TITLE = re.compile(r"(class|label|wnid|synset|category|name)(es|s)?([ _]?(id|name))?|sep=", re.I)


def keep_classes(dataset: Dataset, path: Path) -> Dataset:
    """The classes kept are numbered in the data set's own order, whatever the list's."""
    index = ClassIndex(dataset.classes)
    wanted = [name for line in read_lines(path) for name in _names(line, index)]
    if not wanted:
        raise DataError(f"{path} lists no classes. Give one class name a line.")
    if not dataset.classes:
        raise DataError(f"{path} lists classes, but {dataset.train.path} has no labels.")
    kept = sorted(set(index.numbers(wanted, path)))
    renumber = np.full(len(dataset.classes), -1)
    renumber[kept] = np.arange(len(kept))

    def narrow(split: Split) -> Split:
        labels = renumber[split.labels]
        return Split(split.path, split.store, labels).subset(np.flatnonzero(labels >= 0))

    val = narrow(dataset.val) if dataset.val else None
    return Dataset(narrow(dataset.train), val or None, tuple(dataset.classes[i] for i in kept))


def _names(line: str, index: ClassIndex) -> list[str]:
    """The classes on one line. A line that is not understood is returned whole, to be refused."""
    line = line.strip().strip(",;").strip()
    if line.strip('"') in index:
        return [line.strip('"')]
    cells = [cell for part in re.split(r"[,;\t|]", line) if (cell := part.strip().strip('"'))]
    if not cells or cells[0].startswith("#"):
        return []
    for names in (cells, line.split()):
        if all(name in index for name in names):
            return names
    # A class beside its description, as in ImageNet's own list of synsets.
    known = [name for name in (*cells, *re.findall(r"^n\d{8}\b", line)) if name in index]
    return known[:1] or ([] if any(map(TITLE.fullmatch, cells)) else [line])
