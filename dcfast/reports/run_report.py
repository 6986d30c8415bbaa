"""What a report shows of one run."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dcfast.artifacts.metrics import read_metrics
from dcfast.config.keys import flatten
from dcfast.config.parts import Feeding
from dcfast.config.schema import DataSettings
from dcfast.data import open_data
from dcfast.errors import DamagedFile, UserError
from dcfast.evaluation import knn
from dcfast.evaluation.accuracy import interval
from dcfast.evaluation.results import read_results, scores_in_words
from dcfast.models.custom import UnknownModule
from dcfast.models.sizes import as_size, in_pixels
from dcfast.pretraining import online
from dcfast.pretraining.comparison import outcome
from dcfast.pretraining.scores import share_seen_in_pretraining
from dcfast.reports.confusion import Confusion
from dcfast.reports.matrices import draw_matrices, run_correlations
from dcfast.reports.plots import Curve, draw_comparison, draw_spectra
from dcfast.reports.samples import Tile, nearest_neighbours, sample_views
from dcfast.runs.comparison import MEASURES, ROLES, rows_by_role
from dcfast.runs.encoder_file import load_encoder_file
from dcfast.runs.folder import RunFolder, load_target
from dcfast.runs.upgrades import UNFAIR_BASELINE
from dcfast.runtime.world import World
from dcfast_loaders import DataError, Dataset

log = logging.getLogger(__name__)

NOT_CURVES = ("seconds", "step", "epoch", "skipped", online.SCORED_IMAGES)


@dataclass(frozen=True)
class Score:
    source: str
    figures: str
    protocol: str
    data: str = ""
    confusion: Confusion | None = None
    is_baseline: bool = False
    size: str = ""
    """The size of the network's input, in words."""
    fit: str = ""


@dataclass
class RunReport:
    folder: RunFolder
    settings: dict[str, Any]
    data: DataSettings
    feeding: Feeding
    curves: dict[str, Curve]
    scores: list[Score]
    notes: list[str] = field(default_factory=list)
    """What is unfinished or left out, and why."""
    matrices: list[bytes] = field(default_factory=list)
    views: bytes = b""
    comparison: bytes = b""
    neighbours: list[list[Tile]] = field(default_factory=list)

    def note(self, text: str) -> None:
        log.warning("%s: %s", self.folder.path, text)
        self.notes.append(text)


def read_run(path: Path) -> RunReport:
    """The part that takes no time, so that a bad run is found before any long work."""
    folder = RunFolder(path)
    if not folder.record.is_file():
        raise UserError(f"{path} is not a run folder.")
    folder.read_record()
    rows = read_metrics(folder.metrics)
    if not (rows or folder.is_finished()):
        raise UserError(f"{path} has not finished, and has no step to report on yet.")
    if not all(isinstance(row, dict) and isinstance(row.get("step"), int) for row in rows):
        raise DamagedFile(f"{folder.metrics} has a line with no step. Remove it.")
    curves: dict[str, Any] = {}
    for row in rows:
        for name, value in row.items():
            if name not in NOT_CURVES and isinstance(value, int | float):
                curves.setdefault(name, []).append((row["step"], value))
    config = folder.read_config()
    scores = [*_run_scores(folder, config.data), *_gains(folder), *_online_scores(rows)]
    scores += _evaluation_scores(folder)
    report = RunReport(folder, flatten(config), config.data, Feeding.of(config), curves, scores)
    if not folder.is_finished():
        report.note(f"This run has not finished. Its log ends at step {rows[-1]['step']}.")
    return report


def add_pictures(report: RunReport, root: Path | None, world: World) -> None:
    folder, feeding = report.folder, report.feeding
    report.comparison = draw_comparison(folder.read_summary())
    try:
        encoder = load_encoder_file(folder.encoder) if folder.encoder.exists() else None
    except UnknownModule:
        report.note("Its pictures are left out, because dcfast cannot store the encoder's code.")
        return
    data = _images(report, root)
    data = data and data.with_format(feeding.spec.format)
    if data and data.val:
        data.val.check_fit()
    if data and folder.checkpoints.steps():
        matrices = run_correlations(folder, data.train, world)
    else:
        matrices = {"E": load_target(folder.target).dense()} if folder.target.exists() else {}
        if data and report.feeding.train.epochs:
            report.note("C and W are left out, because the run has no checkpoint.")
    if matrices:
        report.matrices = [draw_matrices(matrices), draw_spectra(matrices)]
    if data:
        report.views = sample_views(feeding, data)
    if data and encoder:
        report.neighbours = nearest_neighbours(data, encoder, world, feeding.workers)


def _images(report: RunReport, root: Path | None) -> Dataset | None:
    rules = report.folder.read_state().listing_rules
    if root:
        return open_data(report.data.model_copy(update={"root": root}), rules=rules)
    try:
        return open_data(report.data, rules=rules)
    except (UserError, DataError):
        report.note(
            f"C, W, the views and the neighbours are left out, because the images cannot be "
            f"opened at {report.data.root}. Say where they are with --data.root."
        )
        return None


def _run_scores(folder: RunFolder, settings: DataSettings) -> Iterator[Score]:
    summary = folder.read_summary()
    for key, when in (("knn_untrained", "before training"), ("knn", "after training")):
        if found := summary.get(key):
            data = f"The run's own: scored on {found['images']} images of {found['scored_on']}"
            figures, is_baseline = scores_in_words(found), key == "knn_untrained"
            yield Score(when, figures, knn.PROTOCOL, data, _confusion(found), is_baseline)
    if summary.get("knn"):
        return
    seen = share_seen_in_pretraining(summary, settings, folder.read_state().listing_rules)
    data = "" if seen is not None else "The run's own, which pre-training may have seen"
    for key, when, protocol in (
        ("unfair_baseline", "before training, not comparable", UNFAIR_BASELINE),
        ("knn_top1", "after training", knn.PROTOCOL),
    ):
        if isinstance(summary.get(key), int | float):
            figures = scores_in_words({"top1": summary[key], "seen_in_pretraining": seen})
            yield Score(when, figures, protocol, data)


def _gains(folder: RunFolder) -> Iterator[Score]:
    summary = folder.read_summary()
    comparison = summary.get("comparison") or {}
    for role, rows in rows_by_role(comparison).items():
        for measure, row in rows.items():
            low, high = row["interval"]
            figures = f"{row['gain']:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"
            protocol = f"{MEASURES[measure]}, from {row['start']:.1f} to {row['end']:.1f}"
            verdict = f"The encoder is {outcome(row)} than {ROLES[role]} by this measure."
            if (summary.get("adapter") or {}).get("used_labels"):
                protocol += ". The training images' labels took part in choosing the adapter"
            yield Score(f"gain over {ROLES[role]}", figures, protocol, verdict)


def _online_scores(rows: list[dict[str, Any]]) -> Iterator[Score]:
    for key, protocol in online.PROTOCOLS.items():
        if row := next((row for row in reversed(rows) if key in row), None):
            found = {"top1": row[key], "seen_in_pretraining": True}
            if images := row.get(online.SCORED_IMAGES):
                found["top1_interval"] = interval(row[key], round(images))
            yield Score(f"at step {row['step']}", scores_in_words(found), protocol)


def _evaluation_scores(folder: RunFolder) -> Iterator[Score]:
    for result in read_results(folder.path / "eval"):
        data = (
            f"{Path(str(result['data'])).name}{' (transfer)' if result.get('transfer') else ''}: "
            f"learnt from {result.get('train_images')} images, "
            f"scored on {result['images']} of {result.get('scored_on')}"
        )
        yield score_of(result, data)


def score_of(result: Mapping[str, Any], data: str) -> Score:
    size = result["settings"].get("data.image_size")
    return Score(
        result.get("source", f"eval {result['task']}"),
        scores_in_words(result),
        result["protocol"],
        data,
        _confusion(result),
        size=in_pixels(as_size(size)) if size else "",
        fit=result["settings"].get("data.fit", ""),
    )


def _confusion(scores: Mapping[str, Any]) -> Confusion | None:
    return Confusion(scores["confusion"], scores["recall"]) if "confusion" in scores else None
