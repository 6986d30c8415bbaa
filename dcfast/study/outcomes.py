"""What each run of a study measured, and the statistics over seeds."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scipy import stats

from dcfast.artifacts.metrics import read_metrics, seconds_spent
from dcfast.artifacts.run_folder import RunFolder, read_json
from dcfast.config import Config
from dcfast.config.keys import flatten, is_free
from dcfast.errors import UserError

Outcome = dict[str, float]
"""A run's figures by name. One that it lacks, such as kNN without labels, is left out."""


def read_outcome(config: Config, evaluations: Sequence[str]) -> Outcome | None:
    """None unless the run's folder holds this very run, finished and scored."""
    folder = RunFolder(config.run.dir)
    scores = {task: folder.path / "eval" / f"{task}.json" for task in evaluations}
    try:
        if not folder.is_finished() or _identity(folder.read_config()) != _identity(config):
            return None
        summary = read_json(folder.summary)
        figures = {
            "knn": summary["knn_top1"],
            **{task: read_json(path)["top1"] for task, path in scores.items()},
            "untrained": summary["knn_top1_untrained"],
            "rank": read_metrics(folder.metrics)[-1].get("effective_rank"),
            "minutes": (seconds_spent(folder.metrics) + _target_seconds(config)) / 60,
        }
    except (UserError, FileNotFoundError):  # Running it again names the fault, or mends it.
        return None
    return {name: value for name, value in figures.items() if value is not None}


def _identity(config: Config) -> dict[str, object]:
    return {k: v for k, v in flatten(config).items() if k == "data.hold_out" or not is_free(k)}


def _target_seconds(config: Config) -> float:
    """Counted for every run that shares the target, since each would pay for it alone."""
    target = config.coloring.target if config.coloring.weight else None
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
