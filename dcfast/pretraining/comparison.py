"""The answer that a run ends with: is its encoder better than the one that it started from?"""

import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy import stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dcfast.evaluation.features import BLOCK_ROWS, Features
from dcfast.evaluation.labelled import Labelled
from dcfast.runtime.world import World

log = logging.getLogger(__name__)

LABELS_PER_CLASS, DRAWS = 5, 8
# Past this many classes, the probes would take minutes.
MOST_CLASSES = 100
OWN_SIZE = "own_size_"
TITLES = {
    "knn": "kNN",
    "few_labels": f"linear probe, {LABELS_PER_CLASS} labels a class",
    "own_size_knn": "kNN, the start at its own size",
    "own_size_few_labels": f"{LABELS_PER_CLASS} labels, likewise",
}
VERDICTS = {
    "better": "The encoder is better than the one that it started from.",
    "no better": "The encoder is no better than the one that it started from: chance could give "
    "this difference.",
    "worse": "The encoder is worse than the one that it started from. Keep that one.",
    "mixed": "The encoder is better than its start by one measure, and worse by the other.",
}


def few_label_hits(
    bank: Features, queries: Features, data: Labelled, world: World
) -> dict[str, list[float]]:
    """The accuracy on each test image, and of each probe. A probe draws its own labels."""
    labels, random = np.asarray(data.train.labels), np.random.RandomState(0)
    by_class = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    draws = [
        np.concatenate([random.permutation(rows)[:LABELS_PER_CLASS] for rows in by_class])
        for _ in range(DRAWS)
    ]
    wanted = torch.isin(bank.indices, torch.from_numpy(np.concatenate(draws)))
    drawn = list(
        Features(bank.values[wanted], bank.indices[wanted]).gathered_blocks(world, BLOCK_ROWS)
    )
    values = torch.cat([block.values.cpu() for block in drawn]).nan_to_num().numpy()
    indices = torch.cat([block.indices for block in drawn]).numpy()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        probes = [
            make_pipeline(StandardScaler(), LogisticRegression()).fit(
                values[own], labels[indices[own]]
            )
            for own in (np.isin(indices, draw) for draw in draws)
        ]
    hits = []
    for block in queries.gathered_blocks(world, BLOCK_ROWS):
        rows, truth = block.values.cpu().nan_to_num().numpy(), block.labels(data.test).numpy()
        hits.append([probe.predict(rows) == truth for probe in probes])
    table = np.concatenate(hits, axis=1)
    return {"few_labels": table.mean(0).tolist(), "few_labels_by_draw": table.mean(1).tolist()}


def at_own_size(hits: Mapping[str, Sequence[float]]) -> dict[str, Sequence[float]]:
    return {OWN_SIZE + name: values for name, values in hits.items()}


def compare(
    before: Mapping[str, Sequence[float]], after: Mapping[str, Sequence[float]]
) -> dict[str, Any]:
    """From each measure's hits, image by image, for the start and for the end."""
    rows = {name: _paired(before, after, name) for name in TITLES if name in before}
    # Beating a start that was shown smaller images than it knows is not enough.
    starts = {name.startswith(OWN_SIZE) for name in rows}
    beaten = {name.startswith(OWN_SIZE) for name, row in rows.items() if row["interval"][0] > 0}
    better = beaten == starts
    worse = any(row["interval"][1] < 0 for row in rows.values())
    verdict = ("mixed" if worse else "better") if better else "worse" if worse else "no better"
    return {**rows, "verdict": verdict}


def _paired(
    before: Mapping[str, Sequence[float]], after: Mapping[str, Sequence[float]], name: str
) -> dict[str, Any]:
    """Both encoders see the same images and labels, so only their differences add to the noise."""
    start, end = (100 * float(np.mean(hits[name])) for hits in (before, after))
    # One image that gains and one that loses keep the interval honest where few answers change
    # (Bonett and Price, 2012).
    gaps = np.append(np.subtract(after[name], before[name]), [1, -1])
    margin = _margin(gaps)
    if (draws := f"{name}_by_draw") in before:
        margin = math.hypot(margin, _margin(np.subtract(after[draws], before[draws])))
    centre = float(gaps.mean())
    interval = [100 * max(-1, centre - margin), 100 * min(1, centre + margin)]
    return {"start": start, "end": end, "gain": end - start, "interval": interval}


def _margin(gaps: np.ndarray) -> float:
    return float(stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps))


def log_comparison(comparison: Mapping[str, Any], images: int, scored_on: str) -> None:
    log.info("\nTop-1 accuracy on %d images of %s:", images, scored_on)
    log.info("  %-32s %6s %6s %7s  %s", "", "start", "end", "gain", "95% interval")
    for name, title in TITLES.items():
        if row := comparison.get(name):
            figures = row["start"], row["end"], row["gain"], *row["interval"]
            log.info("  %-32s %6.1f %6.1f %+7.1f  %+.1f to %+.1f", title, *figures)
    log.info("%s\n", VERDICTS[comparison["verdict"]])
