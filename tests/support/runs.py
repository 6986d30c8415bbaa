"""Tiny image folders, tiny runs, and the command line in this process or a new one."""

import contextlib
import io
import logging
import re
import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file

import support.example  # noqa: F401
from dcfast.cli import main
from dcfast.config import load_config
from dcfast.config.parts import Networks, Stepping
from dcfast.pretraining.checks import check_encoder
from dcfast.pretraining.memory import check_memory
from dcfast.pretraining.resolve import resolve
from dcfast.pretraining.run import pretrain
from dcfast.pretraining.task import PretrainTask
from dcfast.runtime.process import keep_freed_memory
from dcfast.runtime.world import World
from dcfast_loaders import Batch

REPOSITORY = Path(__file__).parents[2]
SCRIPTS = Path(sys.executable).parent

# On the 64 training images of `write_images`, a run is 8 steps of a few milliseconds.
TINY = {
    "train.batch_size": 16,
    "train.epochs": 2,
    "train.warmup_epochs": 0.5,
    "target.epochs": 1,
    "method.width": 24,
    "coloring.width": 20,
    "run.log_every": 1,
    "data.workers": 0,
}


def write_images(root, *, classes=4, train=16, val=4, size=32):
    """Class folders of noisy colour gradients, with `train` and `val` images of each class."""
    random = np.random.RandomState(0)
    palettes = random.uniform(0, 255, (classes, 2, 2, 3))
    for split, count in {"train": train, "val": val}.items():
        for label in range(classes):
            for number in range(count):
                corners = (palettes[label] + random.normal(0, 50, (2, 2, 3))).clip(0, 255)
                smooth = Image.fromarray(corners.astype(np.uint8)).resize((size, size))
                pixels = (np.asarray(smooth) + random.normal(0, 15, (size, size, 3))).clip(0, 255)
                path = Path(root, split, f"class{label}", f"{number}.png")
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels.astype(np.uint8)).save(path)
    return Path(root)


def flags(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", str(value))]


def tiny_flags(images, folder, settings=None):
    return flags({**TINY, "data.root": images, "run.dir": folder, **(settings or {})})


def tiny_config(images, folder, settings=None):
    return load_config("small_cpu", tiny_flags(images, folder, settings))


def endless_plan(config):
    """For a `Trainer` that is stepped by hand, and never saves."""
    return Stepping.of(config).plan(
        name="steps",
        total_steps=100_000,
        warmup_steps=10,
        checkpoints=None,
        metrics=None,
        static_shapes=True,
    )


def this_world():
    """The world of a function that `run_ranks` started, or of a lone process."""
    return World(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else World()


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def dcfast(*words):
    """Run the command line in this process. A traceback would propagate and fail the test."""
    out, err = io.StringIO(), io.StringIO()
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            main([str(word) for word in words])
    except SystemExit as stop:
        return Outcome(stop.code or 0, out.getvalue(), err.getvalue())
    finally:
        for name in ("dcfast", "dcfast_kernels", "dcfast_loaders"):
            logging.getLogger(name).handlers.clear()
            logging.getLogger(name).setLevel(logging.NOTSET)
    raise AssertionError("the command line always exits")


def assert_refused(outcome, *phrases):
    assert outcome.code == 1
    assert outcome.err.count("\n") == 1, outcome.err
    for phrase in phrases:
        assert str(phrase) in outcome.err
    assert " steps of " not in outcome.out, "it was refused only after training began"


def train_tiny(images, folder, settings=None, *, fails=False):
    """A run must succeed unless `fails`, or two refused runs could pass for two equal ones."""
    outcome = dcfast("train", "--cfg", "small_cpu", *tiny_flags(images, folder, settings))
    assert outcome.code == int(fails), f"fails={fails}, but it ended with {outcome}"
    return outcome


def study_jobs_in_this_process(jobs, *_):
    """Stands in for a study's `run_jobs`, each of whose processes takes seconds to import torch."""
    for job in jobs:
        yield job, "".join(dcfast(*command).err for command in job.commands)


def last_checkpoint(folder):
    return load_file(max(Path(folder, "checkpoints").glob("pretrain-*.safetensors")))


def largest_gap(first, second):
    """The largest absolute difference between two sets of named tensors."""
    assert first.keys() == second.keys()
    gaps = [(first[name].double() - second[name].double()).abs().max() for name in first]
    return torch.stack(gaps).max().item()


def snapshot(folder):
    """Every file's bytes, to show that a refused command changed nothing."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def once_for_each_config(check):
    """A check takes a fifth of a tiny run, and many runs differ only in their folder and stop."""
    passed = set()

    def checked(*arguments, **options):
        key = re.sub(r"RunSettings\(.*?\)", "", repr((arguments, options)))
        if key not in passed:
            check(*arguments, **options)
            passed.add(key)

    return checked


def run_jobs(images, jobs, smooth=True, work=pretrain):
    """Run each (folder, settings) in turn on this process's world.

    Rounding can carry a value across ReLU's kink, and at a full rate on 16 images that one
    gradient grows past any tolerance. `smooth` takes the kink away, so what is left is the engine.
    """
    keep_freed_memory()  # As a command does.
    with contextlib.ExitStack() as stack:
        for check in (check_encoder, check_memory):
            name = f"dcfast.pretraining.run.{check.__name__}"
            stack.enter_context(patch(name, once_for_each_config(check)))
        if smooth:
            stack.enter_context(patch.object(F, "relu", lambda x, inplace=False: F.silu(x)))
            stack.enter_context(patch.object(torch.Tensor, "relu", F.silu))
        if this_world().group:  # Or stage 3 would leave the smaller tensors whole.
            stack.enter_context(patch("dcfast.engine.zero.PERSISTENT_VALUES", 0))
        return [work(resolve(tiny_config(images, *job)), this_world()) for job in jobs]


def task_and_batch(config, target, world, side=32):
    """Pre-training for any method, and this rank's share of a random batch."""
    size = config.train.batch_size
    teacher = torch.randn(size, 6).half()
    indices = torch.arange(world.rank, size, world.size)
    views = list(torch.randn(config.view_count, len(indices), 3, side, side))
    target = target if config.coloring.weight else None
    task = PretrainTask(Networks.of(config), target, world, teacher_features=lambda: teacher)
    return task, Batch(views, indices, None)
