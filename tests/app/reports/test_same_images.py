"""A report that sets timm models and exported files beside runs."""

import shutil

import pytest
import timm
import torch
from bs4 import BeautifulSoup

from dcfast.config.loading import read_json
from dcfast.evaluation.results import scores_in_words
from support.evaluating import refusal, scored, write_encoder
from support.runs import dcfast, snapshot, train_tiny, write_images

COMPUTED = "has no kNN result"


@pytest.fixture(autouse=True)
def unpretrained_timm(monkeypatch, tmp_path):
    """Nothing is downloaded, and the results for a timm name go under `tmp_path`."""
    create = timm.create_model

    def seeded(name, *, pretrained, **options):
        torch.manual_seed(0)
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", seeded)
    monkeypatch.chdir(tmp_path)


def compare(tmp_path, *words):
    """The table's (source, score, image size) by encoder, and the log."""
    outcome = dcfast("report", *words, "--out", "page.html", "--force")
    assert outcome.code == 0, outcome.err
    page, table = BeautifulSoup((tmp_path / "page.html").read_text(), "html.parser"), {}
    for row in page.select("#same-images tr")[1:]:
        scores = table.setdefault(row.th.text, []) if row.th else [*table.values()][-1]
        scores.append(tuple(cell.text for cell in row.select("td")[:3]))
    return table, outcome.out


def shown(result, size):
    return f"eval {result['task']}", scores_in_words(result), f"{size} pixels"


def test_each_is_scored_once_on_the_runs_images_at_its_own_size(finished_run, images, tmp_path):
    write_encoder(tmp_path / "<b>mine.safetensors", size=24)
    before, sources = snapshot(finished_run), ("test_resnet", finished_run, "<b>mine.safetensors")
    table, log = compare(tmp_path, *sources)
    own = scores_in_words(read_json(finished_run / "summary.json")["knn"])
    apart = [
        scored("knn", name, tmp_path / "apart", {"data.root": images}) for name in sources[::2]
    ]
    assert table == {
        "run": [("after training", own, "32 pixels")],
        "test_resnet": [shown(apart[0], 160)],
        "<b>mine.safetensors": [shown(apart[1], 24)],
    }
    assert log.count(COMPUTED) == 2
    assert snapshot(finished_run) == before
    again, log = compare(tmp_path, *sources)
    assert (again, COMPUTED in log) == (table, False)


def test_a_shared_size_brings_the_run_s_crop(finished_run, images, tmp_path):
    compare(tmp_path, finished_run, "test_resnet", "--data.image_size", 32)
    (stored,) = (tmp_path / "runs").glob("timm-*/eval/knn*.json")
    assert timm.get_pretrained_cfg("test_resnet").crop_pct < 1
    assert read_json(stored)["settings"]["data.eval_crop"] == 1


def test_only_results_of_these_images_and_weights_are_taken(images, tmp_path):
    other = write_images(tmp_path / "other", classes=3, train=6, val=2)
    results, own = tmp_path / "runs/timm-test_vit/eval", {"data.root": images}
    knn = scored("knn", "test_vit", results, own | {"data.image_size": 32})
    scored("knn", "test_vit", results, {"data.root": other, "data.image_size": 32})
    probe = scored("linear", "test_vit", results, own | {"data.image_size": 48, "eval.steps": 2})
    file = write_encoder(tmp_path / "file")
    scored("knn", file, tmp_path / "file.eval", own)
    write_encoder(file, change=torch.Tensor.neg_)

    table, log = compare(tmp_path, "test_vit", "file", "--data.root", images)
    assert table["test_vit"] == [shown(knn, 32), shown(probe, 48)]
    assert (len(table["file"]), log.count(COMPUTED), f"file {COMPUTED}" in log) == (1, 1, True)
    table, _ = compare(tmp_path, "test_vit", "file", "--data.root", images, "--data.image_size", 48)
    assert [size for rows in table.values() for *_, size in rows] == ["48 pixels"] * 3


def test_a_held_out_fifth_follows_the_runs_own_images_only(images, tmp_path):
    assert train_tiny(images, "run", {"data.hold_out": True, "coloring.weight": 0}).code == 0
    shutil.copy("run/encoder.safetensors", "copy")
    moved = shutil.copytree(images, tmp_path / "moved")
    other = write_images(tmp_path / "other", classes=3, train=8, val=2)
    for flags, count in (((), 13), (("--data.root", moved), 13), (("--data.root", other), 6)):
        table, _ = compare(tmp_path, "run", "copy", *flags)
        assert read_json(tmp_path / "copy.eval/knn.json")["images"] == count
        assert [row[1] for row in table["run"]] == [row[1] for row in table["copy"]]


def test_bad_input_is_refused_before_any_scoring(finished_run, images, tmp_path):
    file = write_encoder(tmp_path / "file")
    for words, message in (
        ((file,), "--data.root"),
        ((finished_run, file, "resnet_18"), "neither"),
        ((finished_run, "densenet121", "--data.image_size", 16), "does not take images of 16"),
        ((file, "--data.root", images / "train/class0"), "no labels"),
    ):
        assert message in refusal(dcfast("report", *words, "--out", "page.html"))
    assert "reads" in refusal(dcfast("report", finished_run, file, "--out", file, "--force"))
    assert list(tmp_path.iterdir()) == [file]


def test_a_runs_column_of_labels_serves_its_evaluations_and_its_report(images, tmp_path):
    paths = sorted(images.rglob("*.png"))
    rows = [f"{path},{path.parent.name},{int(path.stem) % 2}" for path in paths]
    table = tmp_path / "table.csv"
    table.write_text("\n".join(["path,kind,parity", *rows]))
    train_tiny(
        table,
        tmp_path / "run",
        {"coloring.weight": 0, "train.epochs": 1, "data.label_column": "parity"},
    )
    assert scored("knn", tmp_path / "run", tmp_path)["classes"] == 2
    other = write_encoder(tmp_path / "other.safetensors")
    assert dcfast("report", tmp_path / "run", other, "--out", tmp_path / "page.html").code == 0
    assert read_json(tmp_path / "other.safetensors.eval/knn.json")["classes"] == 2


def test_a_stored_score_of_crops_does_not_stand_in_for_whole_images(images, tmp_path):
    settings = {"data.root": images, "data.image_size": 32, "data.fit": "crop"}
    scored("knn", "test_resnet", tmp_path / "runs/timm-test_resnet/eval", settings)
    table, log = compare(tmp_path, "test_resnet", "--data.root", images, "--data.image_size", 32)
    assert "so it is scored now" in log
    assert len(table["test_resnet"]) == 2
