import json
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

from dcfast_loaders import open_dataset
from dcfast_loaders.sources import packing
from support.needs import outside_data
from support.pictures import need
from support.runs import dcfast, snapshot, train_tiny


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_pack_shows_progress_and_refuses_to_overwrite(images, tmp_path):
    (classes := tmp_path / "classes.txt").write_text("class1\nclass3\n")
    outcome = dcfast("pack", images, "--out", tmp_path / "out", "--classes", classes)
    assert "Packed 20 of 40 images" in outcome.out
    assert open_dataset(tmp_path / "out").classes == ("class1", "class3")
    before = snapshot(tmp_path)
    outcome = dcfast("pack", images, "--out", tmp_path / "out")
    assert (outcome.code, snapshot(tmp_path)) == (1, before)
    assert "is not empty" in outcome.err


def test_pack_shrinks_images_to_max_side(images, tmp_path):
    assert dcfast("pack", images, "--out", tmp_path / "out", "--max-side", 12).code == 0
    assert max(open_dataset(tmp_path / "out").val.read(0).shape) == 12
    assert "shrunk to sides of at most 12 pixels" in dcfast("data", tmp_path / "out").out
    outcome = dcfast("pack", images, "--out", tmp_path / "none", "--max-side", 0)
    assert (outcome.code, "from 1 to" in outcome.err) == (1, True)


def test_a_stopped_pack_leaves_nothing(images, tmp_path, monkeypatch):
    def stopped(function, items, *_):
        for item in items:
            yield function(item)
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(packing, "parallel_map", stopped)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    outcome = dcfast("pack", images, "--out", tmp_path / "out")
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert (outcome.code, list(tmp_path.iterdir())) == (143, [])


def test_preview_draws_each_original_above_its_views(images, tmp_path):
    out = tmp_path / "sheet.png"
    command = ["preview", "--cfg", "small_cpu", "--data.root", images, "--out", out, "--count", 3]
    unchanged = ["--views.crop_scale", "[1.0, 1.0]", "--views.flip", 0, "--views.jitter", 0]
    effects = ["--views.gray", 0, "--views.blur", "[0.0, 0.0]", "--views.solarize", "[0.0, 1.0]"]
    assert dcfast(*command, *unchanged, *effects).code == 0
    sheet = np.asarray(Image.open(out))
    original, plain, solarised = (sheet[top : top + 160, 72:232] for top in (6, 172, 338))
    assert original.std() > 10
    assert np.array_equal(plain, original)
    assert np.array_equal(solarised, np.minimum(original, 255 - original))
    assert "--force" in dcfast(*command).err


def test_with_no_recipe_preview_draws_the_default_run_s_views(images, tmp_path):
    for name, recipe in [("default", []), ("named", ["--cfg", "own_images"])]:
        size = ["--data.image_size", 96] * bool(recipe)
        out = tmp_path / f"{name}.png"
        assert dcfast("preview", *recipe, *size, "--data.root", images, "--out", out).code == 0
    assert (tmp_path / "default.png").read_bytes() == (tmp_path / "named.png").read_bytes()


@pytest.mark.parametrize(("kind", "batch_size"), [("generated", 16), ("real", 40)])
def test_every_loader_gives_the_same_first_losses(generated_photos, tmp_path, kind, batch_size):
    need("dali")
    need("ffcv")
    photos = outside_data("photos") if kind == "real" else generated_photos
    packed = tmp_path / "packed"
    assert dcfast("pack", photos, "--out", packed).code == 0
    for loader, root in {"folder": photos, "dali": photos, "ffcv": packed}.items():
        settings = {"data.loader": loader, "train.batch_size": batch_size, "train.epochs": 1}
        # AdamW's first steps magnify rounding, so the weights are held still to compare the data.
        train_tiny(root, tmp_path / loader, settings | {"optimizer.lr": 1e-9})
    expected = losses(tmp_path / "folder")
    assert len(expected) == 3
    for loader in ("dali", "ffcv"):
        assert losses(tmp_path / loader) == pytest.approx(expected, rel=0.02)


def test_a_flat_folder_with_a_bad_file_trains_and_skips_knn(images, tmp_path):
    flat = shutil.copytree(images / "train/class0", tmp_path / "flat")
    (flat / "broken.jpg").touch()
    outcome = train_tiny(flat, tmp_path / "run")
    assert outcome.out.count("broken.jpg") == 1
    assert json.loads((tmp_path / "run/summary.json").read_text()).get("knn_top1") is None
