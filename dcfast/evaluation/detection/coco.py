"""COCO's instance annotations, masks and scores. All that needs pycocotools is in this file."""

import codecs
import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, NotRequired

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12.

from dcfast.errors import UserError
from dcfast.evaluation.detection.annotations import (
    Benchmark,
    Detections,
    Picture,
    image_path,
    learnable,
    scorable,
)
from dcfast_loaders import ImageFinder

MAX_SIDE = 65_535
# pycocotools walks each edge of a polygon pixel by pixel, in memory.
Coordinate = Annotated[float, Field(ge=-MAX_SIDE, le=MAX_SIDE)]
Length = Annotated[float, Field(ge=0, le=MAX_SIDE)]
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class _Image(TypedDict):
    id: int
    file_name: str
    height: Side
    width: Side


class _Category(TypedDict):
    id: int
    name: str


class _RunLengths(TypedDict):
    size: tuple[Side, Side]
    counts: str | list[Annotated[int, Field(ge=0)]]


class _Object(TypedDict):
    image_id: int
    category_id: int
    bbox: tuple[Coordinate, Coordinate, Length, Length]
    segmentation: list[list[Coordinate]] | _RunLengths
    iscrowd: NotRequired[bool]


class _Instances(TypedDict):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Object]


def open_coco(root: Path) -> Benchmark:
    listings = [root / "annotations" / f"instances_{name}2017.json" for name in ("train", "val")]
    if missing := [path for path in listings if not path.is_file()]:
        raise UserError(
            f"{missing[0]} is missing. Set --data.root to the folder that holds COCO's "
            "annotations, train2017 and val2017."
        )
    files = [_read(path) for path in listings]
    classes = list(dict.fromkeys(category["name"] for category in files[0]["categories"]))
    train, test = (
        _pictures(path, instances, root / folder, classes)
        for path, instances, folder in zip(listings, files, ("train2017", "val2017"), strict=True)
    )
    if bare := next((p for p in test if not all(p.masks or ())), None):
        raise UserError(f"{listings[1]} is malformed: an object in {bare.path.name} has no mask.")
    # A crowd is no object to learn from, and a few of COCO's outlines enclose nothing.
    train = [p.only(~p.ignored & np.array([bool(m) for m in p.masks or ()], bool)) for p in train]
    record = {"trained_on": "COCO train2017", "scored_on": "COCO val2017", "metric": "pycocotools"}
    return Benchmark(
        learnable(listings[0], train), scorable(listings[1], test), classes, coco_scores, record
    )


def _read(path: Path) -> _Instances:
    try:
        text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        return TypeAdapter(_Instances).validate_json(text)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = ".".join(map(str, fault["loc"][:3]))
        where = f" at {place}" if place else ""
        raise UserError(f"{path} is malformed{where}. {fault['msg']}.") from None


def _pictures(path: Path, instances: _Instances, folder: Path, classes: list[str]) -> list[Picture]:
    """Labels follow the categories' names, whatever numbers each file gives them."""
    numbers = {name: number for number, name in enumerate(classes)}
    labels = {c["id"]: numbers[c["name"]] for c in instances["categories"] if c["name"] in numbers}
    images = {image["id"]: image for image in instances["images"]}
    if len(images) < len(instances["images"]):
        raise UserError(f"{path} is malformed: two of its images have the same id.")
    objects: dict[int, list[_Object]] = {number: [] for number in images}
    for position, thing in enumerate(instances["annotations"]):
        try:
            if thing["image_id"] not in images:
                raise ValueError(f"There is no image with the id {thing['image_id']}")
            if thing["category_id"] not in labels:
                raise ValueError(
                    f"Category {thing['category_id']} is not one of the training set's"
                )
            thing["segmentation"] = _checked_mask(thing["segmentation"], images[thing["image_id"]])
        except ValueError as error:
            raise UserError(f"{path} is malformed at annotations.{position}. {error}.") from None
        objects[thing["image_id"]].append(thing)
    if instances["annotations"] and all(thing.get("iscrowd") for thing in instances["annotations"]):
        raise UserError(
            f"Every object in {path} has iscrowd set to 1, and a crowd is neither learnt nor "
            "scored. Some tools set it for every run-length mask: set iscrowd to 0 on each object."
        )
    find = ImageFinder(folder)
    return [_picture(find, images[number], objects[number], labels) for number in sorted(images)]


def _checked_mask(mask: Any, image: _Image) -> Any:
    if isinstance(mask, list):
        if any(len(polygon) % 2 for polygon in mask):
            raise ValueError("A polygon has an odd number of coordinates")
        return [polygon for polygon in mask if len(polygon) >= 6]
    height, width = image["height"], image["width"]
    fills = isinstance(mask["counts"], str) or sum(mask["counts"]) == height * width
    if mask["size"] != (height, width) or not fills:
        raise ValueError("The mask is not of its image's size")
    return mask


def _picture(
    find: ImageFinder, image: _Image, things: list[_Object], labels: dict[int, int]
) -> Picture:
    boxes = np.array([thing["bbox"] for thing in things], np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return Picture(
        image_path(find, [image["file_name"]]),
        (image["height"], image["width"]),
        boxes,
        np.array([labels[thing["category_id"]] for thing in things], np.int64),
        np.array([thing.get("iscrowd", False) for thing in things], bool),
        [thing["segmentation"] for thing in things],
    )


def require_pycocotools() -> None:
    try:
        import pycocotools.mask  # noqa: F401
    except ImportError:
        raise UserError(
            "COCO needs the `detection` extra. Install it with: pip install pycocotools"
        ) from None


def decode_masks(picture: Picture) -> NDArray[np.uint8]:
    """(objects, height, width)."""
    from pycocotools import mask as masks

    encoded = []
    for mask in picture.masks or ():
        if isinstance(mask, list):
            mask = masks.merge(masks.frPyObjects(mask, *picture.extent))
        elif isinstance(mask["counts"], list):
            mask = masks.frPyObjects(mask, *picture.extent)
        encoded.append(mask)
    try:
        return np.ascontiguousarray(masks.decode(encoded).transpose(2, 0, 1))
    except ValueError as error:
        raise UserError(f"A mask of {picture.path} is malformed ({error}).") from None


def encode_masks(bitmaps: NDArray[Any]) -> list[Any]:
    from pycocotools import mask as masks

    return [masks.encode(np.asfortranarray(bitmap, np.uint8)) for bitmap in bitmaps]


def coco_scores(pictures: Sequence[Picture], found: Sequence[Detections]) -> dict[str, float]:
    """Box and mask AP, in percent."""
    from pycocotools.cocoeval import COCOeval

    truth, guesses = [], []
    for number, (picture, seen) in enumerate(zip(pictures, found, strict=True)):
        truth += _rows(number, picture, "iscrowd", picture.ignored)
        guesses += _rows(number, seen, "score", seen.scores)
    scores = {}
    with redirect_stdout(io.StringIO()):  # pycocotools prints as it goes.
        for name, kind in (("box", "bbox"), ("mask", "segm")):
            judge = COCOeval(_index(pictures, truth), _index(pictures, guesses), kind)
            judge.evaluate()
            judge.accumulate()
            judge.summarize()
            for figure, value in zip(("ap", "ap50", "ap75"), judge.stats, strict=False):
                scores[f"{name}_{figure}"] = 100 * float(value)
    return scores


def _rows(
    image: int, objects: Picture | Detections, key: str, values: NDArray
) -> list[dict[str, Any]]:
    columns = objects.boxes.tolist(), objects.labels.tolist(), objects.masks or (), values.tolist()
    return [
        {
            "image_id": image,
            "category_id": label,
            "bbox": [left, top, right - left, bottom - top],
            # The area only sorts objects into sizes, and no score by size is reported.
            "area": (right - left) * (bottom - top),
            "segmentation": mask,
            key: value,
        }
        for (left, top, right, bottom), label, mask, value in zip(*columns, strict=True)
    ]


def _index(pictures: Sequence[Picture], rows: list[dict[str, Any]]) -> Any:
    from pycocotools.coco import COCO

    index = COCO()
    index.dataset = {
        "images": [
            {"id": number, "height": picture.extent[0], "width": picture.extent[1]}
            for number, picture in enumerate(pictures)
        ],
        "categories": [{"id": label} for label in {row["category_id"] for row in rows}],
        # pycocotools miscounts objects whose id is 0 or is repeated, so the file's are not used.
        "annotations": [{**row, "id": number} for number, row in enumerate(rows, start=1)],
    }
    index.createIndex()
    return index
