"""The demo: the `small_cpu` recipe on a few small images, cut down to a set number of steps."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_digits

from dcfast.artifacts.files import write_bytes
from dcfast.config import build_config, read_toml
from dcfast.config.recipes import bundled_recipes
from dcfast.errors import UserError
from dcfast.evaluation.results import pretraining_note
from dcfast.pretraining.resolve import resolve
from dcfast.pretraining.run import pretrain
from dcfast.pretraining.scores import share_seen_in_pretraining
from dcfast.reports.matrices import draw_matrices, entry_correlation, run_correlations
from dcfast.runs.folder import RunFolder
from dcfast.runtime.console import track
from dcfast.runtime.world import World
from dcfast_loaders import Dataset, Split, open_dataset, plain_batches, shown_channels

SIZE = 32
DIGIT_SIZE = 26
COPIES_OF_A_DIGIT = 2
MAX_TURN_DEGREES, MAX_SHIFT_PIXELS = 12, 4
# So that a folder of any size gives a demo of the same length.
MAX_TRAINING_IMAGES, MAX_VALIDATION_IMAGES = 6000, 2000
BATCH = 64

Picture = tuple[Path, Image.Image]


def digit_pictures() -> Iterator[Picture]:
    """Handwritten digits (Alpaydin and Kaynak, UCI), shifted, turned and tinted at random."""
    digits = load_digits()
    random = np.random.RandomState(0)
    for number, (cells, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        # All the copies of one digit stay on one side of the split.
        split = "val" if number % 4 == 0 else "train"
        glyph = Image.fromarray((cells * 255 / 16).astype(np.uint8))
        canvas = Image.new("L", (SIZE, SIZE))
        corner = (SIZE - DIGIT_SIZE) // 2
        canvas.paste(glyph.resize((DIGIT_SIZE,) * 2, Image.Resampling.BICUBIC), (corner, corner))
        for copy in range(COPIES_OF_A_DIGIT):
            turn = random.uniform(-MAX_TURN_DEGREES, MAX_TURN_DEGREES)
            across, down = random.uniform(-MAX_SHIFT_PIXELS, MAX_SHIFT_PIXELS, 2)
            moved = canvas.rotate(turn, Image.Resampling.BILINEAR, translate=(across, down))
            # An untrained encoder sees little but the hue, which the views teach it to ignore.
            hue = random.randint(360)
            paper, ink = f"hsv({hue}, 100%, 60%)", f"hsv({hue}, 50%, 100%)"
            tinted = ImageOps.colorize(moved, paper, ink)
            yield Path(split, str(label), f"{number}-{copy}.png"), tinted


def thumbnails(data: Dataset) -> Iterator[Picture]:
    """Small copies of an even sample of the user's images, in the colours of a preview."""
    trained_classes = set()
    for label, index, picture in _sample(data.train, MAX_TRAINING_IMAGES):
        trained_classes.add(label)
        yield Path("train", label, f"{index}.png"), picture
    if data.val is not None:
        for label, index, picture in _sample(data.val, MAX_VALIDATION_IMAGES):
            if label in trained_classes:  # The sample may have missed a rare class.
                yield Path("val", label, f"{index}.png"), picture


def _sample(whole: Split, most: int) -> Iterator[tuple[str, int, Image.Image]]:
    split = whole.subset(np.unique(np.linspace(0, len(whole) - 1, most, dtype=int)))
    mean, std = (0,) * split.channels, (1 / 255,) * split.channels
    batches = plain_batches(
        split, size=SIZE, fit="squash", batch_size=BATCH, mean=mean, std=std, device="cpu"
    )
    shown, _ = shown_channels(split.format)
    for batch in track(batches, "thumbnails", -(-len(split) // BATCH)):
        pixels = batch.views[0][:, shown].round().byte().permute(0, 2, 3, 1).numpy()
        for index, picture in zip(batch.indices.tolist(), pixels, strict=True):
            label = "" if split.labels is None else str(split.labels[index])
            yield label, index, Image.fromarray(picture)


def write_pictures(pictures: Iterable[Picture], folder: Path) -> None:
    """The folder appears only when it is whole."""
    partial = folder.with_name(f".{folder.name}.partial")
    for name, picture in pictures:
        (partial / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(partial / name, compress_level=1)
    partial.rename(folder)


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
    config = build_config(recipe, overrides)
    run = resolve(config)
    pretrain(run, world)
    summary = folder.read_summary()

    matrices = {"untrained C": run_correlations(folder, split, untrained=True)["C"]}
    matrices |= run_correlations(folder, split)
    drawing = folder.path / "matrices.png"
    write_bytes(drawing, draw_matrices(matrices))
    if summary["knn_top1"] is not None:
        seen = share_seen_in_pretraining(summary, config.data, run.state.listing_rules)
        where = pretraining_note(seen)
        before, after = summary["knn_top1_untrained"], summary["knn_top1"]
        start = "" if before is None else f"{before:.1f}% before training, "
        log.info("\nkNN accuracy%s: %s%.1f%% after training.", where, start, after)
    log.info(
        "Correlation of C's entries with E's: %.2f before training, %.2f after.",
        *(entry_correlation(matrices[name], matrices["E"]) for name in ("untrained C", "C")),
    )
    log.info("C, E and W are drawn in %s.", drawing)
