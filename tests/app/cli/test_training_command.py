"""`dcfast train` as a user meets it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.neighbors import KNeighborsClassifier

from dcfast import embed
from dcfast.artifacts.metrics import read_metrics
from dcfast_kernels import ColoringTarget
from support.runs import assert_refused, dcfast, snapshot, train_tiny, write_images

RECOMPUTED = {"model.backbone": "test_efficientnet", "train.activation_checkpointing": True}


def test_a_run_leaves_its_files(finished_run):
    summary = json.loads((finished_run / "summary.json").read_text())
    assert (summary["finished"], summary["world_size"], summary["zero_stage"]) == (True, 1, 0)
    rows = read_metrics(finished_run / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 9))
    for row in rows:
        coloring = summary["coloring_weight"] * row["coloring"]
        assert row["loss"] == pytest.approx(row["whitening"] + coloring)
    assert "blocks.0.conv.weight" in load_file(finished_run / "encoder.safetensors")
    assert (finished_run / "config.toml").is_file()


def test_the_summary_s_score_is_scikit_learn_s_for_the_stored_encoder(images, finished_run):
    """Eight steps learn nothing that shows. `test_learning.py` is the test of that."""
    (bank, labels), (queries, truth) = (
        (features, [Path(path).parent.name for path in paths])
        for features, paths in (embed(finished_run, images / name) for name in ("train", "val"))
    )
    peer = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    summary = json.loads((finished_run / "summary.json").read_text())
    assert summary["knn_top1"] == 100 * peer.fit(bank, labels).score(queries, truth)


def test_the_fast_kernels_train_as_the_formula_does(images, finished_run, tmp_path):
    train_tiny(images, tmp_path, {"engine.kernels": "reference", "run.stop_after_steps": 3})
    fast, plain = (read_metrics(run / "metrics.jsonl")[:3] for run in (finished_run, tmp_path))
    for term in ("whitening", "coloring"):
        assert [r[term] for r in fast] == pytest.approx([r[term] for r in plain], rel=1e-3)


def test_a_run_goes_through_the_triton_kernels(images, tmp_path):
    """With its target stage, on 16 images, since the interpreter takes a sixth of a second each."""
    settings = {"train.batch_size": 8, "run.stop_after_steps": 1}
    for name in ("torch", "triton"):
        train_tiny(images / "train/class0", tmp_path / name, settings | {"engine.kernels": name})
    fast, fused = (
        read_metrics(tmp_path / name / "metrics.jsonl")[0] for name in ("torch", "triton")
    )
    assert fused["loss"] == pytest.approx(fast["loss"], rel=1e-4)


def test_weight_0_turns_coloring_off_and_leaves_the_rest_alike(images, finished_run, tmp_path):
    train_tiny(images, tmp_path, {"coloring.weight": 0})
    plain, colored = (read_metrics(run / "metrics.jsonl") for run in (tmp_path, finished_run))
    assert "coloring" not in plain[0]
    assert plain[0]["whitening"] == colored[0]["whitening"]
    assert plain[-1]["whitening"] != colored[-1]["whitening"]
    assert not (tmp_path / "target.safetensors").exists()


@pytest.mark.parametrize("sections", [["coloring"], ["method"], ["coloring", "method"]], ids=str)
def test_auto_correlation_is_a_setting_for_each_matrix(images, tmp_path, sections):
    settings = {f"{section}.correlation": "auto" for section in sections}
    train_tiny(images, tmp_path, settings)
    matrix = ColoringTarget.load(tmp_path / "target.safetensors").dense()
    assert torch.allclose(matrix, matrix.T, atol=1e-5) == ("coloring" in sections)


def test_a_flat_folder_trains_and_skips_knn(images, tmp_path):
    outcome = train_tiny(images / "train/class0", tmp_path)
    assert "kNN after training is skipped" in outcome.out
    assert json.loads((tmp_path / "summary.json").read_text())["knn_top1"] is None


def test_class_folders_with_no_validation_split_are_scored(images, tmp_path):
    train_tiny(images / "train", tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["knn_top1"] > 25


def test_a_finished_run_is_left_as_it_is_though_its_data_has_moved(images, finished_run, tmp_path):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    before = snapshot(folder)
    outcome = train_tiny(shutil.copytree(images, tmp_path / "moved"), folder, {"run.log_every": 3})
    assert outcome.code == 0
    assert "already finished" in outcome.out
    assert snapshot(folder) == before


def test_a_different_run_is_refused_by_name(images, finished_run, tmp_path):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    before = snapshot(folder)
    outcome = train_tiny(images, folder, {"train.epochs": 3, "run.seed": 1}, fails=True)
    assert_refused(outcome, "train.epochs is 2 there and 3 here", "run.seed", "--run.dir")
    other = write_images(tmp_path / "other", train=15)
    assert_refused(train_tiny(other, folder, fails=True), "other training images")
    assert snapshot(folder) == before


def test_another_program_s_files_are_not_overwritten(images, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    assert_refused(train_tiny(images, tmp_path, fails=True), "already holds metrics.jsonl")
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_a_run_in_a_newer_format_is_not_touched(images, finished_run, tmp_path):
    record = shutil.copytree(finished_run, tmp_path / "run") / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    assert_refused(train_tiny(images, record.parent, fails=True), "format 99", "upgrade dcfast")


def test_bad_input_is_refused_before_anything_is_written(images, tmp_path):
    folder = tmp_path / "run"
    (tmp_path / "empty").mkdir()
    narrow, text = tmp_path / "narrow.safetensors", tmp_path / "text.safetensors"
    ColoringTarget(torch.eye(7)).save(narrow)
    text.write_text("not a target")
    for root, settings, phrases in [
        (tmp_path / "absent", {}, [tmp_path / "absent", "--data.root"]),
        (tmp_path / "empty", {}, [tmp_path / "empty"]),
        (images, {"train.batch_size": 256}, [images, "64", "256"]),
        (images, {"coloring.target": narrow}, ["7 wide", "coloring.width is 20"]),
        (images, {"coloring.target": text}, [text, "safetensors"]),
        (images, {"coloring.tap": 9}, ["coloring.tap", "1 to 4"]),
        (images, RECOMPUTED, ["train.activation_checkpointing", "train.micro_batch_size"]),
        (images, {"data.mean": "123,116,103"}, ["data.mean", "by 255"]),
        (images, {"data.std": "58,57,57"}, ["data.std", "by 255"]),
        (images, {"train.epoch": 9}, ["train.epochs"]),
    ]:
        assert_refused(train_tiny(root, folder, settings, fails=True), *phrases)
        assert not folder.exists()
    assert_refused(train_tiny(images, text / "run", fails=True), text)


def test_the_imagenet_recipe_says_how_to_set_its_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = dcfast("train", "--cfg", "r18_in1k.toml", "--engine.zero_stage", 0)
    assert_refused(outcome, "data/imagenet", "Set data.root")
    assert not list(tmp_path.iterdir())
