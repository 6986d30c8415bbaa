"""Average precision by PASCAL VOC's rules (Everingham et al., 2010)."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.ops import box_iou

from dcfast.evaluation.detection.annotations import Detections, Picture

IOU_THRESHOLDS = np.arange(50, 100, 5) / 100
HIT, MISS, IGNORED = 1, 0, -1


def voc_scores(
    pictures: Sequence[Picture], found: Sequence[Detections], *, eleven_points: bool
) -> dict[str, float]:
    """In percent. AP is the mean over IoU thresholds of 0.5 to 0.95, as detectron2 reports it."""
    verdicts = np.concatenate([_judge(*pair) for pair in zip(pictures, found, strict=True)])
    order = np.argsort(-np.concatenate([each.scores for each in found]), kind="stable")
    verdicts, labels = verdicts[order], np.concatenate([each.labels for each in found])[order]
    wanted = np.concatenate([picture.labels[~picture.ignored] for picture in pictures])
    # A class with nothing to find has no recall, so it has no part in the mean.
    by_class = [
        [_average_precision(column, count, eleven_points) for column in verdicts[labels == label].T]
        for label, count in zip(*np.unique(wanted, return_counts=True), strict=True)
    ]
    by_threshold = dict(zip(IOU_THRESHOLDS, 100 * np.mean(by_class, 0), strict=True))
    return {
        "ap": float(np.mean(list(by_threshold.values()))),
        "ap50": float(by_threshold[0.5]),
        "ap75": float(by_threshold[0.75]),
    }


def _judge(picture: Picture, found: Detections) -> NDArray[np.int64]:
    """A verdict on each detection at each threshold."""
    verdicts = np.full((len(found.boxes), len(IOU_THRESHOLDS)), MISS)
    if not len(picture.boxes):
        return verdicts
    ious = box_iou(torch.tensor(found.boxes).double(), torch.tensor(picture.boxes)).numpy()
    ious = np.where(found.labels[:, None] == picture.labels, ious, 0)
    taken = np.zeros((len(picture.boxes), len(IOU_THRESHOLDS)), bool)
    for row in np.argsort(-found.scores, kind="stable"):
        # Only the nearest object counts, even where it is taken and another is near enough.
        nearest = ious[row].argmax()
        near = ious[row, nearest] >= IOU_THRESHOLDS
        if picture.ignored[nearest]:
            verdicts[row, near] = IGNORED
        else:
            verdicts[row, near & ~taken[nearest]] = HIT
            taken[nearest] |= near
    return verdicts


def _average_precision(verdicts: NDArray[np.int64], objects: int, eleven_points: bool) -> float:
    hits = verdicts[verdicts != IGNORED] == HIT
    precision = hits.cumsum() / np.arange(1, len(hits) + 1)
    # For each count of objects, from 1: the best precision with at least that many found.
    best = np.zeros(objects)
    best[: hits.sum()] = np.maximum.accumulate(precision[::-1])[::-1][hits]
    if not eleven_points:
        return float(best.mean())
    needed = -(-np.arange(11) * objects // 10)
    return float(best[np.maximum(needed, 1) - 1].mean())
