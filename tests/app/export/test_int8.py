"""`dcfast export --int8`: what it reports, and what it refuses."""

import re
import shutil

import numpy as np
import pytest

from dcfast import api
from dcfast.evaluation import quantising
from support.evaluating import refusal, scored
from support.runs import dcfast


def export(source, out, *words):
    return dcfast("export", source, "--format", "onnx", "--int8", "--out", out, *words)


def stated_scores(outcome):
    assert outcome.code == 0, outcome.err
    return tuple(
        map(float, re.search(r"([\d.]+) in fp32 and ([\d.]+) in int8", outcome.out).groups())
    )


def test_an_encoder_s_scores_are_those_of_eval_knn(finished_run, images, tmp_path, monkeypatch):
    monkeypatch.setattr(quantising, "MOST_POINTS_LOST", 100)  # One image is six points here.
    out, settings = tmp_path / "small.onnx", {"data.root": images}
    stated = stated_scores(export(finished_run, out))
    found = [scored("knn", source, tmp_path, settings)["top1"] for source in (finished_run, out)]
    assert stated == pytest.approx(found, abs=0.01)
    assert out.stat().st_size < (finished_run / "encoder.safetensors").stat().st_size / 3
    exact, rounded = (api.embed(source, images / "val")[0] for source in (finished_run, out))
    assert 0 < np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)
    assert str(tmp_path.parent).encode() not in out.read_bytes()


def test_a_classifier_that_loses_its_score_is_refused(finished_run, tmp_path, monkeypatch):
    def ruined(model, batches):
        copy = type(model).FromString(model.SerializeToString())
        (weight,) = (t for t in copy.graph.initializer if t.name == "classifier:weight")
        weight.raw_data = bytes(len(weight.raw_data))
        return copy

    run = shutil.copytree(finished_run, tmp_path / "run")
    top1 = scored("linear", run, run / "eval", {"eval.steps": 50})["top1"]
    monkeypatch.setattr(quantising, "quantised", ruined)
    message = refusal(export(run / "eval/linear.safetensors", tmp_path / "out.onnx"))
    assert f"{top1:.2f} in fp32 and 25.00 in int8. That loses more than a point" in message
    assert not (tmp_path / "out.onnx").exists()


def test_what_cannot_be_scored_is_refused(finished_run, images, tmp_path):
    out, file = tmp_path / "out.onnx", finished_run / "encoder.safetensors"
    assert "--data.root" in refusal(export(file, out))
    assert "no labels" in refusal(export(file, out, "--data.root", images / "val/class0"))
    assert "--format onnx" in refusal(
        dcfast("export", file, "--format=timm", "--int8", "--out", out)
    )
