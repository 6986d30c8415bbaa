"""The ImageNet recipe and the other commands, on small files in ImageNet's two hub layouts."""

import csv
import json

import numpy as np
import pytest

from support.runs import TINY, assert_refused, dcfast, flags, largest_gap, last_checkpoint
from support.shards import write_imagenet

SYNSETS = ("n01440764", "n02012849", "n03126707", "n15075141")
SMALL = TINY | {
    "data.image_size": 32,
    "train.epochs": 1,
    "train.batch_size": 8,
    "engine.zero_stage": 0,
}


def train(data, run, settings=None):
    settings = SMALL | {"data.root": data, "run.dir": run} | (settings or {})
    return dcfast("train", "--cfg", "r18_in1k", *flags(settings))


@pytest.fixture(scope="module")
def folder_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("imagenet")
    outcome = train(write_imagenet(root / "data", "folder", SYNSETS, 4), root / "run")
    assert outcome.code == 0, outcome
    return root / "run"


@pytest.mark.parametrize(("layout", "first"), [("parquet", "tench, Tinca tinca"), ("tar", "n014")])
def test_the_recipe_trains_as_on_a_folder(folder_run, tmp_path, layout, first):
    data, run = write_imagenet(tmp_path / "data", layout, SYNSETS, 4), tmp_path / "run"
    outcome = train(data, run, {"run.stop_after_steps": 1})
    assert "train: 16 images, all with labels\n  val: 4 images" in outcome.out
    assert f"classes: {first}" in outcome.out

    shard = max(data.rglob(f"*train*.{layout}"))
    shard.write_bytes((whole := shard.read_bytes())[:3072])
    assert_refused(train(data, run), shard, "damaged or incomplete")
    shard.write_bytes(whole)
    assert train(data, run).code == 0
    assert largest_gap(last_checkpoint(run), last_checkpoint(folder_run)) == 0
    own, expected = (json.loads((r / "summary.json").read_text()) for r in (run, folder_run))
    assert own["knn_top1"] == expected["knn_top1"]

    assert dcfast("eval", "linear", run, "--eval.steps", 3).code == 0
    classifier, table = run / "eval/linear.safetensors", tmp_path / "labels.csv"
    assert dcfast("predict", classifier, shard, "--out", table).code == 0
    assert dcfast("embed", run, shard, "--out", tmp_path / "features.npz").code == 0
    paths = np.load(tmp_path / "features.npz")["paths"].tolist()
    assert [row["path"] for row in csv.DictReader(table.read_text().splitlines())] == paths
    assert len(paths) == 8
    assert all(path.startswith(str(shard)) for path in paths)
