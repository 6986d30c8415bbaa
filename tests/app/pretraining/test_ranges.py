"""Depth reaches the network, and images in other units than an encoder's are refused everywhere."""

import re
import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import dcfast as api
from dcfast.runs.folder import RunFolder
from dcfast_loaders import PixelFormat
from dcfast_loaders.dataset import selection
from support.evaluating import refusal, scored, write_encoder
from support.pixels import picture
from support.runs import dcfast, train_tiny

QUICK = {"coloring.weight": 0, "train.epochs": 1, "train.batch_size": 4, "eval.knn": False}
BOTH_RANGES = r"run from [\d.e-]+ to [\d.]+, .* \d+ to 4\d\d\d\."


def gray(seed, white):
    levels = (picture(seed, 1)[:, :32, 0] + np.random.default_rng(seed).random((32, 32))) / 256
    return (white * levels).astype(np.uint8 if white == 255 else np.uint16)


def write(root, train=4095, val=4095):
    for split, white, seeds in (("train", train, range(12)), ("val", val, range(12, 20))):
        for seed in seeds:
            (folder := root / split / f"class{seed % 2}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(gray(seed, white)).save(folder / f"{seed}.png")
    return root


@pytest.fixture(scope="module")
def twelve_bits(tmp_path_factory):
    root = tmp_path_factory.mktemp("twelve_bits")
    train_tiny(write(root / "images"), root / "run", QUICK)
    scored("linear", root / "run", root, {"eval.steps": 2})
    return root


@pytest.mark.parametrize(("train", "val"), [(4095, 65535), (65535, 4095), (255, 4095), (4095, 255)])
def test_a_validation_split_in_other_units_stops_a_run_before_it_begins(tmp_path, train, val):
    outcome = train_tiny(write(tmp_path / "images", train, val), tmp_path / "run", fails=True)
    assert "does not fit the range in use" in refusal(outcome)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("command", "white"),
    [("embed", 8191), ("embed", 255), ("predict", 16383), ("eval", 8191), ("report", 8191)],
)
def test_every_command_refuses_images_in_other_units(twelve_bits, tmp_path, command, white):
    images = write(tmp_path / "images", val=white)
    run, out = shutil.copytree(twelve_bits / "run", tmp_path / "run"), tmp_path / "out"
    words = {
        "embed": (run, images / "val", "--out", f"{out}.npz"),
        "predict": (twelve_bits / "linear.safetensors", images / "val", "--out", f"{out}.csv"),
        "eval": ("knn", run, "--data.root", images),
        "report": (run, "--data.root", images, "--out", f"{out}.html"),
    }
    assert re.search(BOTH_RANGES, refusal(dcfast(command, *words[command])))
    assert not list(tmp_path.glob("out*"))


def test_preprocess_refuses_other_units_and_takes_a_dark_image(twelve_bits):
    preprocess = api.load_encoder(twelve_bits / "run").preprocess
    for image in (torch.from_numpy(gray(0, 4095) / 65535)[None], gray(0, 65535), gray(0, 255)):
        with pytest.raises(api.UserError, match=BOTH_RANGES):
            preprocess(image)
    assert len(preprocess(gray(0, 200))[0].unique()) > 100


def test_an_evaluation_in_other_units_learns_with_their_range(twelve_bits, tmp_path):
    images = write(tmp_path / "images", 16383, 16383)
    result = scored("knn", twelve_bits / "run", tmp_path, {"data.root": images})
    assert result["settings"]["pixel_format"]["range"][0][1] > 15_000


def test_a_window_holds_for_new_images_unless_they_are_in_other_units(twelve_bits, tmp_path):
    train_tiny(twelve_bits / "images", run := tmp_path / "run", QUICK | {"data.range": "100,300"})
    api.embed(run, twelve_bits / "images/val")
    with pytest.raises(api.UserError, match=r"\[9\] run from .*: 100 to 300\."):
        api.embed(run, [*(gray(seed, 4095) for seed in range(9)), gray(9, 65535)])


def test_one_deep_file_that_no_sample_holds_stops_embed(finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "HEADERS_OF_DEEP_KINDS", 4)
    missed = np.random.RandomState(0).permutation(10)[-1]
    for seed in range(10):
        Image.fromarray(gray(seed, 4095 if seed == missed else 255)).save(tmp_path / f"{seed}.png")
    with pytest.raises(api.UserError, match=rf"{missed}\.png run from .*: 0 to 255\."):
        api.embed(finished_run, tmp_path)


def test_a_16_bit_copy_gives_its_originals_features(finished_run, tmp_path):
    Image.fromarray(original := gray(0, 255) // 2 + 40).save(tmp_path / "a.png")
    Image.fromarray(original.astype(np.uint16) * 257).save(copy := tmp_path / "b.png")
    first, second = api.embed(finished_run, tmp_path)[0]
    assert np.array_equal(first, second)
    encoder = api.load_encoder(finished_run)
    assert encoder.preprocess(copy).equal(encoder.preprocess(original))


def test_an_8_bit_classifier_measures_no_range(finished_run, tmp_path):
    scored("linear", finished_run, tmp_path, {"eval.steps": 2})
    images = write(tmp_path / "images", 65535, 4095)
    words = "predict", tmp_path / "linear.safetensors", "--force", "--out", tmp_path / "a.csv"
    assert re.search(r"0 to 255, .* \d+ to 4\d\d\d\.", refusal(dcfast(*words, images / "val")))
    assert dcfast(*words, images / "val", "--data.range=0,4095").code == 0
    assert dcfast(*words, images / "train").code == 0


def test_relief_reaches_the_network_in_fp32(tmp_path):
    heights = np.linspace(0, 3000, 8, dtype=np.float32)
    tiles = [height + gray(0, 255) / np.float32(32) for height in heights]
    (tmp_path / "tiles").mkdir()
    for number, tile in enumerate(tiles):
        tifffile.imwrite(tmp_path / f"tiles/{number}.tif", tile)
    train_tiny(tmp_path / "tiles", run := tmp_path / "run", QUICK | {"train.precision": "auto"})
    assert RunFolder(run).read_config().train.precision == "fp32"
    fed = api.load_encoder(run).preprocess(tiles[-1])[0]
    assert np.corrcoef(fed.ravel(), tiles[-1].ravel())[0, 1] > 0.9999
    assert len(fed.bfloat16().unique()) <= 3


def test_an_earlier_encoder_rounds_and_a_run_that_starts_from_it_does_not(twelve_bits, tmp_path):
    format = PixelFormat.from_record({"range": [(0, 4095)] * 3})
    old = write_encoder(tmp_path / "old.safetensors", "small", format=format)
    train_tiny(twelve_bits / "images", run := tmp_path / "run", QUICK | {"model.weights": old})
    image, rounded = gray(0, 4095), (gray(0, 4095) / 4095 * 255).round().astype(np.uint8)
    preprocess = api.load_encoder(old).preprocess
    assert preprocess(image).equal(preprocess(rounded))
    with pytest.raises(api.UserError, match=BOTH_RANGES):
        preprocess(gray(0, 65535))
    assert RunFolder(run).read_record().pixel_format.range == format.range
    assert len(api.load_encoder(run).preprocess(image)[0].unique()) > 256


def test_the_scenes_that_are_not_read_are_counted(finished_run, tmp_path):
    for plate in range(2):
        with tifffile.TiffWriter(tmp_path / f"{plate}.ome.tif") as file:
            for well in range(6):
                file.write(gray(well, 4095))
    said = dcfast("embed", finished_run, tmp_path, "--out", tmp_path / "a.npz").out
    assert "2 of the files" in said
    assert "holds 6 scenes" in said
