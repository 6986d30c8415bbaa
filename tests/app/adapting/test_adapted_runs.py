"""Runs that end in an adapter: on several ranks, stopped, with any teachers, and put to use."""

import json
import shutil
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file

import dcfast as api
from dcfast.adapting import fit
from dcfast.artifacts.files import load_tensors
from dcfast.artifacts.metrics import read_metrics
from dcfast.data import fifth_of
from dcfast.evaluation import quantising
from dcfast.export.onnx_file import OnnxEncoder
from dcfast.models.adapter import Pooled
from dcfast_loaders import open_dataset
from support.evaluating import run_eval
from support.ranks import run_ranks
from support.runs import assert_refused, dcfast, largest_gap, run_jobs, train_tiny, write_images
from support.weights import timm_folder


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    place = tmp_path_factory.mktemp("adapted")
    write_images(place / "images", classes=5, train=10, val=6)
    # With some labels mixed, so that two encoders are unlikely to score the same.
    for number, path in enumerate(sorted(place.rglob("*.png"))[::3]):
        path.rename(path.parents[1] / f"class{number % 5}" / f"moved{number}.png")
    torch.manual_seed(0)
    timm_folder(place / "start", "test_resnet", card={"input_size": [3, 32, 32]})
    timm_folder(place / "teacher", "test_vit", card={"input_size": [3, 32, 32]}, img_size=32)
    return place


def settings(place, **changes):
    own = {"model.weights": place / "start", "data.fit": "squash", "adapter.rank": 8}
    own |= {"method.name": "distill", "method.teacher": place / "teacher", "coloring.weight": 0}
    own |= {"train.frozen_batchnorm": True, "train.frozen_stages": 0.6}
    own |= {"views.crop_scale": "0.9,1", "views.jitter": 0, "views.gray": 0, "views.flip": 0}
    return own | {key.replace("__", "."): value for key, value in changes.items()}


@pytest.fixture(scope="module")
def run(place):
    outcome = train_tiny(place / "images", place / "run", settings(place))
    assert "labels took part in choosing the adapter" in outcome.out
    return place / "run"


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def tensors_of(run):
    return load_file(run / "encoder.safetensors")


def moved_parts(run):
    start, end = load_file(run / "initial_encoder.safetensors"), tensors_of(run)
    return {name.partition(".")[0] for name in start if not torch.equal(start[name], end[name])}


def embedded(encoder, place):
    return api.embed(encoder, place / "images/val")[0]


def solve_with_a_small_sample(images, *jobs):
    """The images past the sample reach only the accumulator of their own rank."""
    with patch.object(fit, "SAMPLE", 31):
        run_jobs(images, jobs, smooth=False)


def test_three_ranks_solve_for_the_adapter_of_one(place, tmp_path):
    images = shutil.copytree(place / "images", tmp_path / "images")
    (images / "train/class0/broken.png").write_bytes(b"no picture")
    zero = settings(place, train__epochs=0)
    solve_with_a_small_sample(images, (tmp_path / "one", zero))
    sharded = (
        tmp_path / "sharded",
        settings(place, engine__zero_stage=3, train__epochs=1, eval__knn=False),
    )
    run_ranks(solve_with_a_small_sample, 3, images, (tmp_path / "three", zero), sharded)
    # ZeRO takes the frozen stages apart too.
    assert moved_parts(tmp_path / "sharded") == {"layer3", "layer4"}
    assert summary_of(tmp_path / "three")["world_size"] == 3
    assert summary_of(tmp_path / "three")["knn"] == summary_of(tmp_path / "one")["knn"]
    one, three = (embedded(tmp_path / name, place) for name in ("one", "three"))
    np.testing.assert_allclose(three, one, atol=1e-3 * np.abs(one).max())
    # The mean is of all 50 images, and not of the sample alone.
    assert np.abs(api.embed(tmp_path / "three", images / "train")[0].mean(0)).max() < 1e-3


def test_streams_beside_workers_solve_for_the_same_adapter(place, tmp_path, monkeypatch, request):
    monkeypatch.setattr("dcfast.evaluation.features.FEWEST_PIXELS_TO_FREEZE", 0)
    monkeypatch.setattr("dcfast.evaluation.features.MAX_BATCH", 8)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    for threads in (2, 1):
        torch.set_num_threads(threads)
        monkeypatch.setenv("DCFAST_CACHE", str(tmp_path / f"cache{threads}"))
        zero = settings(place, train__epochs=0, data__workers=2 * (threads - 1))
        solve_with_a_small_sample(place / "images", (tmp_path / str(threads), zero))
        assert torch.get_num_threads() == threads
    one, two = (embedded(tmp_path / name, place) for name in "12")
    np.testing.assert_allclose(two, one, atol=1e-3 * np.abs(one).max())
    assert summary_of(tmp_path / "2")["comparison"] == summary_of(tmp_path / "1")["comparison"]


@pytest.mark.parametrize("solved_from", [40, 50])
def test_an_image_goes_through_the_start_once_and_through_the_result_once(
    place, tmp_path, monkeypatch, solved_from
):
    seen, forward = Counter(), Pooled.forward

    def counted(self, images):
        seen.update(image.numpy().tobytes() for image in images if image.any())
        return forward(self, images)

    monkeypatch.setattr(Pooled, "forward", counted)
    monkeypatch.setattr(fit, "SAMPLE", 31)
    train_tiny(place / "images", tmp_path, settings(place, adapter__images=solved_from))
    preprocess = api.load_encoder(tmp_path).preprocess
    plain = [preprocess(path).numpy().tobytes() for path in place.glob("images/*/*/*.png")]
    assert [seen[image] for image in plain] == [2] * 80
    assert api.evaluate("knn", tmp_path)["confusion"] == summary_of(tmp_path)["knn"]["confusion"]


def test_a_stopped_run_resumes_exactly(place, run, tmp_path):
    train_tiny(place / "images", tmp_path, settings(place, run__stop_after_steps=2))
    outcome = train_tiny(place / "images", tmp_path, settings(place))
    assert outcome.out.count("Solving for an adapter") == 1
    assert largest_gap(tensors_of(tmp_path), tensors_of(run)) == 0
    assert summary_of(tmp_path)["comparison"] == summary_of(run)["comparison"]
    (tmp_path / "encoder.safetensors").unlink()
    train_tiny(place / "images", tmp_path, settings(place))
    assert largest_gap(tensors_of(tmp_path), tensors_of(run)) == 0


def test_only_the_last_stages_train_and_the_head_starts_solved(run):
    assert moved_parts(run) == {"layer3", "layer4"}
    # The targets are standardised, so a new head would start above 1.
    assert read_metrics(run / "metrics.jsonl")[0]["distillation"] < 0.95


def test_with_no_epochs_the_backbone_is_the_start_s(place, run, tmp_path):
    zero, folder = settings(place, train__epochs=0), tmp_path / "run"
    assert " steps of " not in train_tiny(place / "images", folder, zero).out
    end = tensors_of(folder)
    start = load_file(folder / "initial_encoder.safetensors")
    assert largest_gap(start, {name: end[name] for name in start}) == 0
    expected = summary_of(run)["comparison"]["closed_form_few_labels"]["start"]
    assert summary_of(folder)["comparison"]["few_labels"]["end"] == expected
    assert dcfast("report", folder, "--out", tmp_path / "page.html").code == 0
    assert "Accuracy against time" in (tmp_path / "page.html").read_text()
    (folder / "summary.json").unlink()  # As if it had been killed while it was scored.
    train_tiny(place / "images", folder, zero)
    assert largest_gap(tensors_of(folder), end) == 0


def test_no_epochs_without_an_adapter_is_refused(place, tmp_path):
    none = settings(place, train__epochs=0, adapter__rank=0)
    assert_refused(train_tiny(place / "images", tmp_path, none, fails=True), "train.epochs")


@pytest.mark.parametrize("is_allowed", [True, False])
def test_no_scored_label_takes_part_in_the_choice(place, tmp_path, is_allowed):
    images = place / "images/train"
    zero = settings(place, train__epochs=0, eval__knn=False, adapter__labels=is_allowed)
    with patch.object(fit, "choose", wraps=fit.choose) as choose:
        train_tiny(images, tmp_path, zero)
    data, labels = open_dataset(images), choose.call_args.args[1]
    known = set(data.train.rows[labels.numpy() >= 0])
    assert known == (set(fifth_of(data)[0].rows) if is_allowed else set())
    assert summary_of(tmp_path)["adapter"]["used_labels"] == is_allowed


def test_a_transformer_learns_from_several_teachers_or_from_none(place, run, tmp_path):
    shared = settings(place, model__weights=place / "teacher", train__epochs=1)
    train_tiny(place / "images", tmp_path / "two", shared | {"method.more_teachers": run})
    comparison = summary_of(tmp_path / "two")["comparison"]
    assert comparison["teacher_2_knn"]["start"] == summary_of(run)["knn_top1"]
    rows = load_file(tmp_path / "two/teacher_features.safetensors")["values"]
    assert rows.shape[1] == 64 + embedded(run, place).shape[1]

    alone = {"adapter.teachers": False, "method.teacher": tmp_path / "nowhere"}
    train_tiny(place / "images", tmp_path / "none", shared | alone)
    assert summary_of(tmp_path / "none")["adapter"]["shares"]["teacher"] == 0
    assert "teacher" not in summary_of(tmp_path / "none")["encoders"]


def test_a_continued_run_is_compared_with_the_adapted_start(place, run, tmp_path):
    train_tiny(place / "images", tmp_path, settings(place, model__weights=run, train__epochs=0))
    first, second = (summary_of(each)["comparison"] for each in (run, tmp_path))
    assert second["few_labels"]["start"] == pytest.approx(first["few_labels"]["end"])
    assert second["backbone_few_labels"]["start"] == first["backbone_few_labels"]["start"]


def test_a_module_takes_no_adapter(place, run, tmp_path):
    backbone = api.load_encoder(run).backbone
    assert embedded(backbone, place).shape[1] == backbone.feature_width
    with pytest.raises(api.UserError, match="no place for an adapter"):
        api.pretrain(place / "images", tmp_path, model=backbone, settings={"adapter.rank": 8})


def test_every_interface_gives_the_adapted_features(place, run, tmp_path):
    features, paths = api.embed(run, place / "images/val")
    assert features.shape[1] == len(tensors_of(run)["adapter:weight"])
    encoder = api.load_encoder(run)
    with torch.no_grad():
        by_module = encoder(torch.stack([encoder.preprocess(path) for path in paths]))
    assert dcfast("export", run, "--format", "onnx", "--out", tmp_path / "a.onnx").code == 0
    for found in (by_module, embedded(encoder, place), embedded(tmp_path / "a.onnx", place)):
        np.testing.assert_allclose(found, features, atol=1e-3)
    result = api.evaluate("knn", run, out=tmp_path)
    assert result["top1"] == summary_of(run)["knn_top1"]
    assert "labels took part" in result["protocol"]


def test_an_export_to_timm_is_the_backbone_and_says_what_that_scores(place, run, tmp_path):
    outcome = dcfast("export", run, "--format", "timm", "--out", out := tmp_path / "e.safetensors")
    alone = api.evaluate("knn", out, data=place / "images", out=tmp_path)["top1"]
    assert f"backbone alone. It scores {alone:.1f} by kNN" in outcome.out + outcome.err

    short = {"eval.steps": 20}
    result = api.evaluate("linear", run, settings=short, out=tmp_path / "adapted")
    plain = api.evaluate("linear", out, data=place / "images", settings=short, out=tmp_path)
    assert result["top1_without_adapter"] == plain["top1"]
    words = "--format", "timm", "--out", tmp_path / "c.safetensors"
    outcome = dcfast("export", tmp_path / "adapted/linear.safetensors", *words)
    assert f"scores {plain['top1']:.1f}, against {result['top1']:.1f}" in outcome.out + outcome.err
    tensors, record = load_tensors(tmp_path / "c.safetensors", "classifier")
    timm.create_model(**record["timm"]).load_state_dict(tensors)
    expected = load_file(tmp_path / "linear.safetensors")["head.weight"]
    torch.testing.assert_close(tensors["fc.weight"], expected, rtol=1e-2, atol=1e-2)


def test_an_adapted_classifier_in_int8_scores_as_it_is_said_to(place, run, tmp_path, monkeypatch):
    monkeypatch.setattr(quantising, "MOST_POINTS_LOST", 100)  # One image is three points here.
    outcome = run_eval("linear", run, tmp_path, {"eval.steps": 20})
    assert "Resuming" not in outcome.out
    top1 = json.loads((tmp_path / "linear.json").read_text())["top1"]
    words = "--format=onnx", "--int8", "--data.root", place / "images", "--out", tmp_path / "a.onnx"
    stated = dcfast("export", tmp_path / "linear.safetensors", *words).out
    graph, paths = OnnxEncoder((tmp_path / "a.onnx").read_bytes()), [*place.glob("images/val/*/*")]
    found = graph(torch.stack(list(map(api.load_encoder(run).preprocess, paths)))).argmax(1)
    right = np.mean(found.numpy() == [int(path.parent.name[-1]) for path in paths])
    assert f"{top1:.2f} in fp32 and {100 * right:.2f} in int8" in stated


def test_fine_tuning_takes_the_backbone(run, tmp_path):
    api.evaluate("finetune", run, settings={"eval.steps": 1}, out=tmp_path)
    assert not any("adapter" in name for name in load_file(tmp_path / "finetune.safetensors"))
