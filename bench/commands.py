"""Whole commands, each from a new process, beside what a user would write in their place.

The encoders have random weights, which take as long as trained ones. Each row is the median of the
rounds, in which dcfast and its peer take turns. dcfast's cache of listings is empty in each.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from fnmatch import fnmatchcase
from functools import cache
from itertools import cycle
from pathlib import Path

from PIL import Image
from torch import nn

from dcfast.export.classifier_file import Classifier, save_classifier
from dcfast.models.spec import EncoderSpec
from dcfast.runs.encoder_file import StoredEncoder
from dcfast_loaders import ORDINARY
from figures import FIGURES, record

DCFAST = sys.executable, "-m", "dcfast"
PLAIN = sys.executable, Path(__file__).with_name("plain_commands.py")
IMPORT_TORCH = "import torch", (sys.executable, "-c", "import torch")
DINO = "vit_small_patch14_dinov2"
SIDES = {"resnet18": 224, "small": 32, DINO: 224}
KINDS = {"photographs": None, "12-megapixel photographs": (4000, 3000), "32-pixel images": (32, 32)}
CLASSES = 10


class Inputs:
    def __init__(self, photos, folder):
        self.photos, self.folder, self.out = (
            sorted(photos.rglob("*.[jJ][pP]*[gG]")),
            folder,
            folder / "out",
        )
        self.images, self.model = cache(self._images), cache(self._model)

    def _images(self, kind, count):
        """A fifth are in `val`. Each copy ends in bytes of its own, so none is a duplicate."""
        root, size, contents = self.folder / f"{kind}-{count}", KINDS[kind], []
        path = self.folder / ("image.png" if size == (32, 32) else "image.jpg")
        for photo in self.photos[: min(count, 12 if size and size[0] > 1000 else count)]:
            if size:
                Image.open(photo).convert("RGB").resize(size).save(path, quality=90)
            contents.append((path if size else photo).read_bytes())
        for number, content in zip(range(count), cycle(contents)):
            split = "val" if number % 5 == 4 else "train"
            file = root / split / str(number // 5 % CLASSES) / f"{number}{path.suffix}"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content + str(number).encode())
        return root

    def _model(self, backbone, is_classifier):
        framing = {"image_size": SIDES[backbone], "fit": "crop", "eval_crop": 1.0}
        pixels = {"mean": (0.45,) * 3, "std": (0.25,) * 3, "pixel_format": ORDINARY}
        spec = EncoderSpec(backbone=backbone, small_stem=False, **framing, **pixels)
        encoder, path = spec.build().eval(), self.folder / f"{backbone}-{is_classifier}.safetensors"
        if is_classifier:
            head, classes = (
                nn.Linear(encoder.feature_width, CLASSES),
                tuple(map(str, range(CLASSES))),
            )
            save_classifier(path, Classifier(encoder, head, classes, spec, spec.image_size), "0")
        else:
            StoredEncoder(encoder, spec).save(path)
        return path

    def commands(self, command, backbone, kind, count):
        """dcfast's words, and the peer's name and words if it has one."""
        images, out = self.images(kind, count), self.out
        model = self.model(backbone, command == "predict") if backbone else None
        task = command.split()[-1]
        plain = "plain loop", (*PLAIN, task, backbone, SIDES.get(backbone), images, out / "plain")
        if command in ("embed", "predict"):
            words = (*DCFAST, command, model, images, "--out", out / "result.npz")
            return words, plain if count > 1 else IMPORT_TORCH
        if command == "dcfast.embed":
            program = "import dcfast, sys; dcfast.embed(*sys.argv[1:])"
            return (sys.executable, "-c", program, model, images), None
        if command.startswith("eval"):
            steps = ("--eval.steps", 5, "--train.batch_size", 16) if task == "finetune" else ()
            words = (*DCFAST, "eval", task, model, "--data.root", images, "--out", out, *steps)
            return words, None if steps else plain
        if command.startswith("export"):
            words = (*DCFAST, "export", model, "--format", task, "--out", out / "model")
            return words, plain if task == "onnx" else None
        return {
            "data": ((*DCFAST, "data", images), IMPORT_TORCH),
            "pack": ((*DCFAST, "pack", images, "--out", out / "pack"), None),
            "preview": (
                (
                    *DCFAST,
                    "preview",
                    "--cfg",
                    "r18_in1k",
                    "--data.root",
                    images,
                    "--out",
                    out / "a.png",
                ),
                None,
            ),
            "report": (
                (*DCFAST, "report", model, "--data.root", images, "--out", out / "a.html"),
                None,
            ),
        }[command]


PHOTOS, LARGE, TINY = KINDS
CASES = [
    *(
        (command, None, PHOTOS, count)
        for command in ("data", "preview", "pack")
        for count in (360, 3600)
    ),
    *(("predict", "resnet18", PHOTOS, count) for count in (1, 360)),
    *(("embed", "resnet18", PHOTOS, count) for count in (360, 3600)),
    ("embed", "resnet18", LARGE, 120),
    ("embed", DINO, PHOTOS, 120),
    ("predict", "small", TINY, 1),
    *(("embed", "small", TINY, count) for count in (3600, 36_000)),
    ("dcfast.embed", "resnet18", PHOTOS, 360),
    *((f"eval {task}", "resnet18", PHOTOS, 360) for task in ("knn", "linear", "finetune")),
    *(
        (f"eval {task}", "small", TINY, count)
        for task in ("knn", "linear")
        for count in (3600, 36_000)
    ),
    *(
        (f"export {to}", "resnet18", PHOTOS, 0)
        for to in ("onnx", "timm", "torchvision", "detectron2")
    ),
    ("report", "resnet18", PHOTOS, 360),
]


def seconds_of(words, out):
    """By the clock, and of the CPU."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    variables = os.environ | {"DCFAST_CACHE": str(out / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(list(map(str, words)), env=variables, capture_output=True, text=True)
    clock, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, words))} failed:\n{done.stderr}")
    return clock, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs, which the inputs are made of")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns, such as 'embed small*'")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=FIGURES, help="default: bench/figures.json")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(asked.photos, Path(folder))
        for case in CASES:
            if not any(fnmatchcase(" ".join(map(str, case)), pattern) for pattern in asked.only):
                continue
            ours, peer = inputs.commands(*case)
            ways = {"dcfast": ours} | ({"peer": peer[1]} if peer else {})
            rounds = [
                [seconds_of(words, inputs.out) for words in ways.values()]
                for _ in range(asked.rounds)
            ]
            figures = {"peer": peer and peer[0], "rounds": asked.rounds}
            for way, times in zip(ways, zip(*rounds, strict=True), strict=True):
                clock, cpu = map(statistics.median, zip(*times, strict=True))
                figures |= {f"{way}_clock": round(clock, 2), f"{way}_cpu": round(cpu, 2)}
            key = dict(zip(["command", "encoder", "kind", "images"], case, strict=True))
            print(*case, figures, flush=True)
            record("commands", key, figures, asked.out)


if __name__ == "__main__":
    main()
