"""CPU time to an accuracy from nothing: dcfast's recipes beside lightly's loops, on one thread.

The time is that of the whole training in a new process, with its decoding and any target stage.
Scoring and most imports are left out. Every encoder is scored by `dcfast.evaluate`.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

import lightly_loops
from dcfast import evaluate, pretrain
from dcfast.config import changed, load_config
from dcfast.config.parts import Feeding
from dcfast.data import list_data
from dcfast.pretraining.recalibration import recalibrated
from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runtime.process import keep_freed_memory
from figures import FIGURES, record

QUIET = {"eval.knn": False, "data.workers": 0}
# As the study `cpu_resnet` trains it, on four fifths of the images.
RESNET = {"model.backbone": "resnet18", "model.stem": "standard", "data.hold_out": True}
RECIPES = {
    "small_fast": ("small_fast", {}),
    "small_cpu": ("small_cpu", {}),
    "cpu_resnet": (
        "small_cpu",
        RESNET
        | {"train.epochs": 8, "train.warmup_epochs": 1, "optimizer.lr": 1e-3, "coloring.weight": 0},
    ),
    "r18_cifar10_fast": (
        "r18_cifar10_fast",
        RESNET | {"train.epochs": 1, "train.warmup_epochs": 0.1, "train.batch_size": 128},
    ),
}
# Each has the best of the rates that were tried for one epoch, with --hold-out.
LOOPS = {
    "lightly_barlow": (lightly_loops.BarlowTwins, 2e-4),
    "lightly_fastsiam": (lightly_loops.FastSiam, 0.5),
}


def by_dcfast(asked, folder):
    recipe, settings = RECIPES[asked.arm]
    given = {
        "train.epochs": asked.epochs,
        "optimizer.lr": asked.lr,
        "data.hold_out": asked.hold_out,
    }
    settings = settings | QUIET | {key: value for key, value in given.items() if value}
    pretrain(asked.data, folder, recipe=recipe, settings=settings | {"run.seed": asked.seed})
    return load_config(str(folder / "config.toml")).train.epochs


def by_lightly(asked, folder):
    """It gets `small_fast`'s encoder and views, and its BatchNorm is recalibrated alike."""
    method, lr = LOOPS[asked.arm]
    given = {"data.root": str(asked.data), "data.hold_out": asked.hold_out, "run.seed": asked.seed}
    config, epochs = changed(load_config("small_fast"), given | QUIET), asked.epochs or 1
    split = list_data(config.data).train
    encoder = lightly_loops.train(method, config, split, epochs=epochs, lr=asked.lr or lr)
    encoder = recalibrated(encoder, Feeding.of(config), split, torch.device("cpu"))
    StoredEncoder(encoder, config.encoder_spec).save(folder / "encoder.safetensors")
    return epochs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/CLASS and val/CLASS")
    parser.add_argument("arm", choices=[*RECIPES, *LOOPS])
    parser.add_argument("--epochs", type=int, help="in place of the arm's own")
    parser.add_argument("--lr", type=float, help="in place of the arm's own; nothing is recorded")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--hold-out", action="store_true", help="score held-out images; nothing is recorded"
    )
    parser.add_argument("--out", type=Path, default=FIGURES, help="default: bench/figures.json")
    asked = parser.parse_args()
    if torch.cuda.is_available():
        parser.error("this times a CPU, so set CUDA_VISIBLE_DEVICES to nothing")
    torch.set_num_threads(1)
    keep_freed_memory()  # As `dcfast train` does. The peers gain by it too.

    with tempfile.TemporaryDirectory() as name:
        folder, started = Path(name), time.process_time()
        epochs = (by_lightly if asked.arm in LOOPS else by_dcfast)(asked, folder)
        figures = {"seconds": round(time.process_time() - started, 1)}
        for task in ["knn"] if asked.hold_out else ["knn", "linear"]:
            settings = {"data.hold_out": asked.hold_out, "data.workers": 0}
            result = evaluate(
                task, folder / "encoder.safetensors", data=asked.data, settings=settings
            )
            figures[task] = round(result["top1"], 2)
    key = {"data": asked.data.name, "arm": asked.arm, "epochs": epochs, "seed": asked.seed}
    print(key | {"lr": asked.lr} | figures)
    if not (asked.hold_out or asked.lr):
        record("time to accuracy", key, figures, asked.out)


if __name__ == "__main__":
    main()
