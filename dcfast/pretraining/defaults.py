"""The recipe for a run that names none, chosen from its images and the hardware.

The choices depend on the kind of device and never on a timing, so they are repeatable.
"""

import logging
import math
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dcfast.adapting.choice import FEW_IMAGES
from dcfast.config.loading import Tables, read_recipe
from dcfast.config.recipes import bundled_recipes
from dcfast.config.schema import PRETRAINED_LR_SCALE
from dcfast.errors import UserError
from dcfast.models.adapter import Adapted
from dcfast.models.sizes import USUAL_SIZE
from dcfast.runs.weights import architecture_of
from dcfast.runtime.world import World
from dcfast_loaders import Fit, Split

log = logging.getLogger(__name__)

# The schedule that was validated. A faster machine takes the same steps, since a longer schedule
# or a larger batch would move the encoder further than anyone has tried.
BATCH_SIZE, VIEWS, MOST_EPOCHS = 32, 12_000, 15
# An adapter does most of the work, and leaves a few epochs of the last stages.
ADAPTED_EPOCHS, FEWEST_VIEWS, FROZEN_STAGES = 3, 3600, 0.6
# Those move this much faster, given enough images.
FROZEN_SPEED_UP = 4
# It gains nothing from enlarging images further. With many images, it costs less than its backbone
# at the usual size does.
LARGEST_ENLARGEMENT, LARGEST_OF_MANY = 128, 192
# What the teacher's one pass may read in all. A CPU's takes minutes on two cores.
TEACHER_PIXELS = {"cpu": 7_000**2, "cuda": 450_000**2}
SMALLEST_TEACHER_SIZE, TEACHER_SHARE = 112, 0.5
# Pretrained networks shrink an image 32 times, so even small images are shown to them this large.
SMALLEST_SIZE = 96
# Fewer images than this cannot replace what the weights forget, so the encoder learns more slowly.
# Images that are new to it still move it far, since their gradients agree from step to step.
IMAGES_FOR_FULL_RATE = 1000
LARGEST_SIZE_FROM_NOTHING = {"cpu": 64, "cuda": USUAL_SIZE}
# With no weights to keep, a method may have a recipe of its own.
FROM_NOTHING = {"distill": "small_distill"}


class Asked(NamedTuple):
    """What the user's own settings fix, before the rest is chosen."""

    teacher: str | Path | None
    """None also for a module, which may take only the size that it was made for."""
    fit: Fit
    bands: tuple[int, ...]
    epochs: int | None
    from_nothing: bool
    adapts: bool


def folder_for(flags: Mapping[str, Any]) -> Path:
    root = Path(flags.get("data.root") or "default").expanduser().resolve()
    return Path("runs", root.stem if root.is_file() else root.name)


def for_this_machine(tables: Tables, world: World) -> Tables:
    """A run's stored settings, which may have been chosen on another processor."""
    if tables["train"].get("precision") == "bf16":
        tables["train"]["precision"] = _precision(world)
    return tables


def base_recipe(flags: Mapping[str, Any]) -> Tables:
    # An encoder that is named without weights has nothing to keep, and is trained from nothing.
    has_weights = flags.get("model.weights", "model.backbone" not in flags)
    method = flags.get("method.name", "distill" if "method.teacher" in flags else "")
    name = "own_images" if has_weights else FROM_NOTHING.get(method, "small_cpu")
    return read_recipe(bundled_recipes()[name]) | {"data": {"eval_crop": 1.0}}


def choose(train: Split, asked: Asked, world: World) -> dict[str, Any]:
    """Settings by dotted key."""
    headers = train.probe(train.store.header)
    side = _usual_side([(header.height, header.width) for header in headers], asked.fit)
    log.info(
        "For %d images of about %d pixels on a %s, dcfast uses:", len(train), side, _kind(world)
    )
    if asked.from_nothing:
        log.info("  the recipe for training from nothing, because model.weights names no weights")
    # bf16 would round these to 8 bits.
    is_deep = any(file.header.is_deep for file in train.sampled_files)
    choices: dict[str, Any] = {"train.precision": "auto" if is_deep else _precision(world)}
    choices |= _choose(len(train), side, asked, world)
    # A first layer that was fitted to other bands has the most to learn.
    is_rgb = len(asked.bands) == 3 or all(
        header.is_picture or header.bands <= 3 for header in headers
    )
    if asked.adapts and is_rgb and not asked.from_nothing:
        speed_up = max(1, FROZEN_SPEED_UP * min(1, len(train) / IMAGES_FOR_FULL_RATE))
        choices["optimizer.encoder_lr_scale"] *= speed_up
        choices["train.frozen_stages"] = FROZEN_STAGES
    if asked.teacher:
        pixels = TEACHER_PIXELS[world.device.type] / len(train)
        # Beside an adapter, the teacher's pass would be most of the run.
        pixels *= TEACHER_SHARE if asked.adapts else 1
        choices["method.teacher_size"] = _teacher_size(asked.teacher, min(side, pixels**0.5))
    return choices


def log_choices(settings: Mapping[str, Any], chosen: Iterable[str], flags: Container[str]) -> None:
    first = ("model.weights", "method.name", "method.teacher")
    for key in dict.fromkeys((*first, *chosen, "train.epochs", "views.crop_scale")):
        if settings.get(key) is not None:
            log.info("  %s = %s%s", key, settings[key], " (as you asked)" if key in flags else "")


def _usual_side(extents: list[tuple[int, int]], fit: Fit) -> int:
    """The side of a square that holds the pixels which this fit keeps of a typical image."""
    short, long = np.sort(extents or [(32, 32)]).T
    return int(np.median({"crop": short, "squash": np.sqrt(short * long), "pad": long}[fit]))


def _choose(images: int, side: int, asked: Asked, world: World) -> dict[str, Any]:
    if asked.from_nothing:
        size = min(side, LARGEST_SIZE_FROM_NOTHING[world.device.type])
        batch = max(2, world.size, min(256, images // 4))
        return {"data.image_size": max(16, size), "train.batch_size": batch}
    share_of_rate = min(1, images / IMAGES_FOR_FULL_RATE)
    views, size = VIEWS, 2 * side
    if asked.adapts:
        views = np.clip(ADAPTED_EPOCHS * images, FEWEST_VIEWS, VIEWS)
        size = max(side, min(size, LARGEST_ENLARGEMENT))
        size = size if images < FEW_IMAGES else min(size, LARGEST_OF_MANY)
    epochs = asked.epochs
    if epochs is None:
        epochs = int(np.clip(round(views / images), 1, MOST_EPOCHS))
    return {
        # Half of the size that the weights know can cost photographs 25 points of kNN.
        "data.image_size": int(np.clip(size // 16 * 16, SMALLEST_SIZE, USUAL_SIZE)),
        "train.batch_size": max(2, world.size, min(BATCH_SIZE, images // 2)),
        "train.epochs": epochs,
        "train.warmup_epochs": epochs / 10,
        "optimizer.encoder_lr_scale": round(PRETRAINED_LR_SCALE * share_of_rate, 4),
    }


def _teacher_size(teacher: str | Path, wanted: float) -> int | None:
    """A whole number of the teacher's patches, so that none is padded or cut off."""
    try:
        network = architecture_of(teacher, USUAL_SIZE)
    except UserError as error:
        raise UserError(f"method.teacher cannot be used: {error}") from None
    if isinstance(network, Adapted):  # Its adapter was solved for its own size.
        return None
    patch = network.patch_side
    fewest, most = math.ceil(SMALLEST_TEACHER_SIZE / patch), USUAL_SIZE // patch
    return patch * max(fewest, min(most, round(wanted / patch)))


def _precision(world: World) -> str:
    """A CPU that has instructions for bf16 trains about twice as fast in it."""
    has_bf16 = world.device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    return "bf16" if has_bf16 else "auto"


def _kind(world: World) -> str:
    return "GPU" if world.device.type == "cuda" else "CPU"
