"""Pre-training beats the untrained encoder, and by learning alone."""

import colorsys
import json

import numpy as np
import pytest
from PIL import Image

from support.runs import train_tiny

# A hundred steps, on views that keep the stripes and draw the hue afresh.
RECIPE = {"train.batch_size": 32, "train.epochs": 25, "run.seed": 4, "run.log_every": 50}
RECIPE |= {"views.jitter": 1, "views.hue": 0.5, "views.crop_scale": "0.6,1"}


@pytest.fixture(scope="module")
def tinted_stripes(tmp_path_factory):
    """A class is a faint pattern, and an untrained encoder mostly sees the random hue."""
    root = tmp_path_factory.mktemp("stripes")
    random, (down, across) = np.random.RandomState(0), np.mgrid[:32, :32]
    for split, count in {"train": 32, "val": 25}.items():
        for label, directions in enumerate([[down], [across], [down, across], []]):
            (folder := root / split / str(label)).mkdir(parents=True)
            for number in range(count):
                light = np.full((32, 32), 170.0)
                for direction in directions:
                    light += 14 * np.sin(0.8 * direction + random.uniform(0, 6))
                pixels = np.multiply.outer(light, colorsys.hsv_to_rgb(random.rand(), 0.9, 1))
                pixels += random.uniform(0, 2, pixels.shape)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    return root


@pytest.mark.parametrize(
    ("learning_rate", "least", "most"), [(0.03, 25, 100), (1e-12, -1, 1)], ids=["learning", "none"]
)
def test_knn_gains_25_points_and_nothing_without_learning(
    tinted_stripes, tmp_path, learning_rate, least, most
):
    train_tiny(tinted_stripes, tmp_path, RECIPE | {"optimizer.lr": learning_rate})
    summary = json.loads((tmp_path / "summary.json").read_text())
    print(summary["knn_top1_untrained"], "to", summary["knn_top1"])
    assert least <= summary["knn_top1"] - summary["knn_top1_untrained"] <= most
