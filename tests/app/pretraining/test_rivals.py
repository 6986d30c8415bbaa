"""A run is compared with every encoder that its user already had, and says which to use."""

import json
import shutil

import pytest
import torch

import dcfast as api
from dcfast.pretraining.comparison import compare
from support.runs import TINY, dcfast, train_tiny, write_images
from support.weights import timm_folder

PLAIN = {"coloring.weight": 0, "train.epochs": 1}


def hits(count):
    return [1] * count + [0] * (100 - count)


@pytest.mark.parametrize(
    ("scores", "use"),
    [
        ({"knn": 50, "teacher_knn": 55}, "result"),
        ({"knn": 50, "teacher_knn": 71}, "result"),
        ({"knn": 50, "teacher_knn": 90}, "teacher"),
        ({"knn": 50, "own_size_knn": 70}, "own_size"),
        ({"knn": 69, "teacher_knn": 71}, "start"),
        ({"knn": 80, "first_start_knn": 95, "teacher_knn": 90}, "first_start"),
    ],
)
def test_the_advice_is_the_best_encoder_that_the_result_has_not_beaten(scores, use):
    before = {key: hits(count) for key, count in scores.items()}
    assert compare(before, {"knn": hits(70)})["use"] == use


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def knn_of(encoder, images, out, size):
    settings = {"data.image_size": size, "data.fit": "squash"}
    return api.evaluate("knn", encoder, data=images, settings=settings, out=out)["top1"]


@pytest.fixture(scope="module")
def hard(tmp_path_factory):
    """With mixed labels, on which two encoders are unlikely to score the same."""
    root = write_images(tmp_path_factory.mktemp("hard") / "images", classes=4, train=6, val=8)
    for number, path in enumerate(sorted(root.rglob("*.png"))):
        path.rename(path.parents[1] / f"class{number % 4}" / f"moved{number}.png")
    return root


def test_the_teacher_is_scored_at_its_usual_size_and_has_its_own_verdict(
    hard, finished_run, tmp_path
):
    timm_folder(teacher := tmp_path / "teacher", "test_resnet")
    settings = PLAIN | {"model.weights": finished_run, "method.name": "distill"}
    settings |= {"method.teacher": teacher, "method.teacher_size": 32, "train.epochs": 2}
    train_tiny(hard, run := tmp_path / "run", settings | {"run.stop_after_steps": 1})
    expected = knn_of(teacher, hard, tmp_path / "alone", 224)
    shutil.rmtree(teacher)
    assert "the teacher" in train_tiny(hard, run, settings).out
    summary = summary_of(run)
    assert summary["comparison"]["teacher_knn"]["start"] == expected
    assert summary["encoders"]["teacher"]["image_size"] == 224

    rows = {"knn": [1, 9], "few_labels": [-1, 9], "teacher_knn": [-9, -1]}
    for name, interval in rows.items():
        summary["comparison"][name]["interval"] = interval
    (run / "summary.json").write_text(json.dumps(summary))
    assert dcfast("report", run, "--out", page := tmp_path / "page.html").code == 0
    for words in ("is better than the start", "no better than the start", "worse than the teacher"):
        assert words in page.read_text()


def test_a_transformer_that_was_resized_for_the_run_is_scored_at_its_own_size(hard, tmp_path):
    card = {"input_size": [3, 64, 64]}
    timm_folder(start := tmp_path / "download", "test_vit", card=card, img_size=64)
    train_tiny(hard, tmp_path / "run", PLAIN | {"model.weights": start, "data.fit": "squash"})
    summary = summary_of(tmp_path / "run")
    assert summary["encoders"]["own_size"]["image_size"] == 64
    assert summary["comparison"]["own_size_knn"]["start"] == knn_of(start, hard, tmp_path / "a", 64)


def test_a_continued_run_keeps_the_first_start(hard, tmp_path):
    timm_folder(start := tmp_path / "download", "test_resnet", card={"input_size": [3, 64, 64]})
    expected, weights = knn_of(start, hard, tmp_path / "alone", 64), start
    for name in ("first", "second", "third"):
        settings = PLAIN | {"model.weights": weights, "data.fit": "squash"}
        train_tiny(hard, weights := tmp_path / name, settings)
    assert summary_of(tmp_path / "first")["comparison"]["own_size_knn"]["start"] == expected
    assert "first_start" not in summary_of(tmp_path / "first")["encoders"]
    third = summary_of(tmp_path / "third")
    assert third["comparison"]["first_start_knn"]["start"] == expected
    assert third["encoders"]["first_start"]["source"].endswith("first/initial_encoder.safetensors")


def test_the_comparison_does_not_depend_on_how_the_weights_are_named(hard, tmp_path):
    torch.manual_seed(0)
    # The filter that a file with no configuration gets.
    timm_folder(folder := tmp_path / "folder", "test_resnet", card={"interpolation": "bicubic"})
    file = tmp_path / "elsewhere/plain.safetensors"
    file.parent.mkdir()
    shutil.copy(folder / "model.safetensors", file)
    found = []
    for weights in (folder, file.with_name(f"{file.name}#test_resnet")):
        settings = TINY | PLAIN | {"model.weights": weights, "run.stop_after_steps": 1}
        out = tmp_path / f"run-{weights.stem}"
        found.append(api.pretrain(hard, out, recipe="small_cpu", settings=settings)["comparison"])
    assert "own_size_knn" in found[0]
    assert found[0] == found[1]
