"""A run can go on from another's encoder."""

import json
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file

from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runs.folder import RunFolder
from support.runs import (
    assert_refused,
    dcfast,
    largest_gap,
    last_checkpoint,
    snapshot,
    tiny_config,
    tiny_flags,
    train_tiny,
)

PLAIN = {"coloring.weight": 0, "eval.knn": False}


def summary(run):
    return json.loads((run / "summary.json").read_text())


def write_encoder(path, images, settings):
    spec = tiny_config(images, path, settings).encoder_spec
    StoredEncoder(spec.build(), spec, 1, 1).save(path)
    return path


def test_the_command_shown_for_more_epochs_works(images, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "my run")
    before = snapshot(run)
    moved = shutil.copytree(images, tmp_path / "it's moved")
    outcome = train_tiny(moved, run, {"train.epochs": 3}, fails=True)
    assert_refused(outcome, "has finished", "--model.weights")
    outcome = dcfast(*shlex.split(outcome.err.partition(": dcfast ")[2]))
    assert outcome.code == 0, outcome.err
    longer = tmp_path / "my run-2"
    assert (summary(longer)["finished"], summary(longer)["step"]) == (True, 4)
    assert summary(longer)["knn_top1_untrained"] == summary(run)["knn_top1"]
    assert RunFolder(longer).read_config().data.root == moved
    assert snapshot(run) == before


@pytest.mark.parametrize(
    ("method", "copies"),
    [({"method.name": "byol"}, "method.teacher"), ({"method.shared": False}, "second_encoder")],
    ids=["teacher", "twin"],
)
def test_every_copy_of_the_encoder_starts_from_the_weights(
    images, finished_run, tmp_path, method, copies
):
    still = {"model.weights": finished_run, "optimizer.lr": 1e-12, "run.stop_after_steps": 1}
    train_tiny(images, tmp_path, PLAIN | still | method)
    name = "blocks.3.conv.weight"
    found = {key: value for key, value in last_checkpoint(tmp_path).items() if key.endswith(name)}
    starts = [key for key in found if key.startswith(("model/encoder", f"model/{copies}"))]
    assert len(starts) == 2
    for key in starts:
        expected = load_file(finished_run / "encoder.safetensors")[name]
        torch.testing.assert_close(found[key], expected, rtol=0, atol=1e-7)


def test_the_weights_imply_what_the_recipe_says_otherwise(images, finished_run, tmp_path):
    settings = PLAIN | {"model.weights": finished_run, "data.image_size": 72, "train.epochs": 1}
    assert dcfast("train", "--cfg", "r18_tiny", *tiny_flags(images, tmp_path, settings)).code == 0
    source, config = RunFolder(finished_run).read_config(), RunFolder(tmp_path).read_config()
    assert (config.model.backbone, config.model.stem) == ("small", "small")
    assert (config.data.mean, config.data.std) == (source.data.mean, source.data.std)


def test_a_conflict_with_the_weights_is_refused(images, finished_run, tmp_path):
    folder = tmp_path / "run"
    transformer = write_encoder(tmp_path / "vit", images, {"model.backbone": "test_vit"})
    (text := tmp_path / "text").write_text("no encoder")
    for source, settings, phrase in [
        (finished_run, {"model.backbone": "resnet18"}, "model.backbone is resnet18"),
        (finished_run, {"model.stem": "standard"}, "model.stem is standard"),
        (finished_run, {"data.mean": ".5,.5,.5"}, "data.mean is"),
        (transformer, {"data.image_size": 48}, "--data.image_size 32"),
        (tmp_path / "absent", {}, "neither a run folder, nor a file, nor a timm model"),
        (finished_run / "target.safetensors", {}, "not a dcfast encoder"),
        (text, {}, "safetensors"),
    ]:
        outcome = train_tiny(images, folder, settings | {"model.weights": source}, fails=True)
        assert_refused(outcome, "model.weights", phrase)
        assert not folder.exists()


def test_a_run_is_bound_to_its_weights_and_outlives_their_source(images, finished_run, tmp_path):
    source = shutil.copy(finished_run / "encoder.safetensors", tmp_path / "source")
    folder, settings = tmp_path / "run", PLAIN | {"model.weights": source}
    train_tiny(images, tmp_path / "whole", settings)
    train_tiny(images, folder, settings | {"run.stop_after_steps": 3})
    before = snapshot(folder)
    assert_refused(train_tiny(images, folder, PLAIN, fails=True), "model.weights is", "unset here")
    write_encoder(source, images, {})
    assert_refused(
        train_tiny(images, folder, settings, fails=True), "other weights than it began with"
    )
    source.unlink()
    assert_refused(
        train_tiny(images, folder, PLAIN | {"model.weights": "typo"}, fails=True), "typo"
    )
    assert snapshot(folder) == before
    train_tiny(images, folder, settings | {"run.stop_after_steps": 5})
    assert "resuming after step 5" in dcfast("train", "--cfg", folder / "config.toml").out
    assert largest_gap(last_checkpoint(folder), last_checkpoint(tmp_path / "whole")) == 0
