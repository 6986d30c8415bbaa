"""The answer that a run ends with: is its encoder better than those that the user already had?"""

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
from dcfast.models.sizes import as_flag, as_size
from dcfast.runs.comparison import (
    LABELS_PER_CLASS,
    MEASURES,
    OF_THE_RUN,
    ROLES,
    TEACHERS,
    Rows,
    row_key,
    rows_by_role,
)
from dcfast.runtime.world import World

log = logging.getLogger(__name__)

DRAWS = 8
# Past this many classes, the probes would take minutes.
MOST_CLASSES = 200
HOW_TO_GET = {
    "closed_form": "which a new run with --train.epochs 0 gives",
    "backbone": "which --format timm exports",
}
VERDICTS = {
    "better": "The encoder is better than the one that it started from.",
    "no better": "The encoder is no better than the one that it started from: chance could give "
    "this difference.",
    "worse": "The encoder is worse than the one that it started from.",
    "mixed": "The encoder is better than its start by one measure, and worse by the other.",
}

Hits = Mapping[str, Sequence[float]]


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


def compare(before: Hits, after: Hits) -> dict[str, Any]:
    """From each measure's hits, image by image: for every role, and for the run's result."""
    comparison = {
        row_key(role, measure): _paired(before, row_key(role, measure), after, measure)
        for role in ROLES
        for measure in MEASURES
        if row_key(role, measure) in before
    }
    rows = rows_by_role(comparison)
    outcomes = {role: {outcome(row) for row in own.values()} for role, own in rows.items()}
    starts = [outcomes[role] for role in ("start", "own_size") if role in outcomes]
    # Beating a start that was shown smaller images than it knows is not enough.
    better = all("better" in found for found in starts)
    worse = any("worse" in found for found in starts)
    verdict = ("mixed" if worse else "better") if better else "worse" if worse else "no better"
    return {**comparison, "verdict": verdict, "use": _choice(rows, outcomes)}


def _choice(rows: Mapping[str, Rows], outcomes: Mapping[str, set[str]]) -> str:
    """The best of those that beat the result, or else of the starts that it has not beaten."""
    unbeaten = [role for role, found in outcomes.items() if "better" not in found]
    winners = [role for role in unbeaten if "worse" in outcomes[role]]
    # A teacher that only ties is the larger network, and so no reason to leave the result.
    equals = [role for role in unbeaten if role not in TEACHERS | OF_THE_RUN]

    def score(role: str) -> float:
        return sum(row["start"] for row in rows[role].values())

    return max(winners or equals, key=score, default="result")


def outcome(row: Mapping[str, Any]) -> str:
    """How the result did in one row."""
    low, high = row["interval"]
    return "better" if low > 0 else "worse" if high < 0 else "no better"


def _paired(before: Hits, key: str, after: Hits, measure: str) -> dict[str, Any]:
    """Both encoders see the same images and labels, so only their differences add to the noise."""
    start, end = (100 * float(np.mean(hits)) for hits in (before[key], after[measure]))
    # One image that gains and one that loses keep the interval honest where few answers change
    # (Bonett and Price, 2012).
    gaps = np.append(np.subtract(after[measure], before[key]), [1, -1])
    margin = _margin(gaps)
    if f"{key}_by_draw" in before:
        by_draw = np.subtract(after[f"{measure}_by_draw"], before[f"{key}_by_draw"])
        margin = math.hypot(margin, _margin(by_draw))
    centre = float(gaps.mean())
    interval = [100 * max(-1, centre - margin), 100 * min(1, centre + margin)]
    return {"start": start, "end": end, "gain": end - start, "interval": interval}


def _margin(gaps: np.ndarray) -> float:
    return float(stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps))


def log_comparison(summary: Mapping[str, Any]) -> None:
    if not (comparison := summary.get("comparison")):
        return
    rows, costs = rows_by_role(comparison), summary.get("encoders", {})
    scored = summary["knn"]["images"], summary["knn"]["scored_on"]
    log.info("\nTop-1 accuracy on %d images of %s.", *scored)
    log.info("In brackets are the result's gain over that encoder, and its 95% interval.")
    titles = ["pixels", "MB", "ms an image"] if costs else []
    table = [["", *titles, *(MEASURES[name] for name in rows["start"])]]
    for role, own in rows.items():
        table.append([ROLES[role], *_cost_cells(costs.get(role)), *map(_cell, own.values())])
    ends = [f"{row['end']:.1f}" for row in rows["start"].values()]
    table.append(["the result", *_cost_cells(costs.get("result", costs.get("start"))), *ends])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        log.info("  %s", "  ".join(map(str.ljust, cells, widths)).rstrip())
    if (summary.get("adapter") or {}).get("used_labels"):
        log.info("The training images' labels took part in choosing the adapter.")
    log.info(VERDICTS[comparison["verdict"]])
    if costs:  # A run from nothing has no other encoder to offer.
        log.info("%s", _advice(comparison["use"], costs))
    log.info("")


def _cell(row: Mapping[str, Any]) -> str:
    low, high = row["interval"]
    return f"{row['start']:.1f} ({row['gain']:+.1f}, {low:+.1f} to {high:+.1f})"


def _cost_cells(cost: Mapping[str, Any] | None) -> list[str]:
    if cost is None:
        return []
    size = as_flag(as_size(cost["image_size"]))
    return [size, f"{cost['megabytes']:.1f}", f"{cost['milliseconds']:.1f}"]


def _advice(role: str, costs: Mapping[str, Any]) -> str:
    if role == "result":
        return "Use the result."
    source = HOW_TO_GET.get(role) or costs[role].get("source")
    return f"For accuracy, use {ROLES[role]}" + (f", {source}." if source else ".")
