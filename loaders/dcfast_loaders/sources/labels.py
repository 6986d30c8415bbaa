"""Turn class names into numbers, so that labels follow names in every split."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dcfast_loaders.errors import DataError
from dcfast_loaders.split import Dataset, Split
from dcfast_loaders.stores import Store


@dataclass(frozen=True)
class Found:
    """One split as a source found it, with each image's class by name."""

    path: Path
    store: Store
    classes: Sequence[str] | None


def build_dataset(train: Found, val: Found | None, order: Sequence[str] | None = None) -> Dataset:
    """Number the classes in `order`, or else in the sorted order of the training split's."""
    if train.classes is None:
        unlabelled = Split(val.path, val.store) if val else None
        return Dataset(Split(train.path, train.store), unlabelled, ())
    classes = tuple(order or _sorted(set(train.classes)))
    return Dataset(_number(train, classes), _number(val, classes) if val else None, classes)


def keep_classes(dataset: Dataset, wanted: Sequence[str], source: Path) -> Dataset:
    """Keep the classes that the file `source` lists, numbered in the data set's own order."""
    if not dataset.classes:
        raise DataError(f"{source} lists classes, but {dataset.train.path} has no labels.")
    kept = sorted(set(_look_up(wanted, dataset.classes, source).values()))
    renumber = np.full(len(dataset.classes), -1)
    renumber[kept] = np.arange(len(kept))

    def narrow(split: Split) -> Split:
        labels = renumber[split.labels]
        return Split(split.path, split.store, labels).subset(np.flatnonzero(labels >= 0))

    val = narrow(dataset.val) if dataset.val else None
    return Dataset(narrow(dataset.train), val or None, tuple(dataset.classes[i] for i in kept))


def _sorted(names: set[str]) -> list[str]:
    """Sort as torchvision does, except that the classes 0 to n - 1 keep their own numbers."""
    numbers = [str(number) for number in range(len(names))]
    return numbers if names == set(numbers) else sorted(names)


def _number(found: Found, classes: Sequence[str]) -> Split:
    assert found.classes is not None
    numbers = _look_up(found.classes, classes, found.path)
    return Split(found.path, found.store, [numbers[name] for name in found.classes])


def _look_up(names: Sequence[str], classes: Sequence[str], source: Path) -> dict[str, int]:
    """Match exactly, or else regardless of letter case and Unicode form if one class fits."""
    exact = {name: number for number, name in enumerate(classes)}
    loose: dict[str, list[int]] = {}
    for name, number in exact.items():
        loose.setdefault(_fold(name), []).append(number)
    matches = {n: [exact[n]] if n in exact else loose.get(_fold(n), []) for n in set(names)}
    if unknown := sorted(name for name, numbers in matches.items() if len(numbers) != 1):
        more = f" and {len(unknown) - 5} more" if len(unknown) > 5 else ""
        raise DataError(
            f"{source} has classes that the training images lack: "
            f"{', '.join(map(repr, unknown[:5]))}{more}."
        )
    return {name: numbers[0] for name, numbers in matches.items()}


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
