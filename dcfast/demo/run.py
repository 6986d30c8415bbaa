"""Running the demo: the `small_cpu` recipe, cut down to a set number of steps."""

import logging
from pathlib import Path
from typing import Any

from dcfast.artifacts.files import write_bytes
from dcfast.config import build_config, read_toml
from dcfast.config.recipes import bundled_recipes
from dcfast.demo.images import digit_pictures, thumbnails, write_pictures
from dcfast.errors import UserError
from dcfast.pretraining.run import pretrain
from dcfast.reports.correlations import entry_correlation, run_correlations
from dcfast.reports.matrices import draw_matrices
from dcfast.runs.folder import RunFolder
from dcfast.runtime.world import World
from dcfast_loaders import open_dataset

log = logging.getLogger(__name__)

BATCH_SIZE = 128
FEWEST_IMAGES = 8
TARGET_SHARE = 0.15
# A mirrored digit is another shape, half a digit is no digit, and its colours mean nothing.
DIGIT_VIEWS = {
    "views.flip": 0.0,
    "views.crop_scale": [0.4, 1.0],
    "views.jitter": 1.0,
    "views.hue": 0.5,
}


def run_demo(data: Path | None, out: Path | None, steps: int, seed: int, world: World) -> None:
    if data is None:
        pictures, name, views = digit_pictures(), "demo", DIGIT_VIEWS
    else:
        own = open_dataset(data)
        if len(own.train) < FEWEST_IMAGES:
            raise UserError(
                f"{data} holds {len(own.train)} images. The demo needs {FEWEST_IMAGES}."
            )
        pictures, name, views = thumbnails(own), f"demo-{own.train.fingerprint[:8]}", {}
    folder = RunFolder(out or Path("runs", name))
    images = folder.path / f"{name}-images"
    if not images.exists():
        write_pictures(pictures, images)

    split = open_dataset(images).train
    batch_size = min(BATCH_SIZE, len(split))
    epochs = max(1, round(steps / (len(split) // batch_size)))
    overrides: dict[str, Any] = {
        "run.dir": str(folder.path),
        "run.seed": seed,
        "data.root": str(images),
        "train.batch_size": batch_size,
        "train.epochs": epochs,
        "train.warmup_epochs": epochs / 10,
        **views,
    }
    recipe = read_toml(bundled_recipes()["small_cpu"])
    # Set in the recipe, since an override would also turn off `target.min_steps`.
    recipe["target"]["epochs"] = max(1, round(TARGET_SHARE * epochs))
    summary = pretrain(build_config(recipe, overrides), world)

    matrices = {"untrained C": run_correlations(folder, split, untrained=True)["C"]}
    matrices |= run_correlations(folder, split)
    drawing = folder.path / "matrices.png"
    write_bytes(drawing, draw_matrices(matrices))
    if summary["knn_top1"] is not None:
        before, after = summary["knn_top1_untrained"], summary["knn_top1"]
        log.info("\nkNN accuracy: %.1f%% before training, %.1f%% after.", before, after)
    log.info(
        "Correlation of C's entries with E's: %.2f before training, %.2f after.",
        *(entry_correlation(matrices[name], matrices["E"]) for name in ("untrained C", "C")),
    )
    log.info("C, E and W are drawn in %s.", drawing)
