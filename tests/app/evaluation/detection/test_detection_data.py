import json
import re
import sys

import numpy as np
import pytest
from PIL import Image

from dcfast.config.parts import Feeding
from dcfast.errors import UserError
from dcfast.evaluation.detection.coco import open_coco
from dcfast.evaluation.detection.protocol import TrainingBatches, open_benchmark
from dcfast.evaluation.detection.voc import open_voc
from dcfast.runtime.world import World
from support.objects import box_of, write_coco, write_voc
from support.runs import tiny_config


@pytest.mark.parametrize("inner", ["", "VOCdevkit", "VOCdevkit/VOC2012"])
def test_voc2012_alone_trains_on_train_and_scores_val(inner, tmp_path):
    voc = open_voc(write_voc(tmp_path) / inner)
    assert (voc.record["trained_on"], voc.record["scored_on"]) == ("VOC2012 train", "VOC2012 val")
    assert "all points" in voc.record["metric"]
    assert (len(voc.train), len(voc.test)) == (4, 5)
    assert voc.test.items[1].boxes.tolist() == [list(box_of(1))]
    assert voc.classes[voc.test.items[1].labels[0]] == "dog"


def test_both_years_train_on_trainval_and_score_2007s_test(tmp_path):
    write_voc(tmp_path, "VOC2012", {"train": 2, "val": 2, "trainval": 4})
    voc = open_voc(write_voc(tmp_path, "VOC2007", {"trainval": 3, "test": 6}))
    assert voc.record["trained_on"] == "VOC2007 trainval and VOC2012 trainval"
    assert (voc.record["scored_on"], voc.record["metric"]) == (
        "VOC2007 test",
        "VOC 2007, 11 points",
    )
    assert (len(voc.train), len(voc.test)) == (5, 6)


def test_a_list_from_windows_with_a_repeat_gives_each_image_once(tmp_path):
    listing = write_voc(tmp_path) / "VOCdevkit/VOC2012/ImageSets/Main/val.txt"
    clean = open_voc(tmp_path).digest
    listing.write_bytes(
        b"\xef\xbb\xbf" + listing.read_bytes().replace(b"\n", b" \r\n") + b"\r\nval0"
    )
    assert open_voc(tmp_path).digest == clean


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("</annotation>", "", "no element found"),
        ("<xmax>31</xmax>", "", "bndbox/xmax is missing"),
        ("<xmax>31<", "<xmax>wide<", "bndbox/xmax is 'wide'"),
        ("<xmax>31<", "<xmax>nan<", "must be a number"),
        ("<xmax>31<", "<xmax>1<", "ends before it starts"),
        ("<name>dog</name>", "", "no name"),
        ("dog", "dgo", "'dgo' is not among"),
        ("annotation>", "html>", "outer element"),
    ],
)
def test_a_malformed_voc_file_is_named(old, new, words, tmp_path):
    path = write_voc(tmp_path) / "VOCdevkit/VOC2012/Annotations/val1.xml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=f"val1.xml is malformed.*{re.escape(words)}"):
        open_voc(tmp_path)


@pytest.mark.parametrize("part", ["ImageSets/Main/val.txt", "JPEGImages/val2.jpg"])
def test_a_missing_part_of_voc_is_named(part, tmp_path):
    (write_voc(tmp_path) / "VOCdevkit/VOC2012" / part).unlink()
    with pytest.raises(UserError, match=part):
        open_voc(tmp_path)


@pytest.mark.parametrize("task", ["detect", "segment"])
def test_other_data_is_refused(task, images):
    with pytest.raises(UserError, match=r"Set --data\.root"):
        open_benchmark(task, images)


def test_coco_without_its_extra_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools.mask", None)
    with pytest.raises(UserError, match="pip install pycocotools"):
        open_benchmark("segment", tmp_path)


def test_coco_trains_without_crowds_and_empty_images_and_scores_them_all(tmp_path):
    coco = open_coco(write_coco(tmp_path))
    assert (len(coco.train), len(coco.test)) == (3, 5)
    assert coco.classes[coco.test.items[0].labels[0]] == "dog"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"bbox": [1, 2, 3]}, "annotations.1.bbox"),
        ({"bbox": [1, 2, -3, 4]}, "annotations.1.bbox"),
        ({"image_id": 99}, "no image with the id 99"),
        ({"category_id": 99}, "Category 99"),
        ({"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "odd number"),
        ({"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "annotations.1.segmentation"),
        ({"segmentation": {"size": [48, 64], "counts": [9999]}}, "not of its image's size"),
        ({"segmentation": []}, "no mask"),
        (None, "Invalid JSON"),
    ],
)
def test_a_malformed_coco_file_is_named(change, words, tmp_path):
    path = write_coco(tmp_path) / "annotations" / "instances_val2017.json"
    instances = json.loads(path.read_text())
    instances["annotations"][1].update(change or {})
    path.write_text(json.dumps(instances)[: None if change else 200])
    with pytest.raises(UserError, match=f"instances_val2017.json is malformed.*{words}"):
        open_coco(tmp_path)


def batches(pictures, tmp_path, world, workers=0):
    config = tiny_config(tmp_path, tmp_path, {"train.batch_size": 3, "data.workers": workers})
    return TrainingBatches(pictures, Feeding.of(config), world)


def test_boxes_and_masks_stay_on_their_objects_when_flipped(tmp_path):
    pictures = open_coco(write_coco(tmp_path, 9)).train
    samples = [s for batch in batches(pictures, tmp_path, World(), 2).epoch(0) for s in batch]
    assert len(samples) == 6
    assert {sample["boxes"][0, 0] < 15 for sample in samples} == {True, False}
    for sample in samples:
        left, top, right, bottom = sample["boxes"][0].astype(int)
        inside = np.zeros_like(sample["masks"][0])
        inside[top:bottom, left:right] = 1
        assert np.array_equal(sample["masks"][0], inside)
        assert np.array_equal(sample["image"].mean(0) > 170, inside)


def test_ranks_share_each_batch_and_resume_within_an_epoch(tmp_path):
    pictures = open_voc(write_voc(tmp_path, sets={"train": 8, "val": 2})).train
    whole = list(batches(pictures, tmp_path, World()).epoch(1))[1]
    for rank in (0, 1):
        (share,) = batches(pictures, tmp_path, World(rank, 2)).epoch(1, start_step=1)
        assert [s["boxes"].tolist() for s in share] == [s["boxes"].tolist() for s in whole[rank::2]]


def test_an_image_of_another_size_than_its_annotations_is_named_and_replaced(tmp_path, caplog):
    pictures = open_coco(write_coco(tmp_path)).train
    Image.new("RGB", (48, 64)).save(tmp_path / "train2017" / "1.jpg")
    (batch,) = batches(pictures, tmp_path, World()).epoch(0)
    assert [sample["image"].shape for sample in batch] == [(3, 48, 64)] * 3
    assert "1.jpg is 48×64 when upright" in caplog.text


@pytest.mark.parametrize(
    ("stored", "written"),
    [("val1.png", "val1.png"), ("val1.JPEG", "val0.jpg"), ("shot.png", r"C:\data\shot.png")],
)
def test_voc_images_are_found_as_labelling_tools_name_them(stored, written, tmp_path):
    year = write_voc(tmp_path) / "VOCdevkit/VOC2012"
    (year / "JPEGImages/val1.jpg").rename(year / "JPEGImages" / stored)
    path = year / "Annotations/val1.xml"
    path.write_text(path.read_text().replace("<size>", f"<filename>{written}</filename><size>"))
    (year / "ImageSets/Main/val.txt").write_text("val1\nimages\\val2.jpg\n", "utf-16")
    assert [picture.path.name for picture in open_voc(tmp_path).test.items] == [stored, "val2.jpg"]


def test_an_image_that_is_learnt_from_is_not_scored(tmp_path):
    (write_voc(tmp_path) / "VOCdevkit/VOC2012/ImageSets/Main/val.txt").write_text("val0\ntrain1")
    with pytest.raises(UserError, match=r"train1\.jpg is in both"):
        open_voc(tmp_path)


def rewrite(path, section, change):
    instances = json.loads(path.read_text())
    instances[section] = [entry | change(entry) for entry in instances[section]]
    path.write_text(json.dumps(instances))


@pytest.mark.parametrize("folder", [".\\", "..\\val2017\\", "/home/someone/uploads/"])
def test_coco_paths_are_read_as_in_file_lists(folder, tmp_path):
    clean = open_coco(write_coco(tmp_path)).digest
    path = tmp_path / "annotations/instances_val2017.json"
    rewrite(path, "images", lambda image: {"file_name": folder + image["file_name"]})
    assert open_coco(tmp_path).digest == clean


@pytest.mark.parametrize("split", ["train", "val"])
def test_nothing_but_crowds_is_an_error_that_names_iscrowd(split, tmp_path):
    path = write_coco(tmp_path) / f"annotations/instances_{split}2017.json"
    rewrite(path, "annotations", lambda _: {"iscrowd": 1})
    with pytest.raises(UserError, match=f"{split}2017.json has iscrowd"):
        open_coco(tmp_path)


def test_the_digest_covers_every_image(tmp_path):
    before = open_coco(write_coco(tmp_path)).digest
    Image.new("RGB", (64, 48)).save(tmp_path / "val2017/2.jpg")
    assert open_coco(tmp_path).digest != before
