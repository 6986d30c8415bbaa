"""Carrying a study out: the targets once each, then the runs, and the table as they end."""

import logging
from collections.abc import Sequence

from dcfast.artifacts.atomic import write_bytes
from dcfast.artifacts.claim import exclusive
from dcfast.artifacts.run_folder import RunFolder
from dcfast.config import Config, to_toml
from dcfast.config.keys import flatten, shapes_target
from dcfast.config.loading import changed
from dcfast.data import require_root
from dcfast.errors import UserError
from dcfast.evaluation.results import digest
from dcfast.models.fit import check_encoder
from dcfast.runtime.console import console
from dcfast.study.design import Study
from dcfast.study.jobs import Job, run_jobs
from dcfast.study.outcomes import Outcome, read_outcome
from dcfast.study.tables import write_tables

log = logging.getLogger(__name__)

# These may change when a run resumes, but only by moving the same images.
CHOOSE_THE_IMAGES = ("data.classes", "data.hold_out")


def conduct(study: Study, *, jobs: int = 1, ranks: int = 1) -> None:
    if jobs > 1 and ranks > 1:
        raise UserError("Use --jobs for several runs at once or --ranks for larger ones, not both.")
    for cell in study.cells:
        config = cell.runs[study.seeds[0]]
        require_root(config)
        check_encoder(config)
    targets: dict[str, Config] = {}
    # Seed by seed, so that a study that is stopped early has whole pairs to show.
    runs = {
        f"{cell.label}, seed {seed}": _with_shared_target(study, cell.runs[seed], targets)
        for seed in study.seeds
        for cell in study.cells
    }
    with exclusive(study.folder):
        outcomes = {name: read_outcome(config, study.evaluations) for name, config in runs.items()}
        missing = {name: runs[name] for name, outcome in outcomes.items() if outcome is None}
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


def _with_shared_target(study: Study, config: Config, targets: dict[str, Config]) -> Config:
    """Point the run at the one target that serves all runs like it, which is added to `targets`."""
    if not config.coloring.weight or config.coloring.target:
        return config
    settings = flatten(config).items()
    key = digest({k: v for k, v in settings if shapes_target(k) or k in CHOOSE_THE_IMAGES})
    folder = RunFolder(study.folder / ".targets" / key)
    targets.setdefault(key, changed(config, {"run.dir": str(folder.path)}))
    return changed(config, {"coloring.target": str(folder.target)})


def _job(name: str, config: Config, command: str, evaluations: Sequence[str]) -> Job:
    folder = config.run.dir
    folder.parent.mkdir(parents=True, exist_ok=True)
    settings = folder.with_suffix(".toml")
    write_bytes(settings, to_toml(config).encode())
    scoring = [["eval", task, str(folder)] for task in evaluations]
    return Job(name, [[command, "--cfg", str(settings)], *scoring], folder.with_suffix(".log"))


def _announce(job: Job, fault: str | None) -> None:
    if fault:
        log.warning("%s failed. %s", job.name, fault)
    else:
        log.info("%s is done.", job.name)


def _by_cell(study: Study, outcomes: dict[str, Outcome | None]) -> dict[str, dict[int, Outcome]]:
    return {
        cell.label: {s: o for s in study.seeds if (o := outcomes[f"{cell.label}, seed {s}"])}
        for cell in study.cells
    }
