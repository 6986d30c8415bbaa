"""Turn class names into numbers, so that labels follow names in every split."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dcfast_loaders.errors import DataError
from dcfast_loaders.split import Dataset, Split
from dcfast_loaders.stores import Store

logger = logging.getLogger(__name__)

TRAIN_NAMES = ("train", "training")
# In order of preference.
VAL_NAMES = ("val", "valid", "validation", "test", "testing")


@dataclass(frozen=True)
class Found:
    """One split as a source found it, with each image's class by name."""

    path: Path
    store: Store
    classes: Sequence[str] | None


class ClassIndex:
    """Finds a class by name, and by any letter case or Unicode form that fits only one."""

    def __init__(self, classes: Sequence[str]) -> None:
        spellings = Counter(map(_fold, classes))
        self._exact = {name: number for number, name in enumerate(classes)}
        self._loose = {_fold(n): i for n, i in self._exact.items() if spellings[_fold(n)] == 1}
        self.lookalikes = [name for name in classes if spellings[_fold(name)] > 1]

    def __contains__(self, name: str) -> bool:
        return name in self._exact or _fold(name) in self._loose

    def numbers(self, names: Sequence[str], source: Path) -> list[int]:
        if unknown := sorted(name for name in set(names) if name not in self):
            more = f" and {len(unknown) - 5} more" if len(unknown) > 5 else ""
            raise DataError(
                f"{source} has classes that the training images lack: "
                f"{', '.join(repr(name[:80]) for name in unknown[:5])}{more}."
            )
        return [self._exact[n] if n in self._exact else self._loose[_fold(n)] for n in names]


def build_dataset(train: Found, held_out: Iterable[Found]) -> Dataset:
    """Number the classes, and validate on the first held-out split that has labels."""
    classes = _sorted(set(train.classes or ()))
    val = None
    for candidate in held_out:
        if candidate.classes or len(classes) < 2:
            val = candidate
            break
        logger.warning("%s has held-out images without labels. They are not used.", candidate.path)
    # A folder or an id for each image is no labelling, unless another split shares the names.
    if len(classes) < 2 or (len(classes) == len(train.store.names) and val is None):
        unlabelled = Split(val.path, val.store) if val else None
        return Dataset(Split(train.path, train.store), unlabelled, ())
    index = ClassIndex(classes)
    if index.lookalikes:
        logger.warning("%s: %s count as different classes.", train.path, index.lookalikes[:4])

    def number(found: Found) -> Split:
        return Split(found.path, found.store, index.numbers(found.classes or (), found.path))

    return Dataset(number(train), number(val) if val else None, tuple(classes))


def _sorted(names: set[str]) -> list[str]:
    """Sort as torchvision does, except that the classes 0 to n - 1 keep their own numbers."""
    numbers = [str(number) for number in range(len(names))]
    return numbers if names == set(numbers) else sorted(names)


def _fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
