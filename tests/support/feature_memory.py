"""An evaluation's peak resident memory, on made-up images whose features are wide and cheap."""

import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from dcfast.config.schema import DataSettings
from dcfast.evaluation import embedding, evaluate, labelled
from dcfast.evaluation.encoders import EvalEncoder
from dcfast.models.spec import EncoderSpec
from dcfast.runtime.process import keep_freed_memory
from dcfast_loaders import Dataset, Split
from dcfast_loaders.dataset.stores import ArrayStore, Names
from support.ranks import run_ranks
from support.runs import this_world

WIDTH, SIDE, PROBE_STEPS = 2048, 16, 5
SPEC = EncoderSpec(
    backbone="small",
    small_stem=False,
    image_size=SIDE,
    eval_crop=1.0,
    mean=(0.5,) * 3,
    std=(0.25,) * 3,
)


def peak_over_features(task, *, rows, queries, classes, ranks=1):
    """The ranks' summed rise over the size of the features, and their summed CPU seconds.

    Each rank is a new process, since one that has freed memory would reuse it unseen.
    """
    with tempfile.TemporaryDirectory() as folder:
        arguments = task, rows, queries, classes, Path(folder)
        if ranks > 1:
            found = run_ranks(_rise, ranks, *arguments)
        else:
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                found = [pool.submit(_rise, *arguments).result()]
    rise, seconds = np.sum(found, 0)
    return rise / (4 * rows * WIDTH), seconds


def _rise(task, rows, queries, classes, folder):
    """`rows` counts the queries too. A tiny evaluation first loads what is imported late."""
    keep_freed_memory()
    torch.manual_seed(0)
    network = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(48, WIDTH))
    encoder = EvalEncoder("wide", network, SPEC, "wide", folder)
    _run(task, encoder, _images(64, 16, 2))
    data = _images(rows, queries, classes)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    start, began = _status("VmRSS"), time.process_time()
    _run(task, encoder, data)
    return _status("VmHWM") - start, time.process_time() - began


def _images(rows, queries, classes):
    pixels = np.random.default_rng(0).integers(0, 256, (rows, 3, SIDE, SIDE), np.uint8)
    store = ArrayStore(Names(f"{number}.png" for number in range(rows)), pixels)
    whole = Split(Path("made-up"), store, np.arange(rows) % classes)
    train, val = (whole.subset(part) for part in np.split(np.arange(rows), [rows - queries]))
    return whole, Dataset(train, val, tuple(map(str, range(classes))))


def _run(task, encoder, images):
    (whole, data), folder = images, encoder.results
    flags = {"data.root": str(folder), "data.workers": 0}
    with (
        patch.object(evaluate, "open_eval_encoder", return_value=encoder),
        patch.object(embedding, "open_eval_encoder", return_value=encoder),
        patch.object(labelled, "open_data", return_value=data),
        patch.object(embedding, "open_images", return_value=whole),
    ):
        if task == "embed":
            embedding.embed_images(
                folder, folder, folder / "f.npz", DataSettings(), this_world(), force=True
            )
        else:
            steps = {"eval.steps": PROBE_STEPS} if task == "linear" else {}
            evaluate.evaluate(task, "wide", flags | steps, this_world())


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])
