"""Squashing, padding and cropping, compared by frozen features of a data set's training images.

    python bench/fit_choice.py DATA [DATA ...]

The validation images are never read. Each training image is scored once, by a classifier that
learnt from the other four fifths. Every fit sees the same images and labels, so a difference is
taken image by image.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from dcfast.evaluation.features import Features
from dcfast.evaluation.knn import knn_predictions
from dcfast.evaluation.labelled import Labelled
from dcfast.pretraining.comparison import compare, few_label_hits
from dcfast.runs.weights import open_weights
from dcfast.runtime.world import World
from dcfast_loaders import Split, open_dataset, plain_batches

ENCODERS = ["resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m"]
FITS = ("squash", "pad", "crop")
MEASURES = ("knn", "few_labels")
FOLDS = 5


@torch.no_grad()
def features(name: str, split: Split, size: int, fit: str) -> torch.Tensor:
    encoder = open_weights(name, size)
    mean, std = encoder.spec.mean, encoder.spec.std
    batches = plain_batches(
        split, size=size, fit=fit, batch_size=32, mean=mean, std=std, device="cpu", workers=0
    )
    return torch.cat([encoder.network(batch.views[0]) for batch in batches])


def held_out_hits(values: torch.Tensor, split: Split, classes: tuple[str, ...]) -> dict[str, list]:
    hits: dict[str, list] = {"knn": [], "few_labels": [], "few_labels_by_draw": []}
    for fold in range(FOLDS):
        is_scored = np.arange(len(split)) % FOLDS == fold
        rows = np.flatnonzero(~is_scored), np.flatnonzero(is_scored)
        data = Labelled(split.subset(rows[0]), split.subset(rows[1]), classes)
        bank, queries = (Features(values[own], torch.arange(len(own))) for own in rows)
        found = knn_predictions(bank, queries, data, World())
        hits["knn"] += (found.predicted == found.labels).int().tolist()
        for name, more in few_label_hits(bank, queries, data, World()).items():
            hits[name] += more
    return hits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--encoders", nargs="+", default=ENCODERS)
    parser.add_argument("--images", type=int, default=1200, help="the most to take of each set")
    parser.add_argument("--size", type=int, default=112)
    arguments = parser.parse_args()

    print("| images | encoder | measure | squash | pad less squash | crop less squash |")
    print("|---" * 6 + "|")
    for root in arguments.data:
        data = open_dataset(root)
        order = np.random.RandomState(0).permutation(len(data.train))
        split = data.train.subset(order[: arguments.images])
        for name in arguments.encoders:
            squash, *others = (
                held_out_hits(features(name, split, arguments.size, fit), split, data.classes)
                for fit in FITS
            )
            for measure in MEASURES:
                rows = [compare(squash, other)[measure] for other in others]
                cells = [root.name, name, measure, f"{rows[0]['start']:.1f}"]
                cells += [
                    "{:+.1f} ({:+.1f} to {:+.1f})".format(row["gain"], *row["interval"])
                    for row in rows
                ]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
