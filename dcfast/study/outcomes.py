"""What each run of a study measured, and the statistics over seeds."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from scipy import stats

from dcfast.artifacts.metrics import read_metrics, seconds_spent
from dcfast.config.loading import read_json
from dcfast.config.schema import EvalSettings
from dcfast.errors import UserError
from dcfast.methods.coloring import ColoringSettings
from dcfast.pretraining.resolve import ResolvedRun
from dcfast.pretraining.scores import share_seen_in_pretraining
from dcfast.runs.binding import differences
from dcfast.runs.comparison import rows_by_role
from dcfast.runs.folder import RunFolder
from dcfast.targets.stage import given_target

Outcome = dict[str, float]
"""A run's figures by name. One that it lacks, such as kNN without labels, is left out."""


SCORING_KEYS = ("protocol", "label_fraction", "steps")


def read_outcome(run: ResolvedRun, evaluations: Sequence[str]) -> Outcome | None:
    """None unless the run's folder holds this very run, finished and scored as it asks."""
    folder = run.folder
    try:
        state = folder.read_state()  # A job may have finished it since it was resolved.
        if not state.is_finished or differences(run.binding, state):
            return None
        given_target(run.target_stage, folder)  # Raises if the run had another.
        summary = folder.read_summary()
        results = {task: read_json(folder.path / "eval" / f"{task}.json") for task in evaluations}
        if not all(_is_as_asked(result, run.config.eval) for result in results.values()):
            return None
        comparison = summary.get("comparison") or {}
        few_labels = comparison.get("few_labels", {})
        others = {
            f"{role}_{measure}": row["start"]
            for role, rows in rows_by_role(comparison).items()
            for measure, row in rows.items()
            if role != "start"
        }
        # Only a study's first run would pay for the teachers, since the others find them cached.
        noted = state.record.seconds if state.record else {}
        passes = sum(seconds for name, seconds in noted.items() if name != "teachers")
        seconds = passes + seconds_spent(folder.metrics) + _target_seconds(run.networks.coloring)
        seen = share_seen_in_pretraining(summary, run.config.data, state.listing_rules)
        figures = {
            "knn": summary["knn_top1"],
            **{task: result["top1"] for task, result in results.items()},
            "untrained": summary["knn_top1_untrained"],
            "few_labels": few_labels.get("end"),
            "few_labels_untrained": few_labels.get("start"),
            "share_seen_in_pretraining": seen or None,
            "rank": [{}, *read_metrics(folder.metrics)][-1].get("effective_rank"),
            "minutes": seconds / 60,
            **others,
        }
    except (UserError, FileNotFoundError):  # Running it again names the fault, or mends it.
        return None
    return {name: value for name, value in figures.items() if value is not None}


def _is_as_asked(result: Mapping[str, Any], settings: EvalSettings) -> bool:
    """The user may since have scored the run on other images, or in another way."""
    asked = {f"eval.{key}": getattr(settings, key) for key in SCORING_KEYS}
    same = all(result["settings"].get(key, value) == value for key, value in asked.items())
    return same and not result["transfer"]


def _target_seconds(coloring: ColoringSettings) -> float:
    """Counted for every run that shares the target, since each would pay for it alone."""
    target = coloring.target if coloring.weight else None
    return seconds_spent(RunFolder(target.parent).target_metrics) if target else 0.0


class Estimate(NamedTuple):
    mean: float
    deviation: float | None
    """The standard deviation over seeds. One seed has none."""
    margin: float | None
    """Half the width of the mean's 95% interval, by Student's t."""


def estimate(values: Sequence[float]) -> Estimate | None:
    if len(values) < 2:
        return Estimate(values[0], None, None) if values else None
    deviation = statistics.stdev(values)
    margin = float(stats.t.ppf(0.975, len(values) - 1)) * deviation / len(values) ** 0.5
    return Estimate(statistics.fmean(values), deviation, margin)


def values_of(runs: Mapping[int, Outcome], figure: str) -> dict[int, float]:
    return {seed: outcome[figure] for seed, outcome in runs.items() if figure in outcome}


def paired_gaps(
    runs: Mapping[int, Outcome], baseline: Mapping[int, Outcome], figure: str
) -> list[float]:
    """One seed gives both runs the same first weights and views, so its luck partly cancels."""
    own, other = values_of(runs, figure), values_of(baseline, figure)
    return [own[seed] - other[seed] for seed in own if seed in other]
