"""The figures of a classification: accuracy with its interval, and how each class fared."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Any, Self

import torch
from torch import Tensor

from dcfast.runtime.world import World


@dataclass(frozen=True)
class Predictions:
    """What is kept of each image's scores, which for 1,000 classes rival its features in size."""

    labels: Tensor
    predicted: Tensor
    among_five: Tensor

    @classmethod
    def from_scores(cls, blocks: Iterable[tuple[Tensor, Tensor]], world: World) -> Self:
        """Every rank's predictions, from this rank's blocks of (scores by class, labels)."""
        rows = [torch.empty(0, 3, dtype=torch.int64)]
        for scores, labels in blocks:
            scores = scores.cpu()
            predicted = scores.argmax(1)
            # Ties count against the label, or classes with no vote at all would fill up the five.
            place = (scores >= scores.gather(1, labels[:, None])).sum(1)
            rows.append(torch.stack([labels, predicted, (predicted == labels) | (place <= 5)], 1))
        return cls(*world.all_gather_rows(torch.cat(rows)).unbind(1))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def top1(self) -> float:
        return 100 * int((self.predicted == self.labels).sum()) / len(self)


def classification_scores(predictions: Predictions, classes: Sequence[str]) -> dict[str, Any]:
    """In percent, but for the counts. Classes with no image among the scored have no recall."""
    images = len(predictions)
    scores: dict[str, Any] = {"top1": predictions.top1}
    if len(classes) > 5:
        scores["top5"] = 100 * int(predictions.among_five.sum()) / images
    scores |= {f"{name}_interval": interval(value, images) for name, value in scores.items()}

    # Sparse, because the whole matrix of 1,000 classes would be a million lines of JSON.
    counts = Counter(zip(predictions.labels.tolist(), predictions.predicted.tolist(), strict=True))
    confusion: dict[str, dict[str, int]] = {name: {} for name in classes}
    for (label, predicted), count in sorted(counts.items()):
        confusion[classes[label]][classes[predicted]] = count
    recall = {
        name: 100 * (row.get(name, 0) / sum(row.values())) for name, row in confusion.items() if row
    }
    return {
        **scores,
        "balanced_accuracy": fmean(recall.values()),
        "images": images,
        "recall": recall,
        "confusion": confusion,
    }


def interval(percent: float, images: int) -> list[float]:
    """Wilson's 95% interval of an accuracy. It covers the choice of images, and not the seed.

    SciPy has it too, but takes longer to import than a small evaluation does to run.
    """
    right, z = round(percent * images / 100), NormalDist().inv_cdf(0.975)
    centre = (right + z**2 / 2) / (images + z**2)
    reach = z * math.sqrt(right * (images - right) / images + z**2 / 4) / (images + z**2)
    return [
        100 * (centre - reach) if right else 0.0,
        100 * (centre + reach) if right < images else 100.0,
    ]
