"""A run is bound to what it was made from, and no command replaces its work."""

import json
import os
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from dcfast.artifacts.metrics import read_metrics
from dcfast.errors import UserError
from dcfast.runs.folder import RunFolder, prepare_output
from dcfast_kernels import ColoringTarget
from support.runs import (
    assert_refused,
    dcfast,
    largest_gap,
    snapshot,
    tiny_flags,
    train_tiny,
    write_images,
)

STOP = {"run.stop_after_steps": 3}


@pytest.fixture(scope="module")
def stopped_once(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    train_tiny(images, folder, STOP)
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return RunFolder(shutil.copytree(stopped_once, tmp_path / "run"))


@pytest.fixture
def finished(finished_run, tmp_path):
    return RunFolder(shutil.copytree(finished_run, tmp_path / "finished"))


def assert_not_resumed(folder, *phrases, flags=()):
    before = snapshot(folder.path)
    assert_refused(dcfast("train", "--cfg", folder.config, *flags), *phrases)
    assert snapshot(folder.path) == before


def assert_same_encoder(first, second):
    assert largest_gap(*(load_file(run / "encoder.safetensors") for run in (first, second))) == 0


def test_an_edit_to_the_run_s_own_settings_is_refused_by_name(images, stopped):
    stopped.config.write_text(stopped.config.read_text().replace("seed = 0", "seed = 5"))
    assert_not_resumed(stopped, "run.seed is 0 there and 5 here")
    assert stopped.read_config().run.seed == 0
    assert_refused(train_tiny(images, stopped.path, {"run.seed": 5}, fails=True), "run.seed")


def test_a_copy_advances_and_its_original_does_not(stopped_once, stopped, finished_run):
    before = snapshot(stopped_once)
    stopped.update_record(mine=7)
    assert "resuming after step 3" in dcfast("train", "--cfg", stopped.config).out
    assert_same_encoder(stopped.path, finished_run)
    assert snapshot(stopped_once) == before
    assert stopped.read_record().mine == 7


@pytest.mark.parametrize(
    "removed",
    [[], ["encoder.safetensors", "summary.json"]],
    ids=["stopped at a step", "stopped by a signal"],
)
def test_a_run_without_its_checkpoints_is_not_started_again(stopped, removed):
    shutil.rmtree(stopped.checkpoint_folder)
    for name in removed:
        (stopped.path / name).unlink()
    assert_not_resumed(stopped, "no checkpoint", "--run.dir")


def crash_in_step_3(monkeypatch, stage):
    from dcfast.engine import reporter

    def append(path, row, real=reporter.append_metrics):
        if path.name == stage and row["step"] >= 3:
            raise UserError("The power failed.")
        real(path, row)

    monkeypatch.setattr(reporter, "append_metrics", append)


def test_a_run_that_died_before_its_first_checkpoint_begins_again(
    images, finished_run, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        crash_in_step_3(patch, "metrics.jsonl")
        assert "power failed" in train_tiny(images, tmp_path, fails=True).err
    assert len(read_metrics(tmp_path / "metrics.jsonl")) == 2
    train_tiny(images, tmp_path)
    assert_same_encoder(tmp_path, finished_run)


def test_a_target_stage_without_its_checkpoints_is_not_started_again(images, tmp_path, monkeypatch):
    crash_in_step_3(monkeypatch, "target_metrics.jsonl")
    outcome = train_tiny(images, tmp_path, {"checkpoint.every_steps": 2}, fails=True)
    assert "power failed" in outcome.err
    shutil.rmtree(tmp_path / "checkpoints")
    assert_not_resumed(RunFolder(tmp_path), "no checkpoint")


def test_another_run_s_checkpoint_is_refused(images, stopped, tmp_path):
    train_tiny(images, tmp_path / "other", STOP | {"optimizer.lr": 0.01})
    shutil.copy(RunFolder(tmp_path / "other").checkpoints.path(3), stopped.checkpoint_folder)
    assert_refused(train_tiny(images, stopped.path, fails=True), "another run's checkpoint")


def test_a_replaced_target_is_refused(stopped, finished_run, tmp_path):
    own = shutil.move(stopped.target, tmp_path / "own.safetensors")
    assert_not_resumed(stopped, "target.safetensors is missing")
    provenance = ColoringTarget.load(own).provenance
    ColoringTarget(torch.eye(20), provenance=provenance).save(other := tmp_path / "other")
    assert_not_resumed(stopped, "not the one", flags=["--coloring.target", other])
    shutil.copy(other, stopped.target)
    assert_not_resumed(stopped, "target.safetensors is not the target")
    assert_not_resumed(stopped, "not the target", flags=["--coloring.target", other])
    withheld = ColoringTarget.load(own)
    withheld.provenance["withheld"] = True
    withheld.save(stopped.target)
    assert_not_resumed(stopped, "target.safetensors is not the target")
    stopped.target.unlink()
    assert dcfast("train", "--cfg", stopped.config, "--coloring.target", own).code == 0
    assert_same_encoder(stopped.path, finished_run)


def test_a_built_target_serves_any_pretraining_that_it_fits(images, tmp_path):
    assert dcfast("target", "--cfg", "small_cpu", *tiny_flags(images, tmp_path)).code == 0
    assert_refused(train_tiny(images, tmp_path, {"run.seed": 1}, fails=True), "run.seed")
    outcome = train_tiny(images, tmp_path, {"train.epochs": 1})
    assert (outcome.code, "target: " in outcome.out) == (0, False)


def test_an_edit_to_any_image_is_refused_and_a_moved_data_set_resumes(tmp_path):
    images = write_images(tmp_path / "images", train=50, size=16)
    folder = RunFolder(tmp_path / "run")
    train_tiny(images, folder.path, STOP | {"coloring.weight": 0, "eval.knn": False})
    for name in ["train/class0/1.png", "train/class0/10.png", "val/class3/2.png"]:
        original = (images / name).read_bytes()
        Image.new("RGB", (16, 16), "red").save(images / name)
        what = "other validation images" if name.startswith("val") else "other training images"
        assert_not_resumed(folder, what)
        (images / name).write_bytes(original)
    moved = shutil.copytree(images, tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(images)
    assert "resuming after" in dcfast("train", "--cfg", folder.config, "--data.root", moved).out


def test_a_run_on_paths_that_are_not_utf_8_resumes(images, tmp_path):
    root = shutil.copytree(images, tmp_path / os.fsdecode(b"caf\xe9"))
    folder = RunFolder(tmp_path / os.fsdecode(b"r\xfcn"))
    train_tiny(root, folder.path, STOP | {"coloring.weight": 5e-4})
    assert "resuming after step 3" in dcfast("train", "--cfg", folder.config).out
    assert (folder.is_finished(), folder.read_config().data.root) == (True, root)


def test_no_output_replaces_a_run_s_file(images, finished, finished_run, tmp_path):
    before = snapshot(finished.path)
    (link := tmp_path / "link.png").symlink_to(finished.encoder)
    for words in [
        ["embed", finished.path, images / "val", "--out", finished.encoder],
        ["report", finished.path, "--out", finished.record],
        ["export", finished_run, "--format", "onnx", "--out", finished.checkpoints.path(8)],
        ["preview", "--cfg", "small_cpu", "--data.root", images, "--out", link],
    ]:
        assert_refused(dcfast(*words, "--force"), "a part of the run", finished.path)
    for path in [*finished.entries(), *before, finished.path / "eval" / "knn.json"]:
        with pytest.raises(UserError, match="a part of the run"):
            prepare_output(path, force=True)
    assert snapshot(finished.path) == before
    prepare_output(finished.path / "report.html", force=False)


def test_a_finished_run_whose_encoder_was_moved_says_so(images, finished, finished_run, tmp_path):
    finished.encoder.rename(tmp_path / "mine.safetensors")
    cause = "has finished, but encoder.safetensors is missing"
    assert_refused(dcfast("eval", "knn", finished.path), cause)
    assert cause in train_tiny(images, finished.path).out
    assert_same_encoder(finished.path, finished_run)
    finished.encoder.unlink()
    shutil.rmtree(finished.checkpoint_folder)
    assert_not_resumed(finished, cause, "last checkpoint")


def test_a_record_that_lacks_an_entry_is_named(stopped):
    record = json.loads(stopped.record.read_text())
    del record["settings"]
    stopped.record.write_text(json.dumps(record))
    assert_not_resumed(stopped, "run.json is damaged")
