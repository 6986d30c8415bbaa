"""The recipe for a run that names none, chosen from its images and the hardware.

The choices depend on the kind of device and never on a timing, so they are repeatable.
"""

import logging
import math
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dcfast.config import Config, build_config
from dcfast.config.keys import flatten
from dcfast.config.loading import Tables, read_recipe
from dcfast.config.recipes import bundled_recipes
from dcfast.config.schema import PRETRAINED_LR_SCALE
from dcfast.data import list_data
from dcfast.engine.speed import Autocast, resolve_precision
from dcfast.errors import UserError
from dcfast.methods.distill import DistillSettings
from dcfast.models.sizes import area
from dcfast.models.spec import EncoderSpec
from dcfast.pretraining.scores import larger_own_size
from dcfast.pretraining.teacher import USUAL_SIZE
from dcfast.runs.folder import RunFolder
from dcfast.runs.weights import architecture_of
from dcfast.runtime.world import World
from dcfast_kernels.augment import sides
from dcfast_loaders import Dataset, Fit

log = logging.getLogger(__name__)

# The schedule that was validated. A faster machine takes the same steps, since a longer schedule
# or a larger batch would move the encoder further than anyone has tried.
BATCH_SIZE, VIEWS, MOST_EPOCHS = 32, 12_000, 15
# What the teacher's one pass may read in all. A CPU's takes minutes on two cores.
TEACHER_PIXELS = {"cpu": 7_000**2, "cuda": 450_000**2}
SMALLEST_TEACHER_SIZE = 112
# Pretrained networks shrink an image 32 times, so even small images are shown to them this large.
SMALLEST_SIZE = 96
# Fewer images than this cannot replace what the weights forget, so the encoder learns more slowly.
# Images that are new to it still move it far, since their gradients agree from step to step.
IMAGES_FOR_FULL_RATE = 1000
LARGEST_SIZE_FROM_NOTHING = {"cpu": 64, "cuda": USUAL_SIZE}
TIMED_IMAGES = 16
# A backward pass costs two forward ones, and the views and the update about one more.
STEP_IN_FORWARD_PASSES = 4


def default_recipe(flags: Mapping[str, Any], dataset: Dataset | None, world: World) -> Tables:
    """The choices are stored with the run, which then resumes with them on any machine."""
    root = Path(flags.get("data.root") or "default").expanduser().resolve()
    name = root.stem if root.is_file() else root.name
    folder = RunFolder(Path(flags.get("run.dir", Path("runs", name))).expanduser())
    if folder.config.exists() and (folder.has_pretrained() or folder.has_target_work()):
        log.info("Using the settings that %s began with.", folder.path)
        tables = read_recipe(folder.config)
        if tables["train"].get("precision") == "bf16":  # This may be another processor.
            tables["train"]["precision"] = _precision(world)
        return tables

    # An encoder that is named without weights has nothing to keep, and is trained from nothing.
    from_nothing = not flags.get("model.weights", "model.backbone" not in flags)
    distils = flags.get("method.name") == "distill"
    base = "own_images" if not from_nothing else "small_distill" if distils else "small_cpu"
    tables = read_recipe(bundled_recipes()[base])
    tables["run"]["dir"], tables["data"] = str(folder.path), {"eval_crop": 1.0}
    asked = build_config(tables, flags)
    train = list_data(asked, dataset, quiet=True).train
    headers = list(train.probe(train.store.header))
    side = _usual_side([(header.height, header.width) for header in headers], asked.data.fit)
    epochs = asked.train.epochs if "train.epochs" in flags else None
    # bf16 would round these to 8 bits.
    is_deep = any(file.header.is_deep for file in train.sampled_files)
    choices: dict[str, Any] = {"train.precision": "auto" if is_deep else _precision(world)}
    choices |= _choose(len(train), side, epochs, from_nothing, world)
    for key, value in choices.items():
        section, name = key.split(".")
        tables[section][name] = value
    if isinstance(asked.method, DistillSettings):
        size = _teacher_size(asked.method.teacher, len(train), side, world)
        choices["method.teacher_size"] = tables["method"]["distill"]["teacher_size"] = size

    chosen = flatten(build_config(tables, flags))
    log.info(
        "For %d images of about %d pixels on a %s, dcfast uses:", len(train), side, _kind(world)
    )
    if from_nothing:
        log.info("  the recipe for training from nothing, because model.weights names no weights")
    first = ("model.weights", "method.name", "method.teacher")
    for key in dict.fromkeys((*first, *choices, "train.epochs", "views.crop_scale")):
        if chosen.get(key) is not None:
            log.info("  %s = %s%s", key, chosen[key], " (as you asked)" if key in flags else "")
    return tables


def _usual_side(extents: list[tuple[int, int]], fit: Fit) -> int:
    """The side of a square that holds the pixels which this fit keeps of a typical image."""
    short, long = np.sort(extents or [(32, 32)]).T
    return int(np.median({"crop": short, "squash": np.sqrt(short * long), "pad": long}[fit]))


def _choose(
    images: int, side: int, epochs: int | None, from_nothing: bool, world: World
) -> dict[str, Any]:
    if from_nothing:
        size = min(side, LARGEST_SIZE_FROM_NOTHING[world.device.type])
        batch = max(2, world.size, min(256, images // 4))
        return {"data.image_size": max(16, size), "train.batch_size": batch}
    epochs = epochs or int(np.clip(round(VIEWS / images), 1, MOST_EPOCHS))
    share_of_rate = min(1, images / IMAGES_FOR_FULL_RATE)
    return {
        # Half of the size that the weights know can cost photographs 25 points of kNN.
        "data.image_size": int(np.clip(2 * side // 16 * 16, SMALLEST_SIZE, USUAL_SIZE)),
        "train.batch_size": max(2, world.size, min(BATCH_SIZE, images // 2)),
        "train.epochs": epochs,
        "train.warmup_epochs": epochs / 10,
        "optimizer.encoder_lr_scale": round(PRETRAINED_LR_SCALE * share_of_rate, 4),
    }


def _teacher_size(teacher: str | Path, images: int, side: int, world: World) -> int:
    """A whole number of the teacher's patches, so that none is padded or cut off."""
    patch = _patch_side(teacher)
    wanted = min(side, (TEACHER_PIXELS[world.device.type] / images) ** 0.5)
    fewest, most = math.ceil(SMALLEST_TEACHER_SIZE / patch), USUAL_SIZE // patch
    return patch * max(fewest, min(most, round(wanted / patch)))


def _patch_side(teacher: str | Path) -> int:
    try:
        return architecture_of(teacher, USUAL_SIZE).patch_side
    except UserError as error:
        raise UserError(f"method.teacher cannot be used: {error}") from None


def _precision(world: World) -> str:
    """A CPU that has instructions for bf16 trains about twice as fast in it."""
    has_bf16 = world.device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    return "bf16" if has_bf16 else "auto"


def _kind(world: World) -> str:
    return "GPU" if world.device.type == "cuda" else "CPU"


def log_expected_time(
    config: Config, teacher: EncoderSpec | None, data: Dataset, world: World
) -> None:
    """From one small batch through each network, so it leaves out the time to read the images."""
    images, size = len(data.train), config.data.image_size
    # The scores see every image before and after, and again if the start knows a larger size.
    scorings = 2 + area(larger_own_size(config) or 0) / area(size)
    passes = scorings * (images + len(data.val or ())) * config.eval.knn
    passes += STEP_IN_FORWARD_PASSES * config.train.epochs * config.view_count * images

    def duration(spec: EncoderSpec, count: float) -> timedelta:
        seconds = count * _seconds_per_image(spec, config, world) / world.size
        return timedelta(seconds=round(seconds))

    own = duration(config.encoder_spec, passes)
    teaching = duration(teacher, images) if teacher else timedelta()
    log.info("Expect this run to take about %s.", own + teaching)
    if teaching:
        log.info("Of that, %s is the teacher's pass, which skips images that it knows.", teaching)


@torch.no_grad()
def _seconds_per_image(spec: EncoderSpec, config: Config, world: World) -> float:
    precision = resolve_precision(config.train.precision, world.device)
    network = Autocast(spec.build(), world.device, precision).to(world.device).eval()
    count = TIMED_IMAGES * (1 if world.device.type == "cpu" else 8)
    batch = torch.zeros(count, *sides(spec.image_size), spec.channels, device=world.device)
    times = []
    for _ in range(4):  # The first call prepares its kernels, and others may be interrupted.
        started = time.monotonic()
        network(batch.permute(0, 3, 1, 2)).cpu()
        times.append(time.monotonic() - started)
    return min(times) / count
