"""What a few evenly spaced images say about a split. Each question is put to it only once."""

from weakref import WeakKeyDictionary

from dcfast_loaders.dataset.split import Split
from dcfast_loaders.images.reduction import Reduction

_extents: WeakKeyDictionary[Split, list[tuple[int, int]]] = WeakKeyDictionary()
_plain: WeakKeyDictionary[Split, bool] = WeakKeyDictionary()


def extents(split: Split) -> list[tuple[int, int]]:
    if split not in _extents:
        _extents[split] = list(split.probe(split.store.extent))
    return _extents[split]


def mostly_large(split: Split, reduction: Reduction) -> bool:
    return _mostly([reduction.factor(*extent) > 1 for extent in extents(split)])


def mostly_plain_jpegs(split: Split) -> bool:
    if split not in _plain:
        _plain[split] = _mostly([bool(jpeg) for jpeg in split.probe(split.store.plain_jpeg)])
    return _plain[split]


def _mostly(answers: list[bool]) -> bool:
    return 2 * sum(answers) > len(answers)
