"""What a report shows of one run."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dcfast.artifacts.encoder_file import load_encoder
from dcfast.artifacts.metrics import read_metrics
from dcfast.artifacts.run_folder import RunFolder, read_json
from dcfast.artifacts.stamp import DamagedFile
from dcfast.config import Config
from dcfast.config.loading import changed
from dcfast.data import open_data
from dcfast.errors import UserError
from dcfast.evaluation import knn
from dcfast.evaluation.results import read_results, scores_in_words
from dcfast.pretraining import online
from dcfast.reports.correlations import run_correlations
from dcfast.reports.matrices import draw_matrices
from dcfast.reports.plots import Curve, draw_spectra
from dcfast.reports.samples import Tile, nearest_neighbours, sample_views
from dcfast.runtime.world import World
from dcfast.targets.stage import load_target
from dcfast_loaders import DataError, Dataset

log = logging.getLogger(__name__)

NOT_CURVES = ("seconds", "step", "epoch", "skipped")


@dataclass(frozen=True)
class Score:
    source: str
    figures: str
    protocol: str
    data: str = ""


@dataclass
class Survey:
    folder: RunFolder
    config: Config
    curves: dict[str, Curve]
    scores: list[Score]
    notes: list[str] = field(default_factory=list)
    """What is unfinished or left out, and why."""
    matrices: list[bytes] = field(default_factory=list)
    views: bytes = b""
    neighbours: list[list[Tile]] = field(default_factory=list)

    def note(self, text: str) -> None:
        log.warning("%s: %s", self.folder.path, text)
        self.notes.append(text)


def read_run(path: Path) -> Survey:
    """The part that takes no time, so that a bad run is found before any long work."""
    folder = RunFolder(path)
    if not folder.record.is_file():
        raise UserError(f"{path} is not a run folder.")
    folder.read_record()
    rows = read_metrics(folder.metrics)
    if not rows:
        raise UserError(f"{path} has not finished, and has no step to report on yet.")
    if not all(isinstance(row, dict) and isinstance(row.get("step"), int) for row in rows):
        raise DamagedFile(f"{folder.metrics} has a line with no step. Remove it.")
    curves: dict[str, Any] = {}
    for row in rows:
        for name, value in row.items():
            if name not in NOT_CURVES and isinstance(value, int | float):
                curves.setdefault(name, []).append((row["step"], value))
    survey = Survey(folder, folder.read_config(), curves, _scores(folder, curves))
    if not folder.is_finished():
        survey.note(f"This run has not finished. Its log ends at step {rows[-1]['step']}.")
    return survey


def add_pictures(survey: Survey, root: Path | None, world: World) -> None:
    folder, config = survey.folder, survey.config
    encoder = load_encoder(folder.encoder) if folder.encoder.exists() else None
    data = _images(survey, root)
    if data and folder.checkpoints.steps():
        matrices = run_correlations(folder, data.train, world)
    else:
        matrices = {"E": load_target(folder.target).dense()} if folder.target.exists() else {}
        if data:
            survey.note("C and W are left out, because the run has no checkpoint.")
    if matrices:
        survey.matrices = [draw_matrices(matrices), draw_spectra(matrices)]
    if data:
        survey.views = sample_views(config, data)
    if data and encoder:
        survey.neighbours = nearest_neighbours(config, data, encoder, world)


def _images(survey: Survey, root: Path | None) -> Dataset | None:
    if root:
        return open_data(changed(survey.config, {"data.root": str(root)}))
    try:
        return open_data(survey.config)
    except (UserError, DataError):
        survey.note(
            f"C, W, the views and the neighbours are left out, because the images cannot be "
            f"opened at {survey.config.data.root}. Say where they are with --data.root."
        )
        return None


def _scores(folder: RunFolder, curves: dict[str, Curve]) -> list[Score]:
    scores = []
    summary = read_json(folder.summary) if folder.summary.exists() else {}
    for key, when in (("knn_top1_untrained", "before training"), ("knn_top1", "after training")):
        if isinstance(summary.get(key), int | float):
            scores.append(Score(when, scores_in_words({"top1": summary[key]}), knn.PROTOCOL))
    for key, protocol in online.PROTOCOLS.items():
        if key in curves:
            step, value = curves[key][-1]
            scores.append(Score(f"at step {step}", scores_in_words({"top1": value}), protocol))
    for result in read_results(folder.path / "eval"):
        data = (
            f"{Path(str(result['data'])).name}{' (transfer)' if result.get('transfer') else ''}: "
            f"learnt from {result.get('train_images')} images, "
            f"scored on {result['images']} of {result.get('scored_on')}"
        )
        source = f"eval {result['task']}"
        scores.append(Score(source, scores_in_words(result), result["protocol"], data))
    return scores
