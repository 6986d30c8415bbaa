"""What a few evenly spaced images say about a split."""

from dcfast_loaders.dataset.split import Split
from dcfast_loaders.images.reduction import Reduction


def extents(split: Split) -> list[tuple[int, int]]:
    return split.probed_extents


def mostly_large(split: Split, reduction: Reduction) -> bool:
    return _mostly([reduction.factor(*extent) > 1 for extent in extents(split)])


def mostly_plain_jpegs(split: Split) -> bool:
    return _mostly(split.probed_jpegs)


def _mostly(answers: list[bool]) -> bool:
    return 2 * sum(answers) > len(answers)
