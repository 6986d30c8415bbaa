"""The figures of a classification: accuracy with its interval, and how each class fared."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy.stats import binomtest
from sklearn.metrics import recall_score
from sklearn.metrics.cluster import contingency_matrix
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

    labels, predicted = predictions.labels.numpy(), predictions.predicted.numpy()
    rows, columns = np.unique(labels), np.unique(predicted)
    with warnings.catch_warnings():
        # scikit-learn suspects a regression where most classes have one image.
        warnings.filterwarnings("ignore", "The number of unique classes")
        recall = 100 * recall_score(labels, predicted, labels=rows, average=None)
    # Sparse, because the whole matrix of 1,000 classes would be a million lines of JSON.
    counts = contingency_matrix(labels, predicted, sparse=True).tocoo()
    confusion: dict[str, dict[str, int]] = {name: {} for name in classes}
    for row, column, count in zip(counts.row, counts.col, counts.data.tolist(), strict=True):
        confusion[classes[rows[row]]][classes[columns[column]]] = count
    return {
        **scores,
        "balanced_accuracy": float(recall.mean()),
        "images": images,
        "recall": {classes[row]: each for row, each in zip(rows, recall.tolist(), strict=True)},
        "confusion": confusion,
    }


def interval(percent: float, images: int) -> list[float]:
    """Wilson's 95% interval of an accuracy. It covers the choice of images, and not the seed."""
    found = binomtest(round(percent * images / 100), images).proportion_ci(method="wilson")
    return [100 * float(found.low), 100 * float(found.high)]
