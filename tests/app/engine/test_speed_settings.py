"""The ways to a faster step change neither the losses, nor BatchNorm, nor resuming."""

import json
import re
import time
from contextlib import contextmanager
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from dcfast.artifacts.metrics import read_metrics
from dcfast.config import load_config
from dcfast.config.parts import Feeding
from dcfast.data import open_data
from dcfast.engine.loop import train
from dcfast.engine.profile import PARTS, time_by_part
from dcfast.engine.reporter import StepResult
from dcfast.engine.speed import Autocast
from dcfast.engine.trainer import Trainer
from dcfast.loading import GrowingViews, training_loader
from dcfast.methods import METHODS
from dcfast.runtime.world import World
from dcfast.targets import build
from dcfast_kernels import ColoringTarget
from dcfast_kernels.augment import triton_views
from support.needs import needs_gpu
from support.ranks import run_ranks
from support.runs import (
    endless_plan,
    flags,
    largest_gap,
    last_checkpoint,
    run_jobs,
    task_and_batch,
    tiny_config,
    train_tiny,
)
from support.toy import ToyBatches, ToyTask, toy_plan

PLAIN = {"train.precision": "fp32", "engine.compile": False, "engine.cuda_graph": False}
METHODS_AND_OPTIMIZERS = [*product(METHODS, ["adamw", "lars"]), ("barlow", "muon")]
FASTER = {
    "bf16": {"train.precision": "bf16"},
    "compiled": {"engine.compile": True},
    "graph": {"engine.cuda_graph": True},
    "all": {"train.precision": "bf16", "engine.compile": True, "engine.cuda_graph": True},
}


@pytest.fixture(scope="module")
def base(finished_run):
    settings = {"coloring.target": finished_run / "target.safetensors", "optimizer.name": "lars"}
    return PLAIN | settings | {"eval.knn": False}


@contextmanager
def passes_taken():
    """For each step, the dtype of the networks' outputs, and whether compiled code made them."""
    passes, forward = [], Autocast.forward

    def noted(network, *inputs):
        outputs = forward(network, *inputs)
        made = outputs["embeddings"]
        if made.requires_grad and not made.is_meta:
            passes.append((made.dtype, made.grad_fn.name() == "CompiledFunctionBackward"))
        return outputs

    with patch.object(Autocast, "forward", noted):
        yield passes


def losses(folder):
    rows = read_metrics(folder / "metrics.jsonl")
    assert rows
    return [row["loss"] for row in rows]


@pytest.mark.parametrize(
    "name",
    ["bf16", "compiled", *(pytest.param(name, marks=needs_gpu) for name in ("graph", "all"))],
)
def test_a_speed_setting_gives_the_plain_losses_and_resumes(images, base, tmp_path, name):
    # The first steps of a real run, which are early in a long warm-up.
    base = base | {"train.epochs": 480, "train.warmup_epochs": 40, "run.stop_after_steps": 8}
    faster = base | FASTER[name]
    for folder, settings in [
        ("plain", base),
        ("whole", faster),
        ("parts", faster | {"run.stop_after_steps": 3}),
        ("parts", faster),
    ]:
        with passes_taken() as passes:
            log = train_tiny(images, tmp_path / folder, settings).out
        precision = torch.bfloat16 if settings["train.precision"] == "bf16" else torch.float32
        assert passes[0] == (precision, settings["engine.compile"])
    assert ("replay its graph" in log) == faster["engine.cuda_graph"]
    assert losses(tmp_path / "whole")[:5] == pytest.approx(losses(tmp_path / "plain")[:5], rel=0.02)
    plain, whole, parts = (last_checkpoint(tmp_path / n) for n in ("plain", "whole", "parts"))
    for key in (key for key in plain if key.endswith("num_batches_tracked")):
        assert whole[key] == parts[key] == plain[key]
    if torch.cuda.is_available():  # cuDNN adds in no fixed order.
        assert losses(tmp_path / "parts") == pytest.approx(losses(tmp_path / "whole"), rel=0.02)
    else:
        assert largest_gap(whole, parts) == 0


def compiled_steps(images, jobs):
    with passes_taken() as passes:
        run_jobs(images, jobs, False)
    return [is_compiled for _, is_compiled in passes]


@pytest.mark.parametrize("name", ["barlow", pytest.param("dino", marks=pytest.mark.long)])
def test_compiling_gives_the_same_losses_under_zero(images, base, tmp_path, name):
    settings = base | {"method.name": name, "optimizer.lr": 0.03, "run.stop_after_steps": 3}
    settings |= {"method.hidden_width": 24, "engine.zero_stage": 2}
    jobs = [(tmp_path / str(on), settings | {"engine.compile": on}) for on in (False, True)]
    assert run_ranks(compiled_steps, 1, images, jobs) == [[False] * 3 + [True] * 3]
    assert losses(tmp_path / "True") == pytest.approx(losses(tmp_path / "False"), rel=1e-3)


@needs_gpu
@pytest.mark.parametrize(("name", "optimizer"), METHODS_AND_OPTIMIZERS)
def test_every_method_runs_in_a_cuda_graph(images, base, tmp_path, name, optimizer):
    settings = base | {"method.name": name, "method.width": 8, "train.start_size": 16}
    settings |= {"train.epochs": 8, "optimizer.name": optimizer, "optimizer.lr": 1e-4}
    settings |= {"train.precision": "bf16"}
    if name == "distill":
        settings["method.teacher"] = base["coloring.target"].parent
    for folder, graphed in [("plain", False), ("graph", True)]:
        train_tiny(images, tmp_path / folder, settings | {"engine.cuda_graph": graphed})
    assert losses(tmp_path / "graph") == pytest.approx(
        losses(tmp_path / "plain"), rel=0.02, abs=1e-3
    )


@pytest.mark.parametrize(("name", "optimizer"), METHODS_AND_OPTIMIZERS)
def test_a_step_never_reads_a_tensor_s_value(name, optimizer):
    """Fake tensors have no values, so any read that would wait for a GPU raises."""
    settings = {"method.name": name, "optimizer.name": optimizer, "train.batch_size": 8}
    config = load_config("small_cpu", flags(settings | {"coloring.width": 4, "method.width": 4}))
    task, batch = task_and_batch(config, ColoringTarget(torch.eye(4)), World())
    trainer = Trainer(task, endless_plan(config), World(), None)
    with FakeTensorMode(allow_non_fake_inputs=True):
        result = trainer.train_step(batch)
    assert result.term_names[0] == "loss"


def test_the_loop_reads_results_only_at_log_lines(tmp_path, monkeypatch):
    taken, read_at = [], []

    def spy(result):
        read_at.append(len(taken))
        return result.readings.tolist()

    monkeypatch.setattr(StepResult, "_values", property(spy))
    plan = toy_plan(tmp_path, 12)
    plan = type(plan)(**{**vars(plan), "log_every": 5})
    batches = ToyBatches(256, World(), poisoned=[7])
    train(ToyTask(World()), batches, plan, World(), [lambda _, result: taken.append(result) or {}])
    assert sorted(set(read_at)) == [1, 5, 10, 12]
    rows = [(row["step"], "skipped" in row) for row in read_metrics(plan.metrics)]
    assert rows == [(1, False), (5, False), (7, True), (10, False), (12, False)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"engine.cuda_graph": True, "train.micro_batch_size": 8},
            "engine.cuda_graph is true, but",
        ),
        ({"engine.compile": True}, "no-such-compiler is not installed"),
    ],
)
def test_a_setting_that_cannot_run_is_an_error(images, tmp_path, monkeypatch, settings, message):
    for variable in ("CC", "CXX"):
        monkeypatch.setenv(variable, "no-such-compiler")
    assert message in train_tiny(images, tmp_path / "run", settings, fails=True).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_triton_s_losses_and_views_train_as_torch_s_do(images, base, tmp_path, ranks):
    settings = base | {"run.stop_after_steps": 2, "train.batch_size": 4, "optimizer.lr": 0.03}
    settings |= {"views.blur": "0.5,0.5", "engine.zero_stage": 2 * (ranks - 1)}
    jobs = [(tmp_path / name, settings | {"engine.kernels": name}) for name in ("torch", "triton")]
    if ranks == 1:
        with patch.object(triton_views, "render", wraps=triton_views.render) as fused:
            run_jobs(images, jobs, False)
        assert fused.call_count == 2 * 2
    else:
        run_ranks(run_jobs, ranks, images, jobs, False)
    assert losses(tmp_path / "triton") == pytest.approx(losses(tmp_path / "torch"), rel=5e-3)


def test_views_grow_by_quarters_and_end_at_full_size():
    config = load_config("r18_in1k", ["--train.start_size", "128"])
    sizes = [Feeding.of(config).size_in_epoch(epoch) for epoch in range(100)]
    assert sizes == [128] * 25 + [160] * 25 + [192] * 25 + [224] * 25
    short = load_config("r18_in1k", ["--train.start_size=128", "--train.epochs=1"])
    assert Feeding.of(short).size_in_epoch(0) == 224


def test_growing_views_keep_the_samples_and_resume_exactly(images, base, tmp_path):
    settings = base | {"train.start_size": 16, "train.epochs": 4}
    config = tiny_config(images, tmp_path, settings)
    loader = training_loader(Feeding.of(config), open_data(config.data).train, World(), views=2)
    with loader, GrowingViews(Feeding.of(config), loader, World()) as growing:
        for epoch, size in enumerate([16, 16, 24, 32]):
            batch = next(growing.epoch(epoch, 1))
            assert batch.views[1].shape[-1] == size
            assert torch.equal(batch.indices, next(loader.epoch(epoch, 1)).indices)
    for folder, steps in [("whole", 0), ("parts", 9), ("parts", 0)]:
        train_tiny(images, tmp_path / folder, settings | {"run.stop_after_steps": steps})
    assert losses(tmp_path / "parts") == pytest.approx(losses(tmp_path / "whole"), rel=1e-3)


def test_a_profile_names_every_part_and_writes_a_trace(images, base, tmp_path):
    assert load_config("small_cpu", ["--run.profile", "--run.seed", "1"]).run.profile
    outcome = train_tiny(images, tmp_path, base | {"run.profile": True})
    shares = dict(re.findall(r"(\w+) +[\d.]+ ms a step +([\d.]+)%", outcome.out))
    assert shares.keys() == set(PARTS)
    assert sum(map(float, shares.values())) == pytest.approx(100, abs=0.5)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"data", "augmentation", "networks", "losses", "optimiser"} <= {
        e.get("name") for e in events
    }


def test_time_inside_another_part_is_counted_once():
    spans = [
        ("data", 0, 10),
        ("augmentation", 4, 9),
        ("networks", 12, 30),
        ("gloo:all_reduce", 25, 32),
    ]
    events = [
        SimpleNamespace(name=name, time_range=SimpleNamespace(start=start, end=end))
        for name, start, end in [*spans, ("aten::mm", 13, 20)]
    ]
    spent = {part: time for part, time in time_by_part(events).items() if time}
    assert spent == {"other": 2, "data": 5, "augmentation": 5, "networks": 13, "communication": 7}


def test_the_summary_times_each_stage_across_a_stop(images, tmp_path, monkeypatch):
    """On a clock that each step moves on by an hour, and the pass for E by ten."""
    ahead = [0]

    def taking(hours, function):
        def timed(*arguments, **options):
            ahead[0] += 3600 * hours
            return function(*arguments, **options)

        return timed

    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(
            time, name, partial(lambda real: real() + ahead[0], getattr(time, name))
        )
    monkeypatch.setattr(Trainer, "train_step", taking(1, Trainer.train_step))
    monkeypatch.setattr(build, "correlate", taking(10, build.correlate))
    for steps in (3, 0):
        train_tiny(images, tmp_path, {"run.stop_after_steps": steps, "eval.knn": False})
        ahead[0] += 3600 * 24
    seconds = json.loads((tmp_path / "summary.json").read_text())["seconds"]
    assert seconds == pytest.approx({"target": 3600 * (4 + 10), "pretrain": 3600 * 8}, abs=600)


@pytest.mark.parametrize("steps", [400, pytest.param(12_480, marks=pytest.mark.long)])
def test_memory_stays_flat(images, base, tmp_path, monkeypatch, steps):
    """The long form is ten times the steps of `small_cpu` on 20,000 images."""
    resident, learn = [], Trainer.train_step

    def measured(trainer, batch):
        resident.append(psutil.Process().memory_info().rss / 2**20)
        return learn(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", measured)
    settings = {"train.epochs": steps // 4, "run.log_every": 20, "checkpoint.every_steps": 20}
    train_tiny(images, tmp_path, base | settings)
    early, late = max(resident[: steps // 4]), max(resident[steps // 4 :])
    print(f"resident: {early:.1f} MiB in the first quarter, and {late:.1f} MiB after it")
    assert late < early + 10
