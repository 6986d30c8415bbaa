"""The recipe for a run that names none, chosen from its images."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dcfast.config import build_config
from dcfast.config.loading import Tables, read_recipe
from dcfast.config.recipes import bundled_recipes
from dcfast.data import list_data
from dcfast.runs.folder import RunFolder
from dcfast.runtime.world import World
from dcfast_loaders import Dataset

log = logging.getLogger(__name__)


def default_recipe(flags: Mapping[str, Any], dataset: Dataset | None, world: World) -> Tables:
    """The choices are stored with the run, which then resumes with them on any machine."""
    folder = RunFolder(Path(flags.get("run.dir", "runs/default")).expanduser())
    if folder.config.exists() and (folder.has_pretrained() or folder.has_target_work()):
        return read_recipe(folder.config)
    tables = read_recipe(bundled_recipes()["small_cpu"])
    tables["run"]["dir"] = str(folder.path)
    tables["data"] = {"eval_crop": 1.0}
    train = list_data(build_config(tables, flags), dataset).train
    side = int(np.median([min(extent) for extent in train.probe(train.store.extent)] or [32]))
    tables["data"]["image_size"] = max(16, min(side, 224 if world.device.type == "cuda" else 64))
    tables["train"]["batch_size"] = max(2, min(256, len(train) // 4))
    return tables
