"""Masks and scores through pycocotools. All that needs the `detection` extra is in this file."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcfast.errors import UserError
from dcfast.evaluation.detection.annotations import Detections, Picture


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
