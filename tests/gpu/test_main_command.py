"""The launcher's default ResNet step against the plain one, and an evaluation of what it trains.

`make gpu-check` runs this on a card. `pytest -m long tests/gpu` rehearses it on a CPU.
"""

import json
import os
import subprocess
import sys

import pytest
import torch

from dcfast.artifacts.metrics import read_metrics
from dcfast.demo import digit_pictures, write_pictures
from dcfast.study.jobs import launch_command, visible_gpus
from dcfast_kernels.backends import triton_obstacle
from support.runs import dcfast, flags

pytestmark = pytest.mark.long
ON_GPU = torch.cuda.is_available()
STEPS = 12
PLAIN = {
    "train.precision": "fp32",
    "engine.kernels": "torch",
    "engine.compile": False,
    "engine.cuda_graph": False,
    "engine.zero_stage": 0,
}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """A run long enough to be compiled by default, with one target for every test."""
    folder = tmp_path_factory.mktemp("digits")
    write_pictures(digit_pictures(), folder / "images")
    settings = {"data.root": folder / "images", "train.batch_size": 128 if ON_GPU else 16}
    settings |= {"train.epochs": 1000, "run.log_every": 1, "eval.knn": False}
    settings |= {"target.epochs": 1} if ON_GPU else {"target.kind": "identity"}
    built = dcfast("target", "--cfg=r18_cifar10", *flags(settings | {"run.dir": folder / "E"}))
    assert built.code == 0, built.err
    return settings | {"coloring.target": folder / "E/target.safetensors", "engine.zero_stage": 2}


def launch(ranks, folder, settings, steps):
    words = flags(settings | {"run.dir": folder, "run.stop_after_steps": steps})
    launcher, cards = launch_command(ranks, visible_gpus()[:ranks])
    command = [sys.executable, "-m", *launcher, "dcfast", "train", "--cfg=r18_cifar10", *words]
    job = subprocess.run(command, env=os.environ | cards, capture_output=True, text=True)
    print(job.stdout, job.stderr)
    assert job.returncode == 0
    return job.stdout


def losses(folder):
    rows = read_metrics(folder / "metrics.jsonl")
    assert len(rows) == STEPS
    return [row[term] for row in rows for term in ("whitening", "coloring")]


@pytest.fixture(scope="module")
def plain(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    settings = recipe | PLAIN | {"run.dir": folder, "run.stop_after_steps": STEPS}
    assert dcfast("train", "--cfg=r18_cifar10", *flags(settings)).code == 0
    return folder


@pytest.mark.parametrize("ranks", [1, 2], ids=["one rank", "two ranks"])
def test_the_launcher_gives_the_plain_losses_and_resumes(recipe, plain, tmp_path, ranks):
    if ON_GPU and len(visible_gpus()) < ranks:
        pytest.skip("two ranks need two GPUs")
    # Each half is long enough to capture a graph and replay it, and the second finds the first's
    # compiled kernels in their cache.
    launch(ranks, tmp_path, recipe, STEPS // 2)
    log = launch(ranks, tmp_path, recipe, STEPS)
    assert f"resuming after step {STEPS // 2}" in log
    if ON_GPU and ranks == 1:
        assert triton_obstacle(torch.device("cuda", 0)) is None
        assert ", compiled, in a CUDA graph" in log
    assert losses(tmp_path) == pytest.approx(losses(plain), rel=0.02)


@pytest.mark.parametrize("task", ["knn", "linear", "finetune"])
def test_an_evaluation_beats_chance(recipe, plain, tmp_path, task):
    settings = {"data.root": recipe["data.root"]}
    if task == "finetune":
        settings |= {"eval.steps": 150, "train.batch_size": recipe["train.batch_size"]}
    encoder = plain / "encoder.safetensors"
    outcome = dcfast("eval", task, encoder, "--out", tmp_path, *flags(settings))
    assert outcome.code == 0, outcome.err
    # Chance is 10%, and the standard error under 2 points.
    assert json.loads((tmp_path / f"{task}.json").read_text())["top1"] > 16
