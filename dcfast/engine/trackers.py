"""Weights & Biases and MLflow, as a program of their own, which `loggers.py` feeds by a pipe.

Here their libraries never see the run's command line, take none of its interpreter's time, and can
be ended when a server hangs. Each line that comes in is JSON, and gets one line in answer.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

ENVIRONMENT = {
    # Each would otherwise report on its own use to its makers, which no one has asked for.
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    # The relay tries again. MLflow's own tries would hide a fault for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}
# dcfast logs no artifacts. MLflow would record the working folder as the place for them.
NO_ARTIFACTS = "mlflow-artifacts:/"
# How long it may go on once the run has been killed.
ORPHAN_SECONDS = 30


class Wandb:
    """One run for each command. W&B's own variables say where that goes."""

    def __init__(self, wandb: Any, folder: Path, settings: Mapping[str, Any], _: str) -> None:
        # Each of these would send paths, or the machine's name. "" would be replaced by that name.
        private = wandb.Settings(
            console="off",
            host="dcfast",
            program="dcfast",
            program_relpath="dcfast",
            program_abspath="dcfast",
            disable_git=True,
            disable_code=True,
            save_code=False,
            disable_job_creation=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "dcfast"),
            # A group, since a resumed run logs some steps again, which one of its runs would drop.
            group=os.environ.get("WANDB_RUN_GROUP", folder.name),
            dir=folder,
            config=dict(settings),
            settings=private,
        )
        self._stages: set[str] = set()
        self.page = None if self._run.offline else self._run.url

    @staticmethod
    def is_local() -> bool:
        return os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled")

    def log(self, stage: str, step: int, metrics: Mapping[str, float], _: int) -> None:
        if stage not in self._stages:
            self._stages.add(stage)
            self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        self._run.log({f"{stage}/{name}": v for name, v in {"step": step, **metrics}.items()})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class Mlflow:
    """Logs to `MLFLOW_TRACKING_URI`, or else to a database in the folder. Resuming adds to it."""

    page = None

    def __init__(self, mlflow: Any, folder: Path, settings: Mapping[str, Any], key: str) -> None:
        self._entities = mlflow.entities
        address = os.environ.get("MLFLOW_TRACKING_URI")
        if not address:  # A relative name, since a folder's may hold ? or %, which mean more here.
            os.chdir(folder)
            address = "sqlite:///mlflow.db"
        os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = NO_ARTIFACTS  # For a new database's default.
        client = self._client = mlflow.MlflowClient(address)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "dcfast")
        known = client.get_experiment_by_name(name)
        # A server chooses a place of its own.
        place = None if address.startswith(("http", "databricks")) else NO_ARTIFACTS
        experiment = known.experiment_id if known else client.create_experiment(name, place)
        earlier = client.search_runs([experiment], f"tags.`dcfast.run` = '{key}'")
        if earlier:
            run = earlier[0]
        else:
            run = client.create_run(experiment, tags={"dcfast.run": key}, run_name=folder.name)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        new = [name for name in settings if name not in run.data.params]
        client.log_batch(self._id, params=[mlflow.entities.Param(k, str(settings[k])) for k in new])

    @staticmethod
    def is_local() -> bool:
        return (os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:").startswith("sqlite:")

    def log(self, stage: str, step: int, metrics: Mapping[str, float], milliseconds: int) -> None:
        rows = [
            self._entities.Metric(f"{stage}/{name}", value, milliseconds, step)
            for name, value in metrics.items()
        ]
        self._client.log_batch(self._id, rows)

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


TRACKERS: dict[str, type[Wandb | Mlflow]] = {"wandb": Wandb, "mlflow": Mlflow}


def serve(name: str) -> None:
    """Answer each call with its fault, if any. A start that failed is tried again at the next."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever the libraries print is no answer.
    threading.Thread(target=_end_as_an_orphan, args=(os.getppid(),), daemon=True).start()
    for variable, value in ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    library: Any = None
    tracker = None
    for line in sys.stdin:
        call, answer = json.loads(line), {}
        try:
            library = library or import_module(name)
            if "folder" in call:
                start = Path(call["folder"]), call["settings"], call["key"]
            elif tracker is None:
                tracker = TRACKERS[name](library, *start)
                answer["page"] = tracker.page
            if tracker and "row" in call:
                tracker.log(*call["row"])
            elif tracker and "failed" in call:
                tracker.close(call["failed"])
        except Exception as error:  # A login, a server or a database, each with its own errors.
            answer["fault"] = str(error) or type(error).__name__
        print(json.dumps(answer), file=answers)
        if "failed" in call and "fault" not in answer:
            return


def _end_as_an_orphan(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(ORPHAN_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    serve(sys.argv[1])
