import csv
import json

import pytest
from scipy import stats

from dcfast.config.loading import changed, parse_flags
from dcfast.config.parts import Feeding
from dcfast.config.recipes import bundled_studies
from dcfast.pretraining.checks import check_encoder
from dcfast.pretraining.resolve import resolve
from dcfast.study.design import load_study
from dcfast.study.outcomes import read_outcome
from dcfast.study.tables import write_tables
from support.runs import TINY, dcfast, flags, snapshot, study_jobs_in_this_process


def write(folder, text):
    path = folder / "mine.toml"
    path.write_text(text)
    return path


@pytest.mark.parametrize("name", bundled_studies())
def test_every_bundled_study_is_valid(name, images):
    study = load_study(name, {"data.root": str(images)})
    assert len(study.cells) * len(study.seeds) > 1
    for cell in study.cells:
        config = cell.runs[study.seeds[0]]
        check_encoder(Feeding.of(config), config.coloring)


def test_a_grid_crosses_the_arms_and_pairs_within_each(tmp_path):
    text = """
        recipe = "small_cpu"
        seeds = [3, 4]
        [settings]
        train.epochs = 5
        [arms.a]
        [arms.b]
        method.name = "byol"
        [grid]
        "coloring.weight" = [0, "default"]
    """
    cells = load_study(str(write(tmp_path, text)), {"train.batch_size": 32}).cells
    assert [cell.against for cell in cells] == [None, cells[0].label, None, cells[2].label]
    last = cells[3].runs[4]
    assert (last.method.name, last.run.seed, last.train.epochs) == ("byol", 4, 5)
    assert (last.train.batch_size, last.coloring.weight > 0) == (32, True)
    assert len({run.run.dir for cell in cells for run in cell.runs.values()}) == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = [1]", "Did you mean 'seeds'?"),
        ("seeds = []", "seeds: List should have at least 1"),
        ("[arms.a]\n[arms.b]\ncoloring.wieght = 1", "Did you mean 'coloring.weight'?"),
        ("[arms.a]\n[arms.b]\ncoloring.weight = -1", "In 'b': coloring.weight cannot be -1"),
        ("[arms.a]\n[arms.b]\ncoloring.tap = 9", "coloring.tap cannot be '9'"),
        ("[grid]\ntrain.epochs = 3", "needs a list of values"),
        ("[grid]\nrun.seed = [1, 2]", "Use seeds"),
        ('[arms."a b"]\n[arms."A/b"]', "would share a folder"),
        ('[arms.".."]', "to name a folder"),
        (f"seeds = {list(range(200))}\n[grid]\ntrain.epochs = {list(range(1, 99))}", "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_before_any_run(images, tmp_path, text, message):
    file = write(tmp_path, f'recipe = "small_cpu"\n{text}')
    outcome = dcfast("study", file, "--run.dir", tmp_path / "study", "--data.root", images)
    assert (outcome.code, message in outcome.err) == (1, True), outcome.err
    assert not (tmp_path / "study").exists()


def test_the_table_pairs_by_seed_and_keeps_labels_as_text(tmp_path):
    file = write(tmp_path, 'recipe = "small_cpu"\nseeds = [0,1,2,3]\n[arms.a]\n[arms."=1|<b>$x^$"]')
    study = load_study(str(file), {"run.dir": str(tmp_path)})
    first, second = [50.0, 52, 57, 60], [51.0, 52.5, 59]
    results = {
        cell.label: {seed: {"knn": value} for seed, value in enumerate(values)}
        for cell, values in zip(study.cells, (first, second), strict=True)
    }
    markdown = write_tables(study, results)
    row = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))[1]
    low, high = stats.ttest_rel(second, first[:3]).confidence_interval()
    assert float(row["knn_gain"]) == pytest.approx((low + high) / 2, abs=1e-4)
    assert float(row["knn_gain_ci95"]) == pytest.approx((high - low) / 2, abs=1e-4)
    assert row["row"] == "'=1|<b>$x^$"
    assert r"| =1\|\<b\>\$x^\$ | 3 | 54.17 ± 4.25 | +1.17 ± 1.90 |" in markdown


def test_a_study_shares_targets_survives_a_failed_run_and_resumes(images, tmp_path):
    text = """
        recipe = "small_cpu"
        seeds = [1]
        [settings]
        data.hold_out = true
        [arms.plain]
        coloring.weight = 0
        [arms.diverges]
        coloring.weight = 1e38
        [arms.colored]
    """
    folder, settings = tmp_path / "study", TINY | {"train.epochs": 4, "data.root": images}
    command = ["study", write(tmp_path, text), "--run.dir", folder, *flags(settings)]
    outcome = dcfast(*command, "--jobs", 2)
    assert "diverges, seed 1 failed. 10 steps in a row were not finite" in outcome.out
    assert (outcome.code, "1 of 3 runs failed" in outcome.err) == (1, True)
    assert len(list(folder.glob(".targets/*/target.safetensors"))) == 1
    assert not list(folder.glob("*/seed-1/target_metrics.jsonl"))
    rows = list(csv.DictReader((folder / "table.csv").read_text().splitlines()))
    scores = [
        json.loads((folder / name / "seed-1" / "summary.json").read_text())["knn_top1"]
        for name in ("plain", "colored")
    ]
    assert [row["seeds"] for row in rows] == ["1", "0", "1"]
    assert float(rows[2]["knn_gain"]) == pytest.approx(scores[1] - scores[0], abs=1e-3)
    assert "train: 51 images" in (folder / "plain" / "seed-1.log").read_text()

    before = snapshot(folder / "colored")
    write(tmp_path, text.replace("1e38", "0.1"))
    assert "holds a different run" in dcfast(*command).out
    write(tmp_path, text.replace("[arms.diverges]\n        coloring.weight = 1e38", ""))
    assert dcfast(*command).code == 0
    assert snapshot(folder / "colored") == before


def test_other_images_or_another_protocol_never_reuse_a_score(images, tmp_path, monkeypatch):
    monkeypatch.setattr("dcfast.study.runner.run_jobs", study_jobs_in_this_process)
    file = write(tmp_path, 'recipe = "small_cpu"\nseeds = [1]\nevaluations = ["linear"]')
    settings = TINY | {"coloring.weight": 0, "eval.steps": 5, "run.dir": tmp_path / "study"}
    assert dcfast("study", file, *flags(settings), "--data.root", images).code == 0
    assert "| linear | gain |" in (tmp_path / "study" / "table.md").read_text()

    asked = parse_flags(flags(settings | {"data.root": images}))
    (config,) = load_study(str(file), asked).cells[0].runs.values()
    assert "linear" in read_outcome(resolve(config), ["linear"])
    for change in ({"data.root": images / "val"}, {"eval.protocol": "paper"}):
        assert read_outcome(resolve(changed(config, change)), ["linear"]) is None
