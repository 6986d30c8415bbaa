"""What the commands say about data, and how a run's settings join and divide it."""

import os
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

from dcfast.data import open_data
from dcfast_loaders import open_dataset
from support.pictures import write_picture, write_pictures
from support.runs import dcfast, tiny_config, train_tiny


@pytest.fixture(scope="module")
def heap(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("heap"), [f"{n}.jpg" for n in range(16)])


def test_data_shows_what_was_understood_and_what_was_left_out(images, heap, tmp_path):
    root = shutil.copytree(images, tmp_path / "data")
    write_picture(root / "beside.png")
    Image.new("I;16", (90, 60)).save(root / "train/class0/deep.png")
    (root / "val/class1/broken.png").touch()
    outcome = dcfast("data", root, "--unlabelled", heap)
    assert outcome.code == 0, outcome.err
    for words in [
        "train: 81 images, 65 with labels",
        "val: 17 images, all with labels",
        "4 classes: class0, class1, class2, class3",
        "class0: 17 train, 4 val",
        "24×20 to 90×60, median 32×32",
        "80 in 8-bit RGB, 1 in 16-bit gray",
        f"Left out 1 image, such as {root}/beside.png, because they lie outside",
        "broken.png: it is empty",
    ]:
        assert words in outcome.out


def test_data_shows_the_bands_and_their_ranges(tmp_path):
    ramp = np.linspace(0, 1, 64, dtype=np.float32).reshape(8, 8)
    tifffile.imwrite(tmp_path / "a.tif", np.stack([ramp * 10 * (n + 1) - 7 for n in range(5)]))
    shown = dcfast("data", tmp_path).out
    assert "1 in 32-bit float with 5 bands" in shown
    assert "band 4: -7 to 43" in shown
    assert "band 1; black to white is -7 to 13" in dcfast("data", tmp_path, "--bands", "1").out
    assert "takes whole numbers" in dcfast("data", tmp_path, "--bands", "red").err


def test_preview_and_pack_say_what_they_opened(images, tmp_path):
    preview = ["preview", "--cfg", "small_cpu", "--count", 1, "--data.root", images]
    for command, out in [(preview, "a.png"), (["pack", images], "packed")]:
        assert "train: 64 images, all with labels" in dcfast(*command, "--out", tmp_path / out).out


def test_odd_names_work_and_print_as_text(tmp_path):
    root = tmp_path / os.fsdecode(b"caf\xe9")
    classes = ["\x1b[31mred", os.fsdecode(b"\xe9pi")]
    write_pictures(root, [f"{name}/{name}{n}.png" for name in classes for n in (0, 1)])
    assert dcfast("pack", root, "--out", tmp_path / "packed").code == 0
    assert list(open_dataset(tmp_path / "packed").train.names) == list(
        open_dataset(root).train.names
    )
    outcome = dcfast("data", root)
    assert "caf\\xe9\n" in outcome.out
    assert "2 classes: \\x1b[31mred, \\xe9pi" in outcome.out
    assert "caf\\xe9/\\x1b]0;x\\x07 does not exist" in dcfast("data", root / "\x1b]0;x\x07").err


def test_a_run_on_a_root_that_is_not_utf_8_resumes_and_is_reported(images, tmp_path):
    root = shutil.copytree(images, tmp_path / os.fsdecode(b"caf\xe9"))
    for split in ("train", "val"):
        folder = (root / split / "class0").rename(root / split / os.fsdecode(b"\xe9pi"))
        (folder / "0.png").rename(folder / os.fsdecode(b"\xe9.png"))
    for stop in (1, 2):
        outcome = train_tiny(
            root, tmp_path / "run", {"coloring.weight": 0, "run.stop_after_steps": stop}
        )
        assert f"after step {stop}" in outcome.out, outcome.err
    assert dcfast("report", tmp_path / "run", "--out", tmp_path / "report.html").code == 0


def test_only_labelled_images_are_held_out_and_none_of_them_pre_trains(images, heap, tmp_path):
    config = tiny_config(images, tmp_path, {"data.hold_out": "true"})
    alone = open_data(config.data)
    settings = config.data.model_copy(update={"unlabelled": (heap, images / "train")})
    joined = open_data(settings)
    assert (len(joined.train), len(joined.labelled), len(joined.val)) == (67, 51, 13)
    assert list(joined.val.names) == list(alone.val.names)
    assert joined.val.labels.min() >= 0
    assert not set(joined.val.names) & set(joined.train.names)


def test_each_command_takes_the_column_of_labels(tmp_path):
    root = write_pictures(tmp_path / "data", [f"part{n // 2}/{n}.png" for n in range(4)])
    rows = "".join(f"{n}.png,{'xy'[n % 2]},60\n" for n in range(4))
    (root / "scans.csv").write_text(f"file,dx,age\n{rows}")
    shown = dcfast("data", root).out
    assert "none with labels" in shown
    assert "scans.csv names the images" in shown
    for command in [
        ["data", root, "--label-column"],
        ["pack", root, "--out", tmp_path / "packed", "--data.label_column"],
        [
            "preview",
            "--cfg",
            "small_cpu",
            "--out",
            tmp_path / "a.png",
            "--data.root",
            root,
            "--label-column",
        ],
    ]:
        assert "2 classes: x, y" in dcfast(*command, "dx").out


def test_a_runs_column_of_labels_applies_to_its_own_images_alone(images, tmp_path):
    root = write_pictures(tmp_path / "data", [f"{n}.png" for n in range(16)])
    rows = "".join(f"{n}.png,{'xy'[n % 2]},60\n" for n in range(16))
    (root / "scans.csv").write_text(f"file,dx,age\n{rows}")
    settings = {"data.label_column": "dx", "coloring.weight": 0, "train.epochs": 1}
    run = tmp_path / "run"
    assert train_tiny(root, run, settings).code == 0
    moved = root.rename(tmp_path / "moved")
    assert "2 classes: x, y" in dcfast("eval", "knn", run, "--data.root", moved).out
    other = ["eval", "knn", run, "--data.root", images, "--out", tmp_path / "other"]
    assert "4 classes" in dcfast(*other).out
    assert "no column 'dx'" in dcfast(*other, "--data.label_column", "dx").err
