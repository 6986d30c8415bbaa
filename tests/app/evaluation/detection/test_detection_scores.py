import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dcfast.evaluation.detection.annotations import Detections, Picture
from dcfast.evaluation.detection.coco import decode_masks, encode_masks, open_coco
from dcfast.evaluation.detection.voc import open_voc, voc_scores
from support.objects import write_coco, write_scenes

NOTHING = Detections(np.zeros((0, 4)), np.zeros(0, np.int64), np.zeros(0), [])


@pytest.fixture(scope="module", params=["generated", "real"])
def scenes(request, tmp_path_factory):
    if request.param == "real":
        return request.getfixturevalue("real_data")
    return write_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="module")
def voc(scenes):
    return open_voc(scenes / "voc")


@pytest.fixture(scope="module")
def coco(scenes):
    return open_coco(scenes / "coco")


def truth(picture, shift=0.0):
    """The objects to be found, each moved right by a share of its own width."""
    wanted = picture.only(~picture.ignored)
    boxes = wanted.boxes + shift * np.outer(wanted.boxes[:, 2] - wanted.boxes[:, 0], [1, 0, 1, 0])
    masks = encode_masks(decode_masks(wanted)) if wanted.masks else []
    return Detections(boxes, wanted.labels, np.linspace(1, 0.5, len(boxes)), masks)


def test_ground_truth_scores_100_on_voc(voc):
    pictures = voc.test.items
    assert len(pictures) == 30
    assert any(picture.ignored.any() for picture in pictures)
    for eleven_points in (False, True):
        scores = voc_scores(pictures, list(map(truth, pictures)), eleven_points=eleven_points)
        assert scores == {"ap": 100, "ap50": 100, "ap75": 100}


def test_ground_truth_scores_100_on_coco(coco):
    pictures = coco.test.items
    assert len(pictures) == 25
    assert sum(not len(picture.boxes) for picture in pictures) == 2
    scores = coco.score(pictures, list(map(truth, pictures)))
    assert list(scores.values()) == pytest.approx([100] * 6)


def apart(picture):
    """One object of each class, so that no moved box can land on a neighbour."""
    first = np.zeros(len(picture.labels), bool)
    first[np.unique(picture.labels, return_index=True)[1]] = True
    return picture.only(first)


# A box moved by s of its width overlaps itself by (1 - s) / (1 + s). For 0.1 that is 0.818, which
# passes 7 of the 10 thresholds, for 0.2 it is 0.667 and 4, and for 0.4 it is 0.429 and none.
@pytest.mark.parametrize(
    ("shift", "expected"), [(0.1, [70, 100, 100]), (0.2, [40, 100, 0]), (0.4, [0] * 3)]
)
def test_shifted_boxes_score_what_arithmetic_says(voc, coco, shift, expected):
    for benchmark in (voc, coco):
        pictures = [apart(picture) for picture in benchmark.test.items]
        scores = benchmark.score(pictures, [truth(picture, shift) for picture in pictures])
        assert list(scores.values())[:3] == pytest.approx(expected)


def test_finding_nothing_scores_0(voc, coco):
    for benchmark in (voc, coco):
        scores = benchmark.score(benchmark.test.items, [NOTHING] * len(benchmark.test))
        assert set(scores.values()) == {0}


def squares(*lefts):
    return np.array([[left, 0, left + 10, 10] for left in lefts], float).reshape(-1, 4)


def picture_of(lefts, ignored):
    return Picture(
        Path(), (0, 0), squares(*lefts), np.zeros(len(lefts), int), np.array(ignored, bool)
    )


def test_vocs_rules_on_a_case_worked_by_hand():
    pictures = [picture_of([0, 20, 40, 60], [False, False, True, False]), picture_of([], [])]
    # By score: a hit, the difficult object, a repeat, a box in the empty image, and a hit.
    found = [
        Detections(squares(20, 0, 40, 0), np.zeros(4, int), np.array([0.5, 0.9, 0.8, 0.7])),
        Detections(squares(0), np.zeros(1, int), np.array([0.6])),
    ]
    # Precision is 1 up to a recall of 1/3, 2/4 up to 2/3, and 0 beyond.
    assert voc_scores(pictures, found, eleven_points=False)["ap50"] == pytest.approx(100 * 1.5 / 3)
    assert voc_scores(pictures, found, eleven_points=True)["ap50"] == pytest.approx(100 * 5.5 / 11)
    found[0].scores[0] = 0.65
    assert voc_scores(pictures, found, eleven_points=False)["ap50"] == pytest.approx(100 * 5 / 9)
    assert voc_scores(pictures, found, eleven_points=True)["ap50"] == pytest.approx(100 * 6 / 11)


def test_a_box_in_a_crowd_is_ignored_and_one_in_an_empty_image_is_wrong(tmp_path):
    benchmark = open_coco(write_coco(tmp_path))
    pictures = benchmark.test.items
    found = list(map(truth, pictures))
    stray = replace(found[0], scores=np.array([2.0]))
    for place, expected in ((3, 100), (4, 75)):
        scores = benchmark.score(pictures, [*found[:place], stray, *found[place + 1 :]])
        assert (scores["box_ap"], scores["mask_ap"]) == pytest.approx((expected, expected))


def test_coco_scores_equal_pycocotools_on_the_original_file(coco, scenes):
    path = scenes / "coco" / "annotations" / "instances_val2017.json"
    original = json.loads(path.read_text())
    ids = {category["name"]: category["id"] for category in original["categories"]}
    images = {image["file_name"]: image["id"] for image in original["images"]}
    random, found, rows = np.random.RandomState(0), [], []
    for picture in coco.test.items:
        if not len(picture.boxes):
            found.append(NOTHING)
            continue
        boxes = picture.boxes + random.uniform(0, 3, picture.boxes.shape) * [-1, -1, 1, 1]
        masks = encode_masks(np.roll(decode_masks(picture), 2, axis=2))
        found.append(Detections(boxes, picture.labels, random.rand(len(boxes)), masks))
        for box, label, score, mask in zip(
            boxes, picture.labels, found[-1].scores, masks, strict=True
        ):
            place = {"image_id": images[picture.path.name], "category_id": ids[coco.classes[label]]}
            bbox = [*box[:2], *(box[2:] - box[:2])]
            rows.append({**place, "bbox": bbox, "score": score, "segmentation": mask})
    scores = coco.score(coco.test.items, found)
    for name, kind in (("box", "bbox"), ("mask", "segm")):
        index = COCO(path)
        judge = COCOeval(index, index.loadRes(rows), kind)
        judge.evaluate(), judge.accumulate(), judge.summarize()
        assert 20 < scores[f"{name}_ap"] < 95
        ours = [scores[f"{name}_{figure}"] for figure in ("ap", "ap50", "ap75")]
        assert ours == pytest.approx(100 * judge.stats[:3])
