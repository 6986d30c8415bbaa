import shutil
from pathlib import Path

import pytest
from torchvision.datasets import ImageFolder

from dcfast_loaders import DataError, open_dataset, open_images
from support.pictures import class_names, write_pictures

TRAIN = ["ant/1.jpg", "ant/2.PNG", "bee/1.JPEG", "cow/deep/1.webp"]


def under(folder, names):
    return [f"{folder}/{name}" for name in names]


def relative(split, root):
    return [str(Path(name).relative_to(root)) for name in split.names]


@pytest.mark.parametrize(
    ("train", "val"),
    [("train", "val"), ("Train", "TEST"), ("train2017", "val2017"), ("x/training", "x/validation")],
)
def test_labels_follow_names_when_validation_lacks_a_class(tmp_path, train, val):
    write_pictures(tmp_path, under(train, TRAIN) + under(val, ["Cow/1.jpg", "bee/1.jpg"]))
    dataset = open_dataset(tmp_path)
    assert dataset.classes == ("ant", "bee", "cow")
    assert dataset.train.labels.tolist() == [0, 0, 1, 2]
    assert dataset.val.labels.tolist() == [2, 1]


def test_an_unknown_validation_class_is_an_error(tmp_path):
    write_pictures(tmp_path, [*under("train", TRAIN), "val/dog/1.jpg"])
    with pytest.raises(DataError, match=r"val has classes .* 'dog'"):
        open_dataset(tmp_path)


def test_real_class_folders_match_torchvision(real_data):
    ours, theirs = open_dataset(real_data / "photos"), ImageFolder(real_data / "photos/train")
    assert list(zip(ours.train.names, ours.train.labels, strict=True)) == theirs.samples


@pytest.mark.parametrize(
    "names",
    [
        ["1.jpg", "2.jpg"],
        ["images/1.jpg", "images/2.jpg"],
        ["1.jpg", "a/2.jpg", "a/b/3.jpg"],
        ["a/1.jpg", "b/1.jpg", "c/1.jpg"],
        ["train/1.jpg", "train/2.jpg"],
    ],
)
def test_unlabelled_folders_get_no_classes(tmp_path, names):
    dataset = open_dataset(write_pictures(tmp_path, names))
    assert (dataset.classes, dataset.train.labels, dataset.val) == ((), None, None)
    assert relative(dataset.train, tmp_path) == names


def test_a_split_that_is_a_broken_link_is_an_error(tmp_path):
    (write_pictures(tmp_path, under("val", TRAIN)) / "train").symlink_to("unmounted")
    with pytest.raises(DataError, match="train: No such file"):
        open_dataset(tmp_path)


def test_a_class_may_be_called_train(tmp_path):
    dataset = open_dataset(write_pictures(tmp_path, ["bus/1.jpg", "bus/2.jpg", "train/1.jpg"]))
    assert (dataset.classes, dataset.val) == (("bus", "train"), None)


def test_labels_that_cannot_be_used_are_explained(tmp_path, caplog):
    write_pictures(tmp_path, [*under("train", TRAIN), "val/1.jpg", "test/images/1.jpg"])
    assert open_dataset(tmp_path).val is None
    assert caplog.text.count("without labels") == 2
    write_pictures(tmp_path, ["train/stray.jpg"])
    assert open_dataset(tmp_path).classes == ()
    assert "stray.jpg lies outside" in caplog.text


def test_clutter_and_links_give_the_clean_folders_result(tmp_path):
    clean = open_dataset(write_pictures(tmp_path / "clean", under("train", TRAIN))).train
    train = shutil.copytree(tmp_path / "clean", tmp_path / "messy") / "train"
    clutter = [
        *("ant/._1.jpg", "ant/.DS_Store", "ant/Thumbs.db", "ant/1.jpg~", "ant/~$1.jpg"),
        *("ant/1.jpg:Zone.Identifier", "ant/@eaDir/1.jpg/thumb.jpg", "desktop.ini", "notes/a.txt"),
        *(".ipynb_checkpoints/1.jpg", "__MACOSX/ant/1.jpg", "$RECYCLE.BIN/1.jpg", "../.git/a.png"),
    ]
    for name in clutter:
        (train / name).parent.mkdir(parents=True, exist_ok=True)
        (train / name).write_text("clutter")
    for name in ("bee", "ant/1.jpg"):
        (train / name).symlink_to((train / name).rename(tmp_path / Path(name).name))
    (train / "ant/loop").symlink_to(train)
    (train / "ant/up").symlink_to(tmp_path)
    (train / "gone").symlink_to("nowhere")
    (train / "knot").symlink_to("knot")
    messy = open_dataset(tmp_path / "messy").train
    assert messy.fingerprint == clean.fingerprint
    assert messy.labels.tolist() == clean.labels.tolist()


def test_the_fingerprint_follows_the_samples_and_their_order(tmp_path):
    split = open_dataset(write_pictures(tmp_path, TRAIN)).train
    prints = [s.fingerprint for s in (split, split.subset([0, 1]), split.subset([1, 0]))]
    for names in (TRAIN[::-1], ["bee/2.jpg"]):  # Other pictures under the same names; a new one.
        prints.append(open_dataset(write_pictures(tmp_path, names)).train.fingerprint)
    assert len(set(prints)) == 5


def test_tiny_imagenet_has_its_validation_labels(tiny_imagenet, caplog):
    with caplog.at_level("INFO", "dcfast_loaders"):
        dataset = open_dataset(tiny_imagenet)
    assert "boxes" not in caplog.text
    lines = (tiny_imagenet / "val/val_annotations.txt").read_text().splitlines()
    names = [Path(name).name for name in dataset.val.names]
    assert (len(dataset.train), len(dataset.val), len(dataset.classes)) == (4000, 1000, 20)
    assert dict(zip(names, class_names(dataset, dataset.val), strict=True)) == dict(
        line.split("\t")[:2] for line in lines
    )
    wnids = [Path(name).name.split("_")[0] for name in dataset.train.names]
    assert class_names(dataset, dataset.train) == wnids


def test_kaggles_imagenet_has_its_validation_labels(tmp_path):
    names = ["train/n01/a.JPEG", "train/n02/b.JPEG", "val/v_1.JPEG", "val/v_2.JPEG", "test/t.JPEG"]
    write_pictures(tmp_path / "ILSVRC/Data/CLS-LOC", names)
    table = tmp_path / "LOC_val_solution.csv"
    table.write_text("ImageId,PredictionString\nv_2,n01 1 2 3 4 \nv_1,n02 1 2 3 4 n02 5 6 7 8\n")
    assert open_dataset(tmp_path).val.labels.tolist() == [1, 0]
    table.write_text("v_2,n01 1 2 3 4\n")
    with pytest.raises(DataError, match="no class for v_1"):
        open_dataset(tmp_path)


def test_open_images_takes_everything_or_one_file(tmp_path):
    names = ["train/a/1.jpg", "val/b/1.jpg"]
    assert relative(open_images(write_pictures(tmp_path, names)), tmp_path) == names
    assert relative(open_images(tmp_path / names[1]), tmp_path) == names[1:]


@pytest.mark.parametrize("opener", [open_dataset, open_images])
@pytest.mark.parametrize(
    ("file", "root", "message"),
    [
        ("a.md", "typo", "typo does not exist"),
        ("a.md", "", "holds no images"),
        ("a.NEF", "", "Convert them"),
        ("a.nii.gz", "", "Convert them to TIFF"),
        ("a.xlsx", "a.xlsx", "save a spreadsheet as CSV"),
        ("a.tar.gz", "a.tar.gz", "damaged"),
    ],
)
def test_a_wrong_path_gets_one_clear_error(tmp_path, opener, file, root, message):
    (tmp_path / file).write_text("text")
    with pytest.raises(DataError, match=message):
        opener(tmp_path / root)
