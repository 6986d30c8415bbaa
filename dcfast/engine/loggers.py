"""Where a stage's metrics can go besides its JSON lines."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from dcfast.artifacts.files import digest
from dcfast.errors import UserError
from dcfast.runtime.signals import Interrupted

Logger = Callable[[str, int, Mapping[str, float]], None]
"""Called on the first rank with a stage's name, its step and the metrics of that step."""


class TensorBoardLogger:
    """Writes at once. torch's writer has a thread, which loses rows to a kill and hides errors."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._name = folder, f"events.out.tfevents.{time.time_ns()}"

    def __call__(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        # Each stage counts its own steps, so TensorBoard must see it as a run of its own.
        path = self._folder / ("" if stage == "pretrain" else stage) / self._name
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        events = [Event(step=step, summary=Summary(value=scalars))]
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # START makes TensorBoard drop what an earlier process logged from this step on.
            start = Event(step=step, session_log=SessionLog(status=SessionLog.START))
            events = [Event(file_version="brain.Event:2"), start, *events]
        with path.open("ab") as file:
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())


class WandbLogger:
    """One run of Weights & Biases for each command. Its own variables say where that goes."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        wandb = import_module("wandb")
        project = os.environ.get("WANDB_PROJECT", "dcfast")
        # A group, since a resumed run logs some steps again, which one of its runs would drop.
        self._run = wandb.init(
            project=project,
            group=os.environ.get("WANDB_RUN_GROUP", folder.name),
            dir=folder,
            config=dict(settings),
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
        self._stages: set[str] = set()

    def __call__(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        if stage not in self._stages:
            self._stages.add(stage)
            self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        self._run.log({f"{stage}/{name}": v for name, v in {"step": step, **metrics}.items()})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class MlflowLogger:
    """Logs to `MLFLOW_TRACKING_URI`, or else to a database in the folder. Resuming adds to it."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._mlflow = import_module("mlflow")
        local = f"sqlite:///{folder.absolute() / 'mlflow.db'}"
        client = self._client = self._mlflow.MlflowClient(
            os.environ.get("MLFLOW_TRACKING_URI", local)
        )
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "dcfast")
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        tags = {"dcfast.run": digest(str(folder), settings)}
        earlier = client.search_runs([experiment], f"tags.`dcfast.run` = '{tags['dcfast.run']}'")
        run = earlier[0] if earlier else client.create_run(experiment, None, tags, folder.name)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        parameters = [self._mlflow.entities.Param(k, str(v)) for k, v in settings.items()]
        client.log_batch(self._id, params=parameters)

    def __call__(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        metric, now = self._mlflow.entities.Metric, time.time_ns() // 10**6
        rows = [metric(f"{stage}/{name}", value, now, step) for name, value in metrics.items()]
        self._client.log_batch(self._id, rows)

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


SERVICES: dict[str, type[WandbLogger | MlflowLogger]] = {
    "wandb": WandbLogger,
    "mlflow": MlflowLogger,
}
# Each would otherwise report on its own use to its makers, which no one has asked for.
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


def check_loggers(names: Sequence[str]) -> None:
    for name in SERVICES.keys() & names:
        if find_spec(name) is None:
            raise UserError(f"run.loggers has {name}, which is not installed: pip install {name}")


@contextmanager
def open_loggers(
    names: Sequence[str], folder: Path, settings: Mapping[str, Any]
) -> Iterator[list[Logger]]:
    loggers: list[Logger] = []
    with ExitStack() as stack:
        for name in dict.fromkeys(names):
            if name == "tensorboard":
                loggers.append(TensorBoardLogger(folder / "tensorboard"))
                continue
            for variable in QUIET.keys() - os.environ.keys():
                os.environ[variable] = QUIET[variable]
                stack.callback(os.environ.pop, variable, None)
            try:
                service = SERVICES[name](folder, settings)
            except Exception as error:  # A login, a server or a database, each with its own errors.
                raise UserError(f"run.loggers has {name}, which cannot start: {error}") from error
            stack.push(
                lambda kind, *_, service=service: service.close(kind not in (None, Interrupted))
            )
            loggers.append(service)
        yield loggers
