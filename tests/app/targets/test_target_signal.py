"""The default target stage finds signal in small data, and no run colors towards noise unasked."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file

from dcfast.artifacts.metrics import read_metrics
from dcfast.config.parts import Feeding, TargetStage
from dcfast.data import open_data
from dcfast.loading import training_loader
from dcfast.runtime.world import World
from dcfast.targets.task import (
    VARIANCE_FLOOR,
    shared_energy,
    should_standardize,
    standardize_channels,
)
from dcfast_kernels import ColoringTarget, reference
from support.runs import TINY, dcfast, flags, largest_gap, tiny_config, train_tiny, write_images

# Views that keep an image's shapes and draw its colours afresh.
RECOLOURED = {"views.crop_scale": "0.9,1", "views.flip": 0, "views.jitter": 1, "views.hue": 0.5}


def write_pixels(root, images):
    root.mkdir()
    for number, pixels in enumerate(images):
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def half_lit(tmp_path_factory):
    """Red images that differ only in which half is the lighter."""
    light = np.tile(np.repeat([110.0, 150.0], 16), (32, 1))
    images = [np.rot90(light, turn)[..., None] * [1, 0.1, 0.1] for turn in range(128)]
    return write_pixels(tmp_path_factory.mktemp("half_lit") / "images", images)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Copies of one image, so that whatever varies between views is chance."""
    pixels = np.random.RandomState(0).randint(256, size=(32, 32, 3))
    return write_pixels(tmp_path_factory.mktemp("copies") / "images", [pixels] * 64)


def with_default_stage(command, images, folder, settings=None):
    tiny = {key: value for key, value in TINY.items() if not key.startswith("target.")}
    words = flags({**tiny, "data.root": images, "run.dir": folder, **(settings or {})})
    outcome = dcfast(command, "--cfg", "small_cpu", *words)
    assert outcome.code == 0, outcome.err
    return outcome


def encoder(folder):
    return load_file(folder / "encoder.safetensors")


@pytest.fixture(scope="module")
def noise_run(copies, tmp_path_factory):
    folder = tmp_path_factory.mktemp("noise_run")
    return folder, with_default_stage("train", copies, folder)


@pytest.fixture(scope="module")
def uncolored(copies, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uncolored")
    with_default_stage("train", copies, folder, {"coloring.weight": 0})
    return encoder(folder)


def test_small_data_gets_enough_steps_unless_its_epochs_are_given(noise_run, finished_run):
    assert read_metrics(noise_run[0] / "target_metrics.jsonl")[-1]["step"] == 60
    assert read_metrics(finished_run / "target_metrics.jsonl")[-1]["step"] == 4


def test_only_a_short_stage_keeps_its_rate_at_a_small_batch(noise_run, finished_run):
    peaks = [
        max(row["lr"] for row in read_metrics(folder / "target_metrics.jsonl"))
        for folder in (noise_run[0], finished_run)
    ]
    assert peaks == pytest.approx([1e-3, 1e-3 * 16 / 256])


@pytest.mark.parametrize(("inputs", "has_signal"), [("auto", True), ("plain", False)])
def test_signal_is_found_under_colours_that_views_do_not_share(
    half_lit, tmp_path, inputs, has_signal
):
    settings = RECOLOURED | {"target.inputs": inputs}
    outcome = with_default_stage("target", half_lit, tmp_path, settings)
    matrix = ColoringTarget.load(tmp_path / "target.safetensors").dense()
    assert bool(matrix.square().mean() > 5 / 128) == has_signal
    assert ("warning" not in outcome.out) == has_signal


def test_views_that_share_their_colours_stay_plain(tmp_path):
    config = tiny_config(write_images(tmp_path / "images", train=64), tmp_path)
    with training_loader(
        Feeding.of(config), open_data(config.data).train, World(), views=2
    ) as loader:
        assert not should_standardize(TargetStage.of(config), loader, World())


def test_standardising_is_instance_normalisation():
    views = 3 + 2 * torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    expected = F.instance_norm(views, eps=VARIANCE_FLOOR)
    torch.testing.assert_close(standardize_channels(views), expected)


def test_shared_energy_foretells_the_target_of_random_projections():
    generator = torch.Generator().manual_seed(0)
    common, first, second = torch.randn(3, 500, 48, generator=generator)
    first, second = 5 + first + common, second + common
    left, right = torch.randn(2, 48, 300, generator=generator)
    matrix = reference.correlation(first @ left, second @ right)
    assert shared_energy(first, second) == pytest.approx(float(matrix.square().mean()), rel=0.05)
    assert shared_energy(first, torch.ones_like(first)) == 0


def test_a_run_whose_target_is_noise_says_so_and_trains_without_it(noise_run, uncolored):
    folder, outcome = noise_run
    assert "trains without coloring" in outcome.out
    assert json.loads((folder / "summary.json").read_text())["target"]["withheld"]
    assert largest_gap(encoder(folder), uncolored) == 0
    assert all(row["coloring"] > 0 for row in read_metrics(folder / "metrics.jsonl"))


@pytest.mark.parametrize(
    ("settings", "colors"),
    [
        ({"coloring.target": "noise"}, True),
        ({"coloring.target": "noise", "target.require_signal": "always"}, False),
        ({"target.kind": "identity", "target.require_signal": "always"}, True),
        ({"target.require_signal": "never"}, True),
        ({"target.epochs": 1}, True),
        ({"target.epochs": 15, "coloring.decay": True}, False),
    ],
    ids=["a file", "a tested file", "a control", "no test", "a stage cut short", "a full stage"],
)
def test_only_noise_that_the_user_chose_is_used(
    copies, noise_run, uncolored, tmp_path, settings, colors
):
    if "coloring.target" in settings:
        settings = settings | {"coloring.target": noise_run[0] / "target.safetensors"}
    with_default_stage("train", copies, tmp_path, settings)
    assert (largest_gap(encoder(tmp_path), uncolored) > 0) == colors


def test_a_lost_target_that_is_put_back_stays_withheld(copies, noise_run, uncolored, tmp_path):
    folder = tmp_path / "run"
    with_default_stage("train", copies, folder, {"run.stop_after_steps": 3})
    spare = shutil.move(folder / "target.safetensors", tmp_path / "spare.safetensors")
    with_default_stage("train", copies, folder, {"coloring.target": spare})
    assert largest_gap(encoder(folder), uncolored) == 0


def test_a_run_that_goes_on_from_a_withheld_target_withholds_it(noise_run, tmp_path):
    folder = shutil.copytree(noise_run[0], tmp_path / "run")
    advice = dcfast("train", "--cfg", folder / "config.toml", "--train.epochs", 3).err
    outcome = dcfast(*shlex.split(advice.partition("encoder: dcfast")[2]))
    assert outcome.code == 0, outcome.err
    assert "trains without coloring" in outcome.out


@pytest.mark.parametrize(("built", "wanted"), [("auto", "cross"), ("cross", "auto")])
def test_a_target_of_the_other_correlation_is_refused(images, tmp_path, built, wanted):
    settings = {"coloring.correlation": built, "target.epochs": 1}
    with_default_stage("target", images, tmp_path / "built", settings)
    given = {"coloring.target": tmp_path / "built/target.safetensors"}
    outcome = train_tiny(
        images, tmp_path / "run", given | {"coloring.correlation": wanted}, fails=True
    )
    assert outcome.code == 1
    assert f"holds {built}-correlations, but coloring.correlation is {wanted}" in outcome.err
    assert not (tmp_path / "run").exists()
    train_tiny(images, tmp_path / "run", given | {"coloring.correlation": built})
