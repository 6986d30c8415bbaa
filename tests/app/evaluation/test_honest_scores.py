"""A score's name says what it is of, and a gain means that something was learnt."""

import csv
import json
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

from dcfast.artifacts.metrics import read_metrics
from dcfast.study.design import load_study
from dcfast.study.tables import write_tables
from support.evaluating import refusal, run_eval, scored
from support.needs import outside_data
from support.runs import dcfast, train_tiny, write_images

PLAIN = {"coloring.weight": 0}
NO_LEARNING = {**PLAIN, "optimizer.lr": 1e-12}
SEEN = "top-1 on pre-training images"


def trained(images, folder, settings=PLAIN):
    outcome = train_tiny(images, folder, settings)
    return outcome.out, json.loads((folder / "summary.json").read_text())


def write_faint_stripes(root):
    """Grey images that differ in a faint texture, which BatchNorm's statistics bring out."""
    random, (down, across) = np.random.RandomState(0), np.mgrid[:32, :32]
    for split, count in {"train": 32, "val": 25}.items():
        for label, slope in enumerate([down, across, down + across, 0 * down]):
            (root / split / str(label)).mkdir(parents=True)
            for number in range(count):
                stripes = 10 * np.sin(slope + random.uniform(0, 6))
                pixels = random.uniform(60, 190) + stripes + random.normal(0, 3, (32, 32))
                Image.fromarray(pixels.astype(np.uint8)).save(
                    root / split / f"{label}/{number}.png"
                )
    return root


@pytest.mark.parametrize(
    "settings",
    [{"train.epochs": 1, "train.micro_batch_size": 8}, {"train.epochs": 8}],
    ids=["replayed whole", "replayed in part"],
)
def test_a_run_that_learns_nothing_gains_nothing(settings, tmp_path):
    images = write_faint_stripes(tmp_path / "images")
    _, summary = trained(images, tmp_path / "run", NO_LEARNING | settings)
    assert summary["knn_top1"] == pytest.approx(summary["knn_top1_untrained"], abs=1)


@pytest.mark.long
def test_a_run_that_learns_nothing_gains_nothing_on_steel(tmp_path):
    with tarfile.open(outside_data("steel.tar.gz")) as file:
        file.extractall(tmp_path, filter="data")
    settings = {**NO_LEARNING, "train.batch_size": 64}
    _, summary = trained(tmp_path / "steel", tmp_path / "run", settings)
    assert summary["knn_top1"] == pytest.approx(summary["knn_top1_untrained"], abs=1)


def test_a_resumed_run_does_not_trust_a_baseline_of_release_0_1(images, tmp_path):
    _, stopped = trained(images, tmp_path, {**PLAIN, "run.stop_after_steps": 2})
    record = json.loads((tmp_path / "run.json").read_text())
    del record["start_scores"]
    (tmp_path / "run.json").write_text(json.dumps({**record, "knn_top1_untrained": 1.0}))
    assert trained(images, tmp_path)[1]["knn_top1_untrained"] == stopped["knn_top1_untrained"] > 1


def test_scores_of_pretraining_images_say_so_everywhere(images, tmp_path):
    data, run = shutil.copytree(images / "train", tmp_path / "pictures"), tmp_path / "run"
    log, summary = trained(data, run, {**PLAIN, "eval.probe_every": 8})
    assert f"kNN before training: {SEEN}" in log
    assert f"kNN after training: {SEEN}" in log
    assert summary["knn_scored_on"].endswith("which pre-training saw")
    assert read_metrics(run / "metrics.jsonl")[-1]["online_pretraining_images"] == 13

    assert SEEN in dcfast("eval", "knn", run).out
    result = json.loads((run / "eval" / "knn.json").read_text())
    assert (result["seen_in_pretraining"], result["top1"]) == (13, summary["knn_top1"])
    assert dcfast("report", run, "--out", tmp_path / "report.html").code == 0
    page = (tmp_path / "report.html").read_text()
    assert page.count("top-1 ") == page.count(SEEN) > 0


def test_pretraining_images_are_known_under_other_names(finished_run, images, tmp_path):
    assert scored("knn", finished_run, tmp_path / "own")["seen_in_pretraining"] == 0
    other = write_images(tmp_path / "other", classes=2, train=4, val=3, size=24)
    shutil.copy(images / "train/class3/7.png", other / "val/class0/renamed.png")
    outcome = run_eval("knn", finished_run, tmp_path, {"data.root": other})
    assert "top-1 on a mix of new and pre-training images" in outcome.out
    assert json.loads((tmp_path / "knn.json").read_text())["seen_in_pretraining"] == 1

    late = scored("knn", finished_run, tmp_path, {"data.hold_out": True})
    assert (late["seen_in_pretraining"], late["images"], late["transfer"]) == (13, 13, False)


@pytest.mark.parametrize("shares", [(1.0, 1.0), (None, 1.0)])
def test_a_study_names_scores_of_pretraining_images(shares, tmp_path):
    (tmp_path / "study.toml").write_text('recipe = "small_cpu"\nseeds = [0]\n[arms.a]\n[arms.b]')
    study = load_study(str(tmp_path / "study.toml"), {"run.dir": str(tmp_path)})
    results = {
        cell.label: {0: {"knn": 50.0} | ({"share_seen_in_pretraining": share} if share else {})}
        for cell, share in zip(study.cells, shares, strict=True)
    }
    heading, _, first, second, *_ = write_tables(study, results).splitlines()
    marked = ["on pre-training images" in line for line in (heading, first, second)]
    assert marked == ([True, False, False] if all(shares) else [False, False, True])
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert rows[1]["share_seen_in_pretraining"] == "1.0"


def test_partly_labelled_images_are_scored_on_their_labelled_part(images, tmp_path):
    paths = sorted((images / "train").rglob("*.png"))
    lines = [f"{path},{path.parent.name * (n % 16 < 10)}" for n, path in enumerate(paths)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label", *lines]))
    run = tmp_path / "run"
    _, summary = trained(tmp_path / "list.csv", run, {**PLAIN, "eval.probe_every": 8})
    assert (summary["total_steps"], summary["knn"]["images"]) == (8, 8)
    assert read_metrics(run / "metrics.jsonl")[-1]["online_pretraining_images"] == 8
    for task in ("knn", "linear", "finetune"):
        result = scored(task, run, tmp_path / "eval", {} if task == "knn" else {"eval.steps": 2})
        assert (result["train_images"], result["images"], result["classes"]) == (32, 8, 4)
    assert dcfast("report", run, "--out", tmp_path / "report.html").code == 0


def test_further_unlabelled_roots_are_no_transfer(images, tmp_path):
    more = write_images(tmp_path / "more", classes=1, train=16, val=0, size=24) / "train/class0"
    _, summary = trained(images, tmp_path / "run", {**PLAIN, "data.unlabelled": more})
    result = scored("knn", tmp_path / "run", tmp_path / "eval")
    assert (result["transfer"], result["seen_in_pretraining"]) == (False, 0)
    assert (result["top1"], summary["total_steps"]) == (summary["knn_top1"], 10)


def test_labels_on_the_validation_images_alone_are_named_as_the_cause(images, tmp_path):
    shutil.copytree(images / "train" / "class0", tmp_path / "data" / "train")
    shutil.copytree(images / "val", tmp_path / "data" / "val")
    log, summary = trained(tmp_path / "data", tmp_path / "run")
    cause = "only the validation images have labels"
    assert (cause in log, summary["knn_top1"]) == (True, None)
    assert cause in refusal(run_eval("linear", tmp_path / "run", tmp_path / "eval"))


@pytest.mark.parametrize("edited", ["train/class2/11.png", "val/class1/2.png"])
def test_a_stopped_evaluation_follows_its_images_and_not_their_place(
    edited, finished_run, images, tmp_path
):
    data = shutil.copytree(images, tmp_path / "data")
    settings = {"eval.steps": 4, "run.stop_after_steps": 2}
    run_eval("linear", finished_run, tmp_path, {**settings, "data.root": data})
    settings["data.root"] = moved = data.rename(tmp_path / "moved")
    assert "Resuming with" in run_eval("linear", finished_run, tmp_path, settings).out
    Image.new("RGB", (32, 32), "red").save(moved / edited)
    assert "esuming" not in run_eval("linear", finished_run, tmp_path, settings).out


def test_speed_settings_reach_the_probe_and_fine_tuning(images, tmp_path):
    trained(images, tmp_path / "run", {**PLAIN, "engine.compile": False, "eval.knn": False})
    for task in ("linear", "finetune"):
        outcome = run_eval(task, tmp_path / "run", tmp_path / "eval", {"eval.steps": 1})
        assert "not compiled (turned off)" in outcome.out
        asked = run_eval(task, tmp_path / "run", tmp_path / "new", {"engine.cuda_graph": True})
        assert "no GPU" in refusal(asked)
        assert not (tmp_path / "new").exists()
