"""Running a study: the targets once each, then the runs, and the table as they end."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from dcfast.artifacts.files import digest, write_bytes
from dcfast.config import Config, to_toml
from dcfast.config.format_2 import without_implied
from dcfast.config.keys import decides, flatten
from dcfast.config.loading import changed
from dcfast.config.schema import DataSettings
from dcfast.data import open_data
from dcfast.errors import UserError
from dcfast.pretraining.fit import check_encoder
from dcfast.pretraining.resuming import RunInputs, differences, resolve_format, resolve_settings
from dcfast.runs.folder import RunFolder, lock_folder
from dcfast.runtime.console import console
from dcfast.study.design import Study
from dcfast.study.jobs import Job, run_jobs
from dcfast.study.outcomes import SCORING_KEYS, Outcome, read_outcome
from dcfast.study.tables import write_tables
from dcfast_loaders import Dataset

log = logging.getLogger(__name__)

TARGETS = ".targets"


def run_study(study: Study, *, jobs: int = 1, ranks: int = 1) -> None:
    if jobs > 1 and ranks > 1:
        raise UserError("Use --jobs for several runs at once or --ranks for larger ones, not both.")
    runs, targets = _plan(study)
    with lock_folder(study.folder):
        outcomes = {name: read_outcome(run, study.evaluations) for name, run in runs.items()}
        missing = {name: runs[name].config for name, outcome in outcomes.items() if outcome is None}
        log.info("%d runs, of which %d are left to do.", len(runs), len(missing))
        wanted = {config.coloring.target for config in missing.values()}
        building = [
            _job(f"target {key}", config, "target", ())
            for key, config in targets.items()
            if (path := RunFolder(config.run.dir).target) in wanted and not path.exists()
        ]
        training = [_job(name, run, "train", study.evaluations) for name, run in missing.items()]
        for job, fault in run_jobs(building, jobs, ranks):
            _announce(job, fault)
        for job, fault in run_jobs(training, jobs, ranks):
            outcome = outcomes[job.name] = read_outcome(runs[job.name], study.evaluations)
            _announce(job, None if outcome else fault or "It stopped before its last step.")
            write_tables(study, _by_cell(study, outcomes))
        console.print(write_tables(study, _by_cell(study, outcomes)))
    log.info("The tables and the plot are in %s.", study.folder)
    if failed := [name for name, outcome in outcomes.items() if outcome is None]:
        raise UserError(
            f"{len(failed)} of {len(runs)} runs failed, and are left out of the table: "
            f"{'; '.join(failed)}. The same command tries them again."
        )


def _plan(study: Study) -> tuple[dict[str, RunInputs], dict[str, Config]]:
    """Every run by name, each pointed at the one target that serves all runs like it."""
    images: dict[tuple[DataSettings, int], Dataset] = {}
    runs = {}
    # Seed by seed, so that a study that is stopped early has whole pairs to show.
    for seed, cell in product(study.seeds, study.cells):
        config, weights = resolve_settings(cell.runs[seed])
        began = RunFolder(config.run.dir).began_in_format()
        if (config.data, began) not in images:
            images[config.data, began] = open_data(config, began_in_format=began)
        data = images[config.data, began]
        config = resolve_format(config, weights, data)
        if seed == study.seeds[0]:
            check_encoder(config)
        digest_of_weights = weights.digest if weights else None
        runs[cell.run_name(seed)] = RunInputs(config, data, digest_of_weights)

    keys = {
        name: _target_key(run)
        for name, run in runs.items()
        if run.config.coloring.weight and not run.config.coloring.target
    }
    in_use = {key: used for name, key in keys.items() if (used := _target_in_use(runs[name]))}
    targets = {}
    for name, key in keys.items():
        config = runs[name].config
        folder = RunFolder(study.folder / TARGETS / in_use.get(key, key))
        targets[folder.path.name] = changed(config, {"run.dir": folder.path})
        shared: dict[str, object] = {"coloring.target": folder.target}
        if config.target.require_signal == "auto" and config.target.min_steps:
            shared["target.require_signal"] = "always"  # The user did not choose this file.
        runs[name] = replace(runs[name], config=changed(config, shared))
    return runs, targets


def _target_key(run: RunInputs) -> str:
    shaping = {key: value for key, value in flatten(run.config).items() if decides(key, "target")}
    # Starting weights can bring a format that no setting shows.
    format = run.config.encoder_spec.format.as_record()
    return digest(run.data.train.fingerprint, without_implied(shaping), format)


def _target_in_use(run: RunInputs) -> str | None:
    """The key of the target that a run began with, which an earlier release made otherwise."""
    try:
        if not run.folder.target.exists() or differences(run):
            return None
        target = run.folder.read_config().coloring.target
    except (UserError, FileNotFoundError):  # Running it names the fault.
        return None
    return target.parent.name if target and target.parent.parent.name == TARGETS else None


def _job(name: str, config: Config, command: str, evaluations: Sequence[str]) -> Job:
    folder = config.run.dir
    folder.parent.mkdir(parents=True, exist_ok=True)
    settings = folder.with_suffix(".toml")
    write_bytes(settings, to_toml(config).encode())
    # A finished run keeps the settings that it had, so today's are handed to its evaluations.
    chosen = config.eval.model_dump(include=set(SCORING_KEYS), exclude_none=True)
    flags = [f"--eval.{key}={value}" for key, value in chosen.items()]
    scoring = [["eval", task, str(folder), *flags] for task in evaluations]
    return Job(name, [[command, "--cfg", str(settings)], *scoring], folder.with_suffix(".log"))


def _announce(job: Job, fault: str | None) -> None:
    if fault:
        log.warning("%s failed. %s", job.name, fault)
    else:
        log.info("%s is done.", job.name)


def _by_cell(study: Study, outcomes: dict[str, Outcome | None]) -> dict[str, dict[int, Outcome]]:
    return {
        cell.label: {s: o for s in study.seeds if (o := outcomes[cell.run_name(s)])}
        for cell in study.cells
    }
