"""The tutorial and the Python page, run as they are written."""

import re
import shlex

import pytest

from dcfast.artifacts.metrics import read_metrics
from dcfast.methods import METHODS
from support.runs import REPOSITORY, dcfast, write_images


def follow(page):
    """Run the page's `sh` and `python` blocks in order, and return what the Python ones defined."""
    names = {}
    text = (REPOSITORY / "docs" / page).read_text(encoding="utf-8")
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.S):
        if language == "python":
            exec(block, names)
        for program, *words in map(shlex.split, block.splitlines() if language == "sh" else ()):
            outcome = dcfast(*words)
            assert (program, outcome.code) == ("dcfast", 0), outcome.err
    return names


@pytest.mark.pretrained
def test_the_tutorial_goes_from_a_folder_to_features_and_a_classifier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos", classes=2, train=6, val=2)
    names = follow("tutorial.md")
    assert names["features"].detach().numpy()[0] == pytest.approx(names["new"][0], abs=1e-4)
    assert (tmp_path / "labels.csv").read_text(encoding="utf-8").count("\n") == 1 + 4
    assert (tmp_path / "classifier.onnx").exists()
    assert "resnet18.a1_in1k" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_python_page_trains_a_module_and_logs_an_evaluation(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos", classes=2, train=8, val=2)
    names = follow("python.md")
    assert names["summary"]["finished"]
    assert names["features"].shape == (4, 64)
    assert re.search(r"^linear 1 \d", capsys.readouterr().out, re.M)


def test_the_page_on_extending_trains_with_each_thing_that_it_teaches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(METHODS, "_methods", dict(METHODS._methods))
    write_images(tmp_path / "photos", classes=2, train=8, val=2)
    follow("extending.md")
    ends = {run.name: read_metrics(run / "metrics.jsonl")[-1] for run in tmp_path.glob("runs/*")}
    assert len({ends[name]["loss"] for name in ("align", "noisy", "rmsprop")}) == 3
    assert ends["taught"]["distillation"] > 0 < ends["mimic"]["distance"]
