"""Folders that have two readings, and a table that is no labelling."""

import pytest

from dcfast_loaders import DataError, open_dataset
from support.pictures import write_pictures


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["tr/cat", "tr/dog", "te/cat"], "could be splits or classes"),
        (["trn/cat", "trn/dog", "val/cat"], "could be splits or classes"),
        (["cat", "cat_mask", "dog"], "could be a class, or the masks of cat"),
    ],
)
def test_two_readings_are_refused(tmp_path, folders, message):
    write_pictures(tmp_path, [f"{folder}/{number}.png" for folder in folders for number in (1, 2)])
    with pytest.raises(DataError, match=message):
        open_dataset(tmp_path)


def test_a_mask_may_be_a_class_and_predictions_are_no_labels(tmp_path):
    write_pictures(tmp_path, ["face/1.png", "face/2.png", "face_mask/3.png", "face_mask/4.png"])
    (tmp_path / "found.csv").write_text("path,label,confidence\nface/1.png,face_mask,0.6\n")
    data = open_dataset(tmp_path)
    assert (data.classes, data.train.labels.tolist()) == (("face", "face_mask"), [0, 0, 1, 1])


def test_cellposes_masks_are_left_out(tmp_path):
    pictures = ["1_img.png", "2.png"]
    write_pictures(tmp_path, [*pictures, "1_masks.png", "2_cp_masks.png"])
    assert open_dataset(tmp_path).train.names.relative() == pictures
