"""Files that commit d812d6f wrote still open. `tests/fixtures/format_1.sh` says how it did."""

import json
import shutil
import tarfile
import tomllib

import numpy as np
import pytest
import tomli_w
import torch
from PIL import Image
from safetensors.torch import load_file

import dcfast as api
from dcfast.artifacts.metrics import read_metrics
from dcfast.config.keys import flatten
from dcfast.config.parts import Feeding
from dcfast.loading import training_loader
from dcfast.runs.folder import RunFolder
from dcfast.runs.upgrades import implied_settings
from dcfast.runtime.world import World
from dcfast_kernels import ColoringTarget
from dcfast_loaders import open_dataset
from support.pictures import write_photos
from support.runs import REPOSITORY, assert_refused, dcfast, snapshot, study_jobs_in_this_process

IMPLIED = implied_settings(1, {"method.correlation": "cross"})


@pytest.fixture
def old(tmp_path, monkeypatch):
    with tarfile.open(REPOSITORY / "tests/fixtures/format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for run in ("stopped", "finished"):
        (tmp_path / run / ".lock").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def original_command(old, run, *flags):
    return dcfast(*(old / "command.txt").read_text().split(), "--run.dir", run, *flags)


def by_its_settings(old, run, *flags):
    return dcfast("train", "--cfg", old / run / "config.toml", "--data.root", "images", *flags)


@pytest.mark.parametrize(
    "commands",
    [
        (original_command, original_command, by_its_settings),
        (by_its_settings, original_command),
        (by_its_settings,),
    ],
    ids=lambda commands: ", ".join(command.__name__ for command in commands),
)
def test_the_stopped_run_resumes_to_its_own_ending(old, commands):
    for number, command in enumerate(commands, start=1):
        stop = ["--run.stop_after_steps", 4 + 2 * number] if number < len(commands) else []
        outcome = command(old, "stopped", *stop)
        assert "resuming after step" in outcome.out, outcome.err
    ours, theirs = RunFolder(old / "stopped"), RunFolder(old / "finished")
    torch.testing.assert_close(
        load_file(ours.encoder), load_file(theirs.encoder), rtol=1e-4, atol=1e-5
    )
    for name in ("step", "lr", "loss", "coloring"):
        expected = [row[name] for row in read_metrics(theirs.metrics)]
        assert [row[name] for row in read_metrics(ours.metrics)] == pytest.approx(expected, 1e-4)
    assert IMPLIED.items() <= flatten(ours.read_config()).items()


def test_the_stopped_run_goes_on_without_the_files_that_its_release_passed_over(old):
    for name in ("train/cat/1.heic", "train/dog/0.DCM", "val/cat/2.heic"):
        shutil.copy(old / "images/val/dog/0.png", old / "images" / name)
    (old / "images/train/cat/IM0001").write_bytes(bytes(128) + b"DICM")
    assert len(open_dataset(old / "images").train) == 83
    assert "resuming after step" in original_command(old, "stopped").out
    ours, theirs = (load_file(RunFolder(old / run).encoder) for run in ("stopped", "finished"))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_the_stopped_run_is_guarded(old):
    before = snapshot(old / "stopped")
    flagged = original_command(old, "stopped", "--optimizer.batch_power", 0.25)
    assert_refused(flagged, "optimizer.batch_power is 1.0 there and 0.25 here")
    assert_refused(by_its_settings(old, "stopped", "--data.hold_out"), "other training images")
    assert snapshot(old / "stopped") == before
    edited = shutil.copytree(old / "stopped", old / "edited") / "config.toml"
    edited.write_text(edited.read_text().replace("seed = 0", "seed = 5"))
    assert_refused(by_its_settings(old, "edited"), "run.seed 0, not 5")
    shutil.rmtree(old / "stopped/checkpoints")
    assert_refused(original_command(old, "stopped"), "no checkpoint")


def test_the_finished_run_is_left_as_it_is_and_can_be_scored_and_gone_on_from(old):
    before = snapshot(old / "finished")
    assert "already finished" in original_command(old, "finished").out
    assert snapshot(old / "finished") == before
    assert IMPLIED.items() <= flatten(RunFolder(old / "finished").read_config()).items()
    assert dcfast("eval", "knn", "finished", "--data.root", "images").code == 0
    stored = json.loads((old / "finished/summary.json").read_text())["knn_top1"]
    assert json.loads((old / "finished/eval/knn.json").read_text())["top1"] == stored
    shown = by_its_settings(old, "finished", "--train.epochs", 3).err.partition(": dcfast ")[2]
    assert dcfast(*shown.split()).code == 0
    assert RunFolder(old / "finished-2").is_finished()


def test_a_run_with_statistics_on_the_scale_of_255_resumes_and_its_encoder_serves(old):
    """That release took them. The run is edited to be one of those, which E's record shows too."""
    run, mean = RunFolder(old / "stopped"), [123.0, 116.0, 103.0]
    settings = tomllib.loads(run.config.read_text())
    settings["data"]["mean"] = mean
    run.config.write_text(tomli_w.dumps(settings))
    target = ColoringTarget.load(run.target)
    target.provenance["settings"]["data.mean"] = mean
    target.save(run.target)
    assert "resuming after step 4" in by_its_settings(old, "stopped").out
    assert run.is_finished()
    assert dcfast("eval", "knn", run.encoder, "--data.root", "images").code == 0
    anew = ["--run.dir", "new", "--run.stop_after_steps", 1]
    assert_refused(by_its_settings(old, "stopped", *anew), "data.mean", "by 255")
    assert by_its_settings(old, "stopped", *anew, "--model.weights", run.path).code == 0


def test_the_target_starts_the_run_that_it_started_then(old):
    path = old / "finished/target.safetensors"
    assert torch.equal(ColoringTarget.load(path).dense(), load_file(path)["matrix"])
    flags = ["--run.dir", "new", "--coloring.target", path, "--run.stop_after_steps", 1]
    assert by_its_settings(old, "finished", *flags).code == 0
    ours, theirs = (read_metrics(old / run / "metrics.jsonl")[0] for run in ("new", "finished"))
    assert ours["coloring"] == pytest.approx(theirs["coloring"], rel=1e-4)


@pytest.mark.parametrize("encoder", ["finished", "export.safetensors", "export.onnx"])
def test_an_encoder_gives_the_features_that_it_gave_then(old, encoder):
    assert dcfast("embed", encoder, "images/val", "--out", "now.npz").code == 0
    now, then = (np.load(old / name)["features"] for name in ("now.npz", "features.npz"))
    np.testing.assert_allclose(now, then, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("encoder", ["finished", "export.onnx"])
def test_an_encoder_scales_sixteen_bits_by_their_whole_range_as_it_did_then(old, encoder):
    levels = np.random.RandomState(0).randint(0, 16, (32, 32))
    Image.fromarray(levels.astype(np.uint8)).save("shallow.png")
    Image.fromarray(257 * levels.astype(np.uint16)).save("deep.png")
    assert dcfast("embed", encoder, "shallow.png", "--out", "shallow.npz").code == 0
    assert "--data.range=" in dcfast("embed", encoder, "deep.png", "--out", "deep.npz").out
    assert np.array_equal(np.load("deep.npz")["features"], np.load("shallow.npz")["features"])


def test_an_encoder_and_its_run_decode_large_images_whole_as_they_did_then(old):
    photo = write_photos(old / "photos", 16) / "class0/0.jpg"
    Image.open(photo).resize((1803, 1201)).save(photo)
    encoder = api.load_encoder("finished")
    expected = encoder(encoder.preprocess(photo)[None]).detach().numpy()
    np.testing.assert_allclose(api.embed("finished", photo)[0], expected, rtol=1e-4, atol=1e-5)
    config, split = RunFolder(old / "stopped").read_config(), open_dataset("photos").train
    with training_loader(Feeding.of(config), split, World(), views=1) as loader:
        assert loader.job.read(list(split.names).index("photos/class0/0.jpg")).shape[2] == 1803


def test_the_pack_holds_the_images_and_their_labels(old):
    packed, loose = open_dataset(old / "pack"), open_dataset(old / "images")
    assert packed.classes == ("cat", "dog")
    for ours, theirs, count in [(packed.train, loose.train, 80), (packed.val, loose.val, 8)]:
        assert ours.labels.tolist() == [0] * (count // 2) + [1] * (count // 2)
        assert all(torch.equal(ours.read(n), theirs.read(n)) for n in range(count))
    assert packed.train.format_1_fingerprint == loose.train.format_1_fingerprint


def test_a_study_goes_on_with_the_target_that_its_runs_began_with(old, monkeypatch):
    target = old / "study/.targets/0123456789ab/target.safetensors"
    target.parent.mkdir(parents=True)
    shutil.copy(old / "stopped/target.safetensors", target)
    run = RunFolder(shutil.copytree(old / "stopped", old / "study/a/seed-0"))
    settings = run.config.read_text().replace("[coloring]", f'[coloring]\ntarget = "{target}"')
    run.config.write_text(settings)

    monkeypatch.setattr("dcfast.study.runner.run_jobs", study_jobs_in_this_process)
    _, _, recipe, *flags = (old / "command.txt").read_text().split()
    (old / "study.toml").write_text(f'recipe = "{recipe}"\nseeds = [0]\n[arms.a]')
    assert dcfast("study", "study.toml", "--run.dir", "study", *flags).code == 0
    assert run.is_finished()
    assert list(target.parent.parent.iterdir()) == [target.parent]
