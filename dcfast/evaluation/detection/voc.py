"""PASCAL VOC's annotations, and average precision by its rules (Everingham et al., 2010)."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.ops import box_iou

from dcfast.errors import UserError
from dcfast.evaluation.detection.annotations import (
    Benchmark,
    Detections,
    Picture,
    image_path,
    learnable,
    scorable,
)
from dcfast_loaders import SUFFIXES, ImageFinder, read_lines

log = logging.getLogger(__name__)

CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
MAX_ANNOTATION_BYTES = 16 << 20


class ImageSet(NamedTuple):
    year: Path
    name: str

    def __str__(self) -> str:
        return f"{self.year.name} {self.name}"

    @property
    def listing(self) -> Path:
        return self.year / "ImageSets" / "Main" / f"{self.name}.txt"


def open_voc(root: Path) -> Benchmark:
    train_sets, test_set = _image_sets(root)
    numbers = {name: number for number, name in enumerate(CLASSES)}
    train = [picture for each in train_sets for picture in _read_set(each, numbers, grow=True)]
    if others := list(numbers)[len(CLASSES) :]:
        log.warning("%s has classes that VOC lacks, which are learnt too: %s.", root, others[:10])
    test = _read_set(test_set, numbers, grow=False)
    eleven_points = test_set.year.name == "VOC2007"
    record = {
        "trained_on": " and ".join(map(str, train_sets)),
        "scored_on": str(test_set),
        "metric": "VOC 2007, 11 points" if eleven_points else "VOC 2010 and later, all points",
    }
    return Benchmark(
        learnable(train_sets[0].listing, train),
        scorable(test_set.listing, test),
        list(numbers),
        partial(voc_scores, eleven_points=eleven_points),
        record,
    )


def _image_sets(root: Path) -> tuple[list[ImageSet], ImageSet]:
    places = (root, *root.glob("VOC20[01][27]"), *root.glob("VOCdevkit/VOC20[01][27]"))
    years = {place.name: place for place in places if (place / "Annotations").is_dir()}
    if not years:
        raise UserError(
            f"{root} is not PASCAL VOC. Set --data.root to the folder that holds "
            "VOCdevkit/VOC2012, with its Annotations, ImageSets and JPEGImages."
        )
    if "VOC2007" in years:
        train = [ImageSet(years[y], "trainval") for y in ("VOC2007", "VOC2012") if y in years]
        return train, ImageSet(years["VOC2007"], "test")
    year = years.get("VOC2012") or next(iter(years.values()))
    return [ImageSet(year, "train")], ImageSet(year, "val")


def _read_set(images: ImageSet, numbers: dict[str, int], *, grow: bool) -> list[Picture]:
    """With `grow`, a new class is added to `numbers`. Without it, one is an error."""
    if not images.listing.is_file():
        raise UserError(f"{images.listing} is missing, and {images} is needed.")
    find, pictures = ImageFinder(images.year / "JPEGImages"), {}
    for name in filter(None, map(str.strip, read_lines(images.listing))):
        # Some tools list each image's path, where VOC lists its name without the suffix.
        if name.lower().endswith(SUFFIXES):
            name = PureWindowsPath(name).stem
        path = images.year / "Annotations" / f"{name}.xml"
        try:
            pictures[name] = _read_picture(path, name, find, numbers, grow)
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise UserError(f"{path} is malformed: {error}.") from None
    return list(pictures.values())


def _read_picture(
    path: Path, stem: str, find: ImageFinder, numbers: dict[str, int], grow: bool
) -> Picture:
    if path.stat().st_size > MAX_ANNOTATION_BYTES:
        raise ValueError("it is larger than the limit of 16 MiB")
    annotation = ElementTree.parse(path).getroot()
    if annotation.tag != "annotation":
        raise ValueError("its outer element is not <annotation>")
    # <filename> goes stale when files are renamed, so the annotation's own name comes first.
    written = (annotation.findtext("filename") or "").strip()
    own = [f"{stem}.jpg", written if PureWindowsPath(written).stem == stem else "", stem]
    image = image_path(find, [*own, written])
    boxes, labels, difficult = [], [], []
    # Only direct children: a person's head and hands have boxes of their own further down.
    for thing in annotation.findall("object"):
        name = (thing.findtext("name") or "").strip()
        if not name:
            raise ValueError("an object has no name")
        if name not in numbers and not grow:
            raise ValueError(f"its class {name[:80]!r} is not among the training images' classes")
        left, top, right, bottom = (
            _number(thing, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")
        )
        if right < left or bottom < top:
            raise ValueError(f"a box of {name[:80]!r} ends before it starts")
        # VOC counts pixels from 1, and a box holds both its first and its last.
        boxes.append((left - 1, top - 1, right, bottom))
        labels.append(numbers.setdefault(name, len(numbers)))
        difficult.append(_number(thing, "difficult", "0") != 0)
    height, width = (int(_number(annotation, f"size/{side}", "0")) for side in ("height", "width"))
    return Picture(
        image,
        (height, width),
        np.array(boxes, np.float64).reshape(-1, 4),
        np.array(labels, np.int64),
        np.array(difficult, bool),
    )


def _number(element: ElementTree.Element, tag: str, default: str = "") -> float:
    text = (element.findtext(tag) or "").strip() or default
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{tag} is {repr(text[:80]) if text else 'missing'}, and must be a number")
    return number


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
