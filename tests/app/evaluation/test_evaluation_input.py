"""What can be evaluated, and what is refused."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dcfast.engine.batchnorm import synchronise_batchnorm
from dcfast.evaluation.detection.detector import find_levels
from dcfast.evaluation.encoders import open_eval_encoder
from dcfast.runtime.world import World
from support.evaluating import refusal, run_eval, scored, write_encoder
from support.runs import dcfast, train_tiny


@pytest.fixture
def unpretrained_timm(monkeypatch):
    """timm's own models and cards, with nothing downloaded."""
    create = timm.create_model

    def without_weights(name, *, pretrained, **options):
        assert pretrained
        torch.manual_seed(0)
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", without_weights)


@pytest.mark.usefixtures("unpretrained_timm")
@pytest.mark.parametrize("name", ["timm/test_resnet.r160_in1k", "test_vit"])
def test_a_timm_model_is_evaluated_by_name(name, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = dcfast("eval", "knn", name, "--data.root", images, "--data.image_size", 32)
    assert outcome.code == 0, outcome.err
    path = tmp_path / "runs" / f"timm-{name.removeprefix('timm/')}" / "eval" / "knn.json"
    assert json.loads(path.read_text())["images"] == 16


@pytest.mark.usefixtures("unpretrained_timm")
def test_a_transformer_is_refused_as_a_detectors_backbone(tmp_path):
    outcome = run_eval("detect", "test_vit", tmp_path, {"data.root": tmp_path})
    assert "convolutional" in refusal(outcome)


@pytest.mark.usefixtures("unpretrained_timm")
def test_a_timm_model_keeps_its_activations_when_its_norms_are_synchronised():
    original = timm.create_model("test_efficientnet", pretrained=True, num_classes=0).eval()
    encoder = open_eval_encoder("test_efficientnet")
    synchronise_batchnorm(encoder.network, World(0, 2))
    batch = torch.randn(2, 3, 32, 32)
    assert torch.equal(encoder.network(batch), original(batch))
    assert [level.stride for level in find_levels(encoder)] == [4, 8, 16, 32]


def test_a_failed_download_is_one_message(images, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr(timm, "create_model", offline)
    assert "no network" in refusal(run_eval("knn", "resnet18", tmp_path, {"data.root": images}))


def test_a_files_results_go_beside_it(images, tmp_path):
    encoder = write_encoder(tmp_path / "mine.safetensors")
    assert "--data.root" in refusal(dcfast("eval", "knn", encoder))
    assert dcfast("eval", "knn", encoder, "--data.root", images).code == 0
    assert (tmp_path / "mine.safetensors.eval" / "knn.json").exists()


def test_a_renamed_key_is_an_error(images, tmp_path):
    path = write_encoder(tmp_path / "encoder.safetensors")
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = load_file(path)
    name = next(iter(tensors))
    tensors[f"module.{name}"] = tensors.pop(name)
    save_file(tensors, tmp_path / "renamed.safetensors", metadata)
    outcome = run_eval("knn", tmp_path / "renamed.safetensors", tmp_path, {"data.root": images})
    assert "damaged" in refusal(outcome)


def test_an_unfinished_run_is_refused(images, tmp_path):
    settings = {"run.stop_after_steps": 2, "coloring.weight": 0, "eval.knn": False}
    train_tiny(images, tmp_path / "run", settings)
    assert "has not finished" in refusal(run_eval("knn", tmp_path / "run", tmp_path))
    export = dcfast("export", tmp_path / "run", "--format", "onnx", "--out", tmp_path / "a.onnx")
    assert "has not finished" in refusal(export)


@pytest.mark.parametrize("name", ["encoder.safetensors", "config.toml", "run.json"])
def test_a_damaged_run_is_refused_by_file(name, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / name).write_bytes((run / name).read_bytes()[:11])
    assert name in refusal(dcfast("eval", "linear", run))
    assert not (run / "eval").exists()


@pytest.mark.parametrize("task", ["knn", "linear", "finetune"])
def test_images_without_labels_are_refused(task, finished_run, images, tmp_path):
    outcome = run_eval(task, finished_run, tmp_path, {"data.root": images / "train" / "class0"})
    assert "no labels" in refusal(outcome)


def test_without_a_validation_split_a_fifth_is_scored(finished_run, images, tmp_path):
    data = shutil.copytree(images / "train", tmp_path / "pictures")
    result = scored("knn", finished_run, tmp_path / "eval", {"data.root": data})
    assert (result["images"], result["train_images"]) == (13, 51)
    assert "fifth" in result["scored_on"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"eval.step": 3}, "Did you mean 'eval.steps'"),
        ({"eval.label_fraction": 0}, "eval.label_fraction cannot be"),
        ({"eval.protocol": "slow"}, "eval.protocol cannot be"),
        ({"method.alpha": 1}, "pre-training"),
        ({"data.root": "nowhere"}, "There are no images"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(
    settings, words, finished_run, tmp_path
):
    assert words in refusal(run_eval("linear", finished_run, tmp_path / "eval", settings))
    assert not (tmp_path / "eval").exists()


def test_a_setting_of_another_evaluation_gets_a_warning(finished_run, tmp_path):
    assert (
        "eval.steps has no effect" in run_eval("knn", finished_run, tmp_path, {"eval.steps": 3}).out
    )


def test_a_name_that_is_nothing_and_a_pickle_are_refused(images, tmp_path):
    (tmp_path / "weights.pkl").write_bytes(b"")
    for source, words in (
        (tmp_path / "runs" / "typo", "neither"),
        (tmp_path / "weights.pkl", "pickle"),
    ):
        assert words in refusal(run_eval("knn", source, tmp_path, {"data.root": images}))


def test_a_foreign_file_in_the_results_place_is_kept(finished_run, tmp_path):
    (tmp_path / "knn.json").write_text("my notes")
    scored("knn", finished_run, tmp_path)
    assert [path.read_text() for path in tmp_path.glob("knn-*.json")] == ["my notes"]


def test_constant_features_get_a_warning_and_nans_an_error(images, tmp_path):
    flat = write_encoder(tmp_path / "flat.safetensors", change=torch.Tensor.zero_)
    assert (
        "collapsed"
        in run_eval("linear", flat, tmp_path, {"data.root": images, "eval.steps": 2}).out
    )
    broken = write_encoder(tmp_path / "nan.safetensors", change=lambda p: p.fill_(torch.nan))
    assert "not finite" in refusal(run_eval("knn", broken, tmp_path, {"data.root": images}))


def test_embed_writes_a_row_for_each_image(finished_run, images, tmp_path):
    assert dcfast("embed", finished_run, images / "val", "--out", tmp_path / "f.npz").code == 0
    arrays = np.load(tmp_path / "f.npz")
    assert sorted(arrays["paths"]) == sorted(map(str, (images / "val").rglob("*.png")))
    assert len(np.unique(arrays["features"], axis=0)) == 16
