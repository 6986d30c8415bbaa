"""Files that commit e2b200c wrote still open. `tests/fixtures/format_2.sh` says how it did.

No image in them is square, and that release cut off their sides. `deep` holds 12 bits, which it
rounded to 8. `distill` holds out a fifth that misses the rarest class.
"""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dcfast as api
from dcfast.artifacts.metrics import read_metrics
from dcfast.runs.folder import RunFolder
from dcfast.study.design import load_study
from dcfast_loaders import open_dataset
from support.runs import REPOSITORY, assert_refused, dcfast, snapshot

IMAGES = {"coloring": "photos", "distill": "photos", "deep": "deep"}
TAUGHT = ["distill", "deep"]
# The other features are the same for every image. A head's BatchNorm cancels their bias, so its
# gradient is rounding alone. AdamW steps by that, and so differently on each kind of processor.
LIVE_FEATURES = 5


@pytest.fixture(autouse=True)
def old(tmp_path, monkeypatch):
    with tarfile.open(REPOSITORY / "tests/fixtures/format_2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for run in tmp_path.glob("runs/*/*/"):
        (run / ".lock").touch()
        # A run is bound to the path of its teacher, which has moved with it.
        for record in (run / "config.toml", run / "run.json"):
            record.write_text(record.read_text().replace("/tmp/v2/", f"{tmp_path}/"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DCFAST_CACHE", str(tmp_path / "cache"))


def original_command(name, *flags, run="stopped"):
    words = json.loads(Path("commands.json").read_text())[name].split()
    return dcfast(*words, "--run.dir", f"runs/{name}/{run}", *flags)


def by_its_settings(name, *flags):
    folder = f"runs/{name}/stopped"
    where = ["--data.root", IMAGES[name], "--run.dir", folder]
    return dcfast("train", "--cfg", f"{folder}/config.toml", *where, *flags)


def assert_resumed(outcome, step):
    assert f"resuming after step {step}" in outcome.out, outcome.err
    assert outcome.code == 0, outcome.err


def assert_has_its_own_ending(name):
    ours, theirs = (RunFolder(Path("runs", name, run)) for run in ("stopped", "finished"))
    columns = slice(LIVE_FEATURES if name in TAUGHT else None)
    weights = [load_file(run.encoder) for run in (ours, theirs)]
    torch.testing.assert_close(
        *(own | {"bn2.bias": own["bn2.bias"][columns]} for own in weights), rtol=1e-4, atol=1e-5
    )
    for column in ("step", "lr", "loss"):
        expected = [row[column] for row in read_metrics(theirs.metrics)]
        assert [row[column] for row in read_metrics(ours.metrics)] == pytest.approx(expected, 1e-4)
    now, then = (json.loads((run.path / "summary.json").read_text()) for run in (ours, theirs))
    assert now["knn"]["confusion"] == then["knn"]["confusion"]
    assert_gives_its_features(ours.path, name, columns)


def assert_gives_its_features(encoder, name, columns=slice(None)):
    then = np.load(f"runs/{name}/features.npz")
    features, paths = api.embed(encoder, IMAGES[name])
    assert list(paths) == then["paths"].tolist()
    np.testing.assert_allclose(
        features[:, columns], then["features"][:, columns], rtol=1e-4, atol=1e-5
    )
    assert np.ptp(features[:, LIVE_FEATURES:], axis=0).max() < 1e-5


@pytest.mark.parametrize("name", IMAGES)
def test_a_stopped_run_resumes_twice_to_its_own_ending(name):
    assert_resumed(original_command(name, "--run.stop_after_steps", 5), 3)
    assert_resumed(by_its_settings(name), 5)
    assert_has_its_own_ending(name)


def test_a_stopped_run_goes_on_without_the_arrays_that_its_release_passed_over():
    np.save("photos/owl/frame.npy", np.zeros((16, 16, 3), np.uint8))
    assert_resumed(by_its_settings("distill"), 3)
    Path("photos/owl/frame.npy").unlink()
    assert_has_its_own_ending("distill")


@pytest.mark.parametrize("name", TAUGHT)
def test_lost_teacher_features_come_back_from_the_cache_of_that_release(name):
    RunFolder(Path("runs", name, "stopped")).teacher_features.unlink()
    outcome = original_command(name)
    assert_resumed(outcome, 3)
    assert "0 are left" in outcome.out
    assert_has_its_own_ending(name)


def test_a_stopped_run_gains_no_adapter_from_today_s_recipe():
    recipe = Path("runs/distill/stopped/config.toml").read_text() + "\n[adapter]\nrank = 8\n"
    Path("today.toml").write_text(recipe)
    where = "--data.root", "photos", "--run.dir", "runs/distill/stopped"
    outcome = dcfast("train", "--cfg", "today.toml", *where)
    assert "adapter.rank 0" in outcome.out, outcome.err
    assert_has_its_own_ending("distill")


def test_a_stopped_run_cannot_change_to_whole_images_half_way():
    before = snapshot(Path("runs/distill/stopped"))
    assert_refused(original_command("distill", "--data.fit", "squash"), "data.fit")
    assert snapshot(Path("runs/distill/stopped")) == before


@pytest.mark.parametrize("name", IMAGES)
def test_a_finished_run_is_left_as_it_is(name):
    before = snapshot(Path("runs", name, "finished"))
    assert "already finished" in original_command(name, run="finished").out
    assert snapshot(Path("runs", name, "finished")) == before


@pytest.mark.parametrize("encoder", ["finished", "export.safetensors", "export.onnx"])
@pytest.mark.parametrize("name", TAUGHT)
def test_an_encoder_gives_the_features_that_it_gave_then(name, encoder):
    assert_gives_its_features(f"runs/{name}/{encoder}", name)


@pytest.mark.parametrize("name", TAUGHT)
def test_an_encoder_preprocesses_and_is_exported_as_it_was_then(name):
    then, encoder = np.load(f"runs/{name}/features.npz"), api.load_encoder(f"runs/{name}/finished")
    batch = torch.stack([encoder.preprocess(Path(path)) for path in then["paths"]])
    np.testing.assert_allclose(encoder(batch).detach(), then["features"], rtol=1e-4, atol=1e-5)
    export = ["export", f"runs/{name}/finished", "--format", "timm", "--out", "now.safetensors"]
    assert dcfast(*export).code == 0
    assert_gives_its_features("now.safetensors", name)


@pytest.mark.parametrize("name", TAUGHT)
def test_a_classifier_predicts_what_it_predicted_then(name):
    classifier = f"runs/{name}/finished/eval/linear.safetensors"
    assert dcfast("predict", classifier, IMAGES[name], "--out", "now.csv").code == 0
    now, then = (
        list(csv.reader(Path(path).read_text().splitlines()[1:]))
        for path in ("now.csv", f"runs/{name}/predictions.csv")
    )
    assert [row[:2] for row in now] == [row[:2] for row in then]
    assert [float(row[2]) for row in now] == pytest.approx([float(row[2]) for row in then], 1e-4)


def test_the_pack_holds_the_images_and_a_run_of_them_resumes_on_it():
    packed, loose = open_dataset(Path("pack")), open_dataset(Path("photos"))
    assert packed.classes == ("cat", "dog", "owl")
    assert packed.train.labels.tolist() == [0] * 22 + [1] * 14 + [2] * 4
    assert all(torch.equal(packed.train.read(n), loose.train.read(n)) for n in range(40))
    folder = ["--data.root", "pack", "--run.dir", "runs/coloring/stopped"]
    assert_resumed(dcfast("train", "--cfg", "runs/coloring/stopped/config.toml", *folder), 3)
    assert_has_its_own_ending("coloring")


def test_a_study_that_holds_such_a_run_crops_in_its_new_runs_too():
    Path("study.toml").write_text('recipe = "small_cpu"\nseeds = [0, 1]\n[arms.a]')

    def fits():
        (cell,) = load_study("study.toml", {"run.dir": "study"}).cells
        return [run.data.fit for run in cell.runs.values()]

    assert fits() == ["squash", "squash"]
    shutil.copytree("runs/coloring/stopped", "study/a/seed-0")
    assert fits() == ["crop", "crop"]
