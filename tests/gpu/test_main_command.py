"""`deepspeed dcfast/train.py --cfg r18_in1k.toml` with its default speed, against the plain path.

`make gpu-check` runs this on a card. `pytest -m long tests/gpu` rehearses it on a CPU, where only
the images and the batch are smaller.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from dcfast.artifacts.metrics import read_metrics
from dcfast.study.jobs import launch_command, visible_gpus
from dcfast_kernels import ColoringTarget
from support.pictures import write_photos
from support.runs import REPOSITORY, SCRIPTS, dcfast, flags

pytestmark = pytest.mark.long
ON_GPU = torch.cuda.is_available()
# Each half is long enough to capture a graph and replay it.
STEPS = 12
PLAIN = {
    "train.precision": "fp32",
    "engine.kernels": "torch",
    "engine.compile": False,
    "engine.cuda_graph": False,
    "engine.zero_stage": 0,
}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """The start of a run that is long enough to be compiled by default, on 120 photographs."""
    if data := os.environ.get("DCFAST_TEST_DATA"):
        root = Path(data, "photos").resolve()
    else:
        root = write_photos(tmp_path_factory.mktemp("photos"), 120)
    # The rate rises for 1,000 steps. A faster rise magnifies rounding tenfold at each step.
    sizes = {"train.batch_size": 60, "train.warmup_epochs": 500}
    if not ON_GPU:
        sizes = {"train.batch_size": 8, "train.warmup_epochs": 67, "data.image_size": 72}
    return sizes | {
        "data.root": root,
        "train.epochs": 5000,
        # An E from so few images may be no more than chance, which would turn coloring off.
        "target.require_signal": "never",
        "run.log_every": 1,
        "eval.knn": False,
    }


def launch(ranks, folder, settings, steps):
    script = shutil.which("deepspeed", path=os.pathsep.join([str(SCRIPTS), os.environ["PATH"]]))
    launcher, cards = launch_command(ranks, visible_gpus()[:ranks])
    count = [word for word in launcher if word.startswith("--num_gpus")]
    words = flags(settings | {"run.dir": folder, "run.stop_after_steps": steps})
    job = subprocess.run(
        [script, *count, "dcfast/train.py", "--cfg", "r18_in1k.toml", *words],
        cwd=REPOSITORY,
        env=os.environ | cards,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(job.stdout)
    assert job.returncode == 0
    return job.stdout


def losses(folder, steps):
    rows = read_metrics(folder / "metrics.jsonl")
    assert len(rows) == steps
    return [row[term] for row in rows for term in ("whitening", "coloring")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    yield folder
    shutil.rmtree(folder)  # A checkpoint takes a gigabyte.


@pytest.mark.parametrize("ranks", [1, 2], ids=["one rank", "two ranks"])
def test_the_launcher_builds_e_resumes_and_gives_the_plain_losses(settings, runs, ranks):
    if ON_GPU and len(visible_gpus()) < ranks:
        pytest.skip("two ranks need two GPUs")
    folder, plain = runs / f"{ranks}", runs / f"plain-{ranks}"
    assert f"on {ranks} × " in launch(ranks, folder, settings, STEPS // 2)
    target = ColoringTarget.load(folder / "target.safetensors")
    assert (target.dim, target.provenance["settings"]["target.kind"]) == (4096, "vae")
    log = launch(ranks, folder, settings, STEPS)
    assert f"resuming after step {STEPS // 2}" in log
    if ON_GPU and ranks == 1:
        assert ", compiled, in a CUDA graph" in log
        assert "replay its graph" in log
        assert "after all" not in log
    else:
        assert "ZeRO stage 2" in log
    if ON_GPU:
        assert "torch back end" not in log
    same = {"coloring.target": folder / "target.safetensors", "run.stop_after_steps": STEPS}
    words = flags(settings | PLAIN | same | {"run.dir": plain})
    outcome = dcfast("train", "--cfg=r18_in1k", *words)
    assert outcome.code == 0, outcome.err
    assert losses(folder, STEPS) == pytest.approx(losses(plain, STEPS), rel=0.02)


@pytest.mark.skipif(ON_GPU, reason="a card has run Triton above")
def test_triton_s_interpreter_gives_the_torch_back_end_s_losses(settings, runs):
    """With narrower heads, since at 4096 the interpreter takes two minutes a step."""
    settings = settings | {"method.width": 256, "coloring.width": 256, "target.epochs": 1}
    launch(1, runs / "torch", settings | {"engine.kernels": "torch"}, 3)
    same = {"coloring.target": runs / "torch/target.safetensors", "engine.kernels": "triton"}
    launch(1, runs / "triton", settings | same, 3)
    found, expected = losses(runs / "triton", 3), losses(runs / "torch", 3)
    print(found, expected)
    assert found == pytest.approx(expected, rel=5e-3)
