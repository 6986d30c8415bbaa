"""Running a study: the targets once each, then the runs, and the table as they end."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from dcfast.artifacts.files import digest, write_bytes
from dcfast.config import changed, to_toml
from dcfast.errors import UserError
from dcfast.pretraining.checks import check_encoder
from dcfast.pretraining.initial_weights import InitialWeights
from dcfast.pretraining.resolve import Program, ResolvedRun, resolve
from dcfast.runs.binding import differences
from dcfast.runs.folder import RunFolder, lock_folder
from dcfast.runs.upgrades import as_first_named
from dcfast.runtime.console import console
from dcfast.study.design import Study
from dcfast.study.jobs import Job, run_jobs
from dcfast.study.outcomes import SCORING_KEYS, Outcome, read_outcome
from dcfast.study.tables import write_tables

log = logging.getLogger(__name__)

TARGETS = ".targets"


def run_study(study: Study, *, jobs: int = 1, ranks: int = 1) -> None:
    if jobs > 1 and ranks > 1:
        raise UserError("Use --jobs for several runs at once or --ranks for larger ones, not both.")
    runs, targets = _plan(study)
    with lock_folder(study.folder):
        outcomes = {name: read_outcome(run, study.evaluations) for name, run in runs.items()}
        missing = {name: runs[name] for name, outcome in outcomes.items() if outcome is None}
        log.info("%d runs, of which %d are left to do.", len(runs), len(missing))
        wanted = {run.networks.coloring.target for run in missing.values()}
        building = [
            _job(f"target {key}", run, "target", ())
            for key, run in targets.items()
            if run.folder.target in wanted and not run.folder.target.exists()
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


def _plan(study: Study) -> tuple[dict[str, ResolvedRun], dict[str, ResolvedRun]]:
    """Every run by name, each pointed at the one target that serves all runs like it."""
    runs, program = {}, Program()
    starts: dict[str, InitialWeights] = {}
    # Seed by seed, so that a study that is stopped early has whole pairs to show.
    for seed, cell in product(study.seeds, study.cells):
        run = resolve(cell.runs[seed], program=program)
        if seed == study.seeds[0]:
            check_encoder(run.feeding, run.networks.coloring)
        if run.start:  # One copy serves all the runs that start from the same weights.
            run = replace(run, start=starts.setdefault(run.start.digest, run.start))
        runs[cell.run_name(seed)] = run

    keys = {
        name: _target_key(run)
        for name, run in runs.items()
        if run.networks.coloring.weight and not run.networks.coloring.target
    }
    began_with = {name: _target_in_use(runs[name]) for name in keys}
    in_use = {keys[name]: key for name, key in began_with.items() if key}
    targets = {}
    for name, key in keys.items():
        run, target = runs[name], runs[name].target_stage.target
        folder = RunFolder(study.folder / TARGETS / in_use.get(key, key))
        config = changed(run.config, {"run.dir": folder.path})
        targets[folder.path.name] = replace(run, config=config, state=folder.read_state())
        shared: dict[str, object] = {"coloring.target": folder.target}
        if target.require_signal == "auto" and target.min_steps:
            shared["target.require_signal"] = "always"  # The user did not choose this file.
        runs[name] = replace(run, config=changed(run.config, shared))
    return runs, targets


def _target_key(run: ResolvedRun) -> str:
    # Starting weights can bring a format that no setting shows.
    shaping, format = as_first_named(run.target_stage.shaping), run.spec.format.as_record()
    return digest(run.data.train.fingerprint, shaping, format)


def _target_in_use(run: ResolvedRun) -> str | None:
    """The key of the target that a run began with, which need not be today's."""
    try:
        if not run.folder.target.exists() or differences(run.binding, run.state):
            return None
        target = run.folder.read_config().coloring.target
    except (UserError, FileNotFoundError):  # Running it names the fault.
        return None
    return target.parent.name if target and target.parent.parent.name == TARGETS else None


def _job(name: str, run: ResolvedRun, command: str, evaluations: Sequence[str]) -> Job:
    config = run.config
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
