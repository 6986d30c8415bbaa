"""Whole commands, each from a new process, beside what a user would write in their place.

Each row is the median of its rounds, in which dcfast and its peer take turns. dcfast's cache is
empty in each. Run it with PYTHONPATH=tests.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from fnmatch import fnmatchcase
from itertools import pairwise, product
from pathlib import Path

from closing_table import instructions
from command_inputs import CLASSES, DINO, LARGE, PARQUETS, PHOTOS, SIDES, TARS, TINY, Inputs
from figures import FIGURES, record

DCFAST = sys.executable, "-m", "dcfast"
PLAIN = sys.executable, Path(__file__).with_name("plain_commands.py")
IMPORT_TORCH = {"`import torch`": (sys.executable, "-c", "import torch")}
PYTHON_CALLS = {
    "dcfast.embed": "dcfast.embed(model, images)",
    "dcfast.evaluate": "dcfast.evaluate('knn', model, data=images, out=out)",
    "dcfast.load_encoder": "dcfast.load_encoder(model)",
}
EVALUATIONS = "eval knn", "eval linear"
# A command, an encoder, a kind of input, and how many of that kind.
CASES = [
    *product(["data", "preview", "pack"], [None], [PHOTOS], [360, 3600]),
    ("predict", "resnet18", PHOTOS, 1),
    *product(["embed", "predict"], ["resnet18"], [PHOTOS], [360, 3600]),
    *product(["embed", "predict"], ["resnet18"], [LARGE], [360]),
    ("embed", "resnet18", LARGE, 3600),
    ("embed", DINO, PHOTOS, 360),
    *product(["embed", "predict"], ["small"], [TINY], [360, 3600, 36_000]),
    *product(["embed"], ["small"], [TARS, PARQUETS], [300, 3000]),
    *product(EVALUATIONS, ["resnet18"], [PHOTOS], [360]),
    *product([*EVALUATIONS, "eval finetune", "report"], ["small"], [TINY], [2500, 25_000]),
    *product(EVALUATIONS, ["small"], [CLASSES], [100, 1000]),
    *(
        (f"export {to}", "resnet18", PHOTOS, 0)
        for to in ("onnx", "timm", "torchvision", "detectron2")
    ),
    ("export int8", "resnet18", PHOTOS, 360),
    *product(["dcfast.embed", "dcfast.evaluate"], ["resnet18"], [PHOTOS], [360]),
    ("dcfast.load_encoder", "resnet18", PHOTOS, 0),
]
# A case gets no further round once it has taken so many seconds.
ENOUGH_SECONDS = 45


def words_of(inputs, out, command, backbone, kind, count):
    """dcfast's words, and each peer's by its name."""
    images, task = inputs.images(kind, count), command.split()[-1]
    model = inputs.model(backbone, command == "predict") if backbone else None
    root = "--data.root", images

    def plain(task, name="the plain way"):
        if not task or kind in (CLASSES, TARS, PARQUETS):  # These only show how the time grows.
            return {}
        weights = inputs.model(backbone, False)
        return {name: (*PLAIN, task, backbone, weights, SIDES[backbone], images, out / "a")}

    if command in PYTHON_CALLS:
        program = f"import dcfast, sys; model, images, out = sys.argv[1:]; {PYTHON_CALLS[command]}"
        like = {"dcfast.embed": "embed", "dcfast.evaluate": "knn"}.get(command)
        return (sys.executable, "-c", program, model, images, out), plain(like)
    if command in ("embed", "predict"):
        words = (*DCFAST, command, model, images, "--out", out / "result.npz")
        return words, plain(task) if count > 1 else IMPORT_TORCH
    if command in EVALUATIONS:
        peers = plain(task) | plain(task == "linear" and "tuned", "the same, tuned")
        return (*DCFAST, "eval", task, model, *root, "--out", out), peers
    if command.startswith("export"):
        form = ("onnx", "--int8", *root) if task == "int8" else (task,)
        words = (*DCFAST, "export", model, "--format", *form, "--out", out / "model")
        return words, plain(task == "onnx" and task)
    words = {
        "data": ("data", images),
        "pack": ("pack", images, "--out", out / "pack"),
        "preview": ("preview", "--cfg", "r18_in1k", *root, "--out", out / "a.png"),
        "report": ("report", model, *root, "--out", out / "a.html"),
        "eval finetune": ("eval", task, model, *root, "--train.epochs", 1, "--out", out),
    }[command]
    return (*DCFAST, *words), IMPORT_TORCH if command == "data" else {}


def timed(words, out):
    """Seconds by the clock and of the CPU, the longest wait for a line, and any accuracy."""
    for stored in [out, *out.parent.glob("*.eval")]:  # A report would reuse its own scores.
        shutil.rmtree(stored, ignore_errors=True)
    out.mkdir()
    variables = os.environ | {"DCFAST_CACHE": str(out / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    before, lines = resource.getrusage(resource.RUSAGE_CHILDREN), [(time.perf_counter(), "")]
    with subprocess.Popen(list(map(str, words)), env=variables, **pipes) as process:
        lines += ((time.perf_counter(), line) for line in process.stdout)
    times = [moment for moment, _ in lines] + [time.perf_counter()]
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, words))} failed:\n{''.join(line for _, line in lines)}")
    figures = {
        "clock": times[-1] - times[0],
        "cpu": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        "silence": max(later - earlier for earlier, later in pairwise(times)),
    }
    for path in out.glob("*.json"):
        figures["top1"] = json.loads(path.read_text())["top1"]
    return figures


def measured(ways, out, most_rounds):
    rounds, started = [], time.perf_counter()
    while len(rounds) < most_rounds and time.perf_counter() - started < ENOUGH_SECONDS:
        rounds.append({way: timed(words, out) for way, words in ways.items()})
    medians = {
        way: {name: round(statistics.median(each[way][name] for each in rounds), 2) for name in own}
        for way, own in rounds[0].items()
    }
    return {"rounds": len(rounds), "dcfast": medians.pop("dcfast"), "peers": medians}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="JPEGs, in train/CLASS and val/CLASS")
    parser.add_argument(
        "tiny", type=Path, help="PNGs of 32 pixels, such as CIFAR's, laid out alike"
    )
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns, such as 'embed small*'")
    parser.add_argument("--rounds", type=int, default=3, help="the most that a case gets")
    parser.add_argument("--out", type=Path, default=FIGURES, help="default: bench/figures.json")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inputs, out = Inputs(asked.photos, asked.tiny, Path(folder)), Path(folder, "out")
        for case in CASES:
            if not any(fnmatchcase(" ".join(map(str, case)), pattern) for pattern in asked.only):
                continue
            ours, peers = words_of(inputs, out, *case)
            figures = measured({"dcfast": ours} | peers, out, asked.rounds)
            print(*case, figures, flush=True)
            key = dict(zip(["command", "encoder", "kind", "count"], case, strict=True))
            record("commands", key | {"instructions": instructions()}, figures, asked.out)


if __name__ == "__main__":
    main()
