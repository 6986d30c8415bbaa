"""Splits, masks, labels and repeats, in the many spellings that people give them."""

import json
import os
import shutil
import unicodedata
from pathlib import Path

import pytest

from dcfast_loaders import DataError, check_overlap, open_dataset, open_images
from support.pictures import write_pictures

NUMBERS = range(8)
PETS = ["cat", "dog"] * 4


def understood(data):
    """Each split as its images' numbers and classes."""

    def pairs(split):
        labels = [-1] * len(split) if split.labels is None else split.labels
        classes = [data.classes[label] if label >= 0 else None for label in labels]
        stems = [Path(name).stem for name in split.names]
        assert len(set(stems)) == len(stems)
        return dict(zip(map(int, stems), classes, strict=True))

    return pairs(data.train), pairs(data.val) if data.val else {}


def pets(numbers, labelled=NUMBERS):
    return {n: PETS[n] if n in labelled else None for n in numbers}


SPLIT = pets(range(6)), pets([6, 7])
BARE_SPLIT = pets(range(6), ()), pets([6, 7], ())


def laid_out(*patterns):
    """Six images by the first pattern and two by the second. A * is the class."""
    return [f"{patterns[n >= 6]}/{n}.png".replace("*", PETS[n]) for n in NUMBERS]


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("seg_train/*", "seg_test/*"),
        ("seg_train/seg_train/*", "seg_test/seg_test/*"),
        ("train/train/*", "val/val/*"),
        ("train/images/*", "val/*"),
        ("Training Data/*", "Testing Data/*"),
        ("trainset/*", "TestSet/*"),
        ("train/*", "pets-dev/*"),
        ("a/b/c/train/*", "a/b/c/holdout/*"),
        ("*/train", "*/test"),
        ("train.X*/*", "val.X/*"),
    ],
)
def test_a_folder_that_looks_like_a_split_is_one(tmp_path, train, val):
    names = [n.replace("Xcat", "X1").replace("Xdog", "X2") for n in laid_out(train, val)]
    (write_pictures(tmp_path, names) / "README.md").touch()
    assert understood(open_dataset(tmp_path)) == SPLIT


@pytest.mark.parametrize(
    "classes",
    [
        ["bullet_train", "cat", "test_tube"],
        ["invalid", "valid"],
        ["mask", "no_mask"],
        ["label_0", "label_1"],
        ["A", "a"],
        ["photos", "sketches"],
    ],
)
def test_a_class_may_share_a_word_with_a_split_or_a_mask(tmp_path, classes):
    data = open_dataset(write_pictures(tmp_path, [f"{c}/{n}.png" for c in classes for n in (0, 1)]))
    assert (list(data.classes), len(data.train), data.val) == (classes, 2 * len(classes), None)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["cat", "dog", "test"], "test looks like a held-out split"),
        (["val/cat", "test/cat"], "no training split"),
        (["train/cat", "train/val", "test/cat"], "lies in the training split"),
        (["train_v2", "test_final"], "could be splits or classes"),
        (["a/train/cat", "a/test/cat", "b/train/dog", "b/test/dog"], "Name one of them"),
        (["fold1", "fold2"], "'fold1' .* does not look like a class"),
        (["images", "depth"], "'images' .* Name the one folder"),
        (["ct", "masks"], "'masks' .* Name the one folder"),
        (["Cat", "cat"], "'Cat' and 'cat'"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, folders, message):
    write_pictures(tmp_path, [f"{folder}/{n}.png" for folder in folders for n in (0, 1)])
    with pytest.raises(DataError, match=message):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("pictures", "masks"),
    [
        ("images/#", "masks/#"),
        ("#/images", "#/labels"),
        ("JPEGImages/#", "SegmentationClass/#"),
        ("#_images", "#_masks"),
        ("#", "#_gt"),
        ("img_dir/#", "ann_dir/#"),
        ("#", None),
    ],
)
def test_masks_are_left_out_and_counted(tmp_path, pictures, masks, caplog):
    def names(pattern):
        return laid_out(pattern.replace("#", "train"), pattern.replace("#", "val"))

    beside = names(masks) if masks else [n.replace(".png", "_mask.png") for n in names(pictures)]
    data = open_dataset(write_pictures(tmp_path, names(pictures) + beside))
    assert understood(data) == BARE_SPLIT
    assert {*data.train.names, *data.val.names} == {str(tmp_path / n) for n in names(pictures)}
    assert "Left out 8 images" in caplog.text


@pytest.mark.parametrize(
    ("picture", "mask"), [("#", "mask_#"), ("#_sat", "#_mask"), ("image_#", "label_#")]
)
def test_a_mask_beside_its_picture_is_left_out(tmp_path, picture, mask):
    pictures, masks = ([f"{p.replace('#', n)}.png" for n in "01"] for p in (picture, mask))
    data = open_dataset(write_pictures(tmp_path, pictures + masks))
    assert [Path(name).name for name in data.train.names] == pictures


def test_images_beside_the_splits_are_counted_and_named(tmp_path, caplog):
    names = [*laid_out("train/*", "val/*"), "10.png", "11.png", "extra/12.png"]
    (write_pictures(tmp_path, names) / "train/cat/13.nef").touch()
    assert understood(open_dataset(tmp_path)) == SPLIT
    for count, name in [
        ("2 images", "10.png"),
        ("1 image", "extra/12.png"),
        ("1 image", "train/cat/13.nef"),
    ]:
        assert f"Left out {count}, such as {tmp_path / name}" in caplog.text


@pytest.mark.parametrize(
    ("labelled", "bare"),
    [("", "unlabeled"), ("", "train/Unlabelled"), ("", "train_unlabeled/x"), ("a/", "no_label")],
)
def test_an_unlabelled_folder_joins_pre_training(tmp_path, labelled, bare):
    names = laid_out(f"{labelled}train/*", f"{labelled}val/*")
    data = open_dataset(write_pictures(tmp_path, [*names, f"{bare}/8.png", f"{bare}/9.png"]))
    assert understood(data) == (pets([*range(6), 8, 9]), SPLIT[1])
    assert len(data.labelled) == 6


def test_labels_only_in_validation_are_explained(tmp_path, caplog):
    data = open_dataset(write_pictures(tmp_path, laid_out("train", "val/*")))
    assert (understood(data), data.labelled) == ((BARE_SPLIT[0], SPLIT[1]), None)
    assert "nothing can be scored" in caplog.text


def rows(pattern, numbers=NUMBERS):
    return "".join(
        pattern.format(n=n, pet=PETS[n], batch=n // 4, side="test" if n >= 6 else "train") + "\n"
        for n in numbers
    )


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ({"metadata.csv": "file_name,label\n" + rows("batch{batch}/{n}.png,{pet}")}, None),
        ({"meta/pets.csv": "file,label\n" + rows("{n}.png,{pet}")}, None),
        ({"labels.txt": rows("batch{batch}/{n}.png {pet}")}, None),
        ({"pets.tsv": "id\tclass\n" + rows("{n}\t{pet}")}, None),
        (
            {"metadata.jsonl": rows('{{"file_name": "batch{batch}/{n}.png", "label": "{pet}"}}')},
            None,
        ),
        (
            {
                f"batch{b}/a.csv": "file,label\n" + rows("{n}.png,{pet}", range(4 * b, 4 * b + 4))
                for b in (0, 1)
            },
            None,
        ),
        ({"a.csv": "image,label\n" + rows("{n},{pet}", range(6))}, (pets(NUMBERS, range(6)), {})),
        ({"a.csv": "image,label,usage\n" + rows("{n}.png,{pet},{side}")}, SPLIT),
        (
            {
                "train.txt": rows("batch{batch}/{n}.png {pet}", range(6)),
                "test.csv": "id,label\n" + rows("{n},{pet}", [6, 7]),
                "sample_submission.csv": "id,label\n" + rows("{n},cat", [6, 7]),
                "weather.csv": "day,rain\n1,2\n",
            },
            SPLIT,
        ),
    ],
)
def test_a_table_in_the_folder_outranks_the_subfolders(tmp_path, tables, expected):
    write_pictures(tmp_path, [f"batch{n // 4}/{n}.png" for n in NUMBERS])
    for name, text in tables.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert understood(open_dataset(tmp_path)) == (expected or (pets(NUMBERS), {}))


def test_a_table_that_only_repeats_some_class_folders_changes_nothing(tmp_path):
    write_pictures(tmp_path, laid_out("train/*", "val/*"))
    (tmp_path / "few.csv").write_text("path,label\ntrain/cat/0.png,0\ntrain/dog/1.png,1\n")
    assert understood(open_dataset(tmp_path)) == SPLIT


def test_a_table_among_images_that_are_left_out_labels_no_others(tmp_path):
    write_pictures(tmp_path, [*laid_out("train/*", "val/*"), "extra/0.png"])
    (tmp_path / "extra/labels.csv").write_text("file,label\n0.png,ant\n")
    assert understood(open_dataset(tmp_path)) == SPLIT


def test_caffes_lists_beside_class_folders_keep_the_folders_names(tmp_path):
    write_pictures(tmp_path, laid_out("train/*", "val"))
    (tmp_path / "train.txt").write_text(
        "".join(f"{PETS[n]}/{n}.png {1 - n % 2}\n" for n in range(6))
    )
    (tmp_path / "val.txt").write_text("6.png 1\n7.png 0\n")
    assert understood(open_dataset(tmp_path)) == SPLIT


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    names = [f"{n}{ending}.png" for n in NUMBERS for ending in ("", "_mask")]
    folder = write_pictures(tmp_path_factory.mktemp("listed"), names)

    def listed(text, encoding="utf-8"):
        (folder / "list.csv").write_text(text.replace("ROOT", str(folder)), encoding)
        return folder / "list.csv"

    return listed


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("mask,path,label,split", "{n}_mask.png,{n}.png,{pet},{side}"),
        ("mask_path,picture,label,split", "{n}_mask.png,{n}.png,{pet},{side}"),
        ("mask,image,label,split", "{n}_mask.png,{n},{pet},{side}"),
        ("path,label,partition", "{n}.png,{pet},{side}"),
        ("path,label,anything", "{n}.png,{pet},Public_{side}"),
        ("path,label,fold,split", "{n}.png,{pet},{batch},{side}"),
        ("row,id,label,set", "{batch},{n},{pet},{side}"),
        ("path,x,label,split", "{n}.png,1,{pet},{side}\n{n}.png,2,{pet},{side}"),
        ("path,label,split", "{n}.png,,{side}\n./{n}.png,{pet},{side}\nROOT/{n},{pet},{side}"),
    ],
)
def test_the_header_says_what_each_column_is_and_a_file_is_one_sample(listed, header, row):
    assert understood(open_dataset(listed(f"{header}\n{rows(row)}"))) == SPLIT
    assert len(open_images(listed(f"{header}\n{rows(row)}"))) == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mask,path\n" + rows("{n}_mask.png,gone/{n}.png"), "None of the first images"),
        (rows("{n}_mask.png,{n}.png"), "several columns that name images"),
        ("path,label,fold\n" + rows("{n}.png,{pet},{batch}"), "'fold'"),
        ("path,label,is_valid\n" + rows("{n}.png,{pet},False"), "'is_valid'"),
        ("path,label,label\n" + rows("{n}.png,{pet},{batch}"), "could be labels"),
        ("path,label\n0.png,cat\n1.png,dog\n./0.png,dog", "two labels, 'cat' and 'dog'"),
        ("path,split\n0.png,train\n1.png,val\nROOT/0.png,val", "two splits"),
        ("path,label\n0.png,cat\n1.png,dog\n2.png,CAT\n3.png,dog", "'CAT' and 'cat'"),
        ("path,label,split\n0.png,cat,train\n1.png,dog,", "row 3: the split is ''"),
        ('image,label\n0,"cat\n1,dog\n2,cat\n', "Check its quotes"),
        ("path,label,mode\n0.png,cat,train\n1.png,dog,query", "'query'.*'mode'"),
    ],
    ids=range(11),
)
def test_an_ambiguous_list_is_refused(listed, text, message):
    with pytest.raises(DataError, match=message):
        open_dataset(listed(text))


@pytest.mark.parametrize(
    "mark",
    ["", "-1", "-1.0", "−1", "-1E+00", "(1)", "NaN", "None", "N/A", "?", "unlabeled", "#REF!"],
)
def test_a_mark_for_no_label_is_no_class(listed, mark):
    text = "path,label,split\n" + rows("{n}.png,{pet},{side}", [0, 1, 2, 3, 6])
    text += f"4.png,{mark},train\n5.png,{mark},\n7.png,{mark},test\n"
    data = open_dataset(listed(text))
    assert understood(data) == (pets(range(6), range(4)), pets([6]))
    assert data.classes == ("cat", "dog")


def test_minus_one_and_one_are_two_classes(listed):
    assert open_dataset(listed("0.png,-1\n1.png,1\n2.png,1\n")).classes == ("-1", "1")


def test_a_class_list_keeps_the_images_that_have_no_label(listed, tmp_path):
    (tmp_path / "keep.txt").write_text("dog\ncat")
    text = "path,label\n" + rows("{n}.png,{pet}", range(4)) + "4.png,ant\n5.png,\n"
    data = open_dataset(listed(text), classes=tmp_path / "keep.txt")
    assert understood(data) == (pets([0, 1, 2, 3, 5], range(4)), {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("classes", ["狗猫", "αβ", "ÃÉ", "🐈🐕"])
def test_unicode_is_never_taken_for_something_else(listed, encoding, classes):
    text = "path,label\n" + "".join(f"{n}.png,{classes[n % 2]}\n" for n in NUMBERS)
    assert open_dataset(listed(text, encoding)).classes == tuple(classes)


def test_leading_rows_in_an_unread_format_are_counted(listed, caplog):
    data = open_dataset(listed("a.nef,cat\nb.exr,dog\n" + rows("{n}.png,{pet}")))
    assert understood(data) == (pets(NUMBERS), {})
    assert "(2 in all). They are left out, from row 1: 'a.nef,cat'" in caplog.text


@pytest.mark.parametrize(
    "on_disk", [os.fsdecode("é/é".encode("latin-1")), unicodedata.normalize("NFD", "é/é")]
)
def test_a_list_finds_names_whose_accents_the_disk_spells_otherwise(tmp_path, on_disk):
    write_pictures(tmp_path, [f"{on_disk}1.png", f"{on_disk}2.png"])
    (tmp_path / "list.txt").write_text("é/é1.png\né\\é2\n", "cp1252")
    names = open_dataset(tmp_path / "list.txt").train.names
    assert list(names) == [f"{tmp_path}/{on_disk}{n}.png" for n in (1, 2)]


def test_a_name_without_a_suffix_must_mean_one_file(tmp_path):
    (write_pictures(tmp_path, ["a.png", "a.jpg"]) / "list.txt").write_text("a\n")
    with pytest.raises(DataError, match=r"a\.jpg or a\.png"):
        open_dataset(tmp_path / "list.txt")


def test_a_link_across_the_split_is_refused_and_a_copy_is_counted(tmp_path, caplog):
    write_pictures(tmp_path, laid_out("train/*", "val/*"))
    shutil.copy(tmp_path / "train/cat/0.png", tmp_path / "val/cat/8.png")
    check_overlap(open_dataset(tmp_path))
    assert "1 of the 3 validation images" in caplog.text
    (tmp_path / "val/dog/9.png").symlink_to(tmp_path / "train/dog/1.png")
    with pytest.raises(DataError, match=r"1\.png and .*9\.png are one file"):
        check_overlap(open_dataset(tmp_path))


def test_further_roots_never_bring_in_a_validation_image_or_a_repeat(tmp_path):
    more = ["more/8.png", "more/x/9.png", "other/train/10.png", "other/test/11.png"]
    write_pictures(tmp_path, [*laid_out("own/train/*", "own/val/*"), *more])
    shutil.copy(tmp_path / "own/val/cat/6.png", tmp_path / "more/12.png")
    (tmp_path / "boxes.jsonl").write_text(
        "\n".join(json.dumps({"path": "more/8.png", "label": pet}) for pet in PETS)
    )
    roots = [tmp_path / name for name in ("more", "own", "own/val", "other", "boxes.jsonl")]
    data = open_dataset(tmp_path / "own", unlabelled=roots)
    assert understood(data) == (pets([*range(6), 8, 9, 10]), SPLIT[1])
