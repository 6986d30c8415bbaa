"""Where a stage's metrics can go besides its JSON lines. None of it can stop or slow a run."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dcfast.artifacts.files import digest
from dcfast.engine import trackers
from dcfast.engine.relay import Complaint, Relay
from dcfast.engine.relay import Logger as Logger
from dcfast.errors import UserError
from dcfast.runtime.signals import Interrupted

log = logging.getLogger(__name__)

# Once the work is saved, a logger gets this many seconds to catch up. What only imports a library
# or writes to this machine's disk will end by itself, and so gets longer.
FUNCTION_PATIENCE, SERVER_PATIENCE, LOCAL_PATIENCE = 3.0, 10.0, 120.0
RETRY_PAUSES = (1, 2, 4, 8, 16, 32)


class TensorBoardLogger:
    """Writes at once. torch's writer has a thread, which loses rows to a kill and hides errors."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._name = folder, f"events.out.tfevents.{time.time_ns()}"
        self._complaint = Complaint("tensorboard")

    def __call__(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        try:
            self._write(stage, step, metrics)
        except OSError as error:
            self._complaint.make(f"cannot write ({error})")

    def _write(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        # Here, or every command would wait for these.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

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


class TrackerError(Exception):
    """What W&B or MLflow said."""


class Tracker:
    """The run's end of a pipe to `trackers.py`. Its calls wait, and are for a relay to make."""

    def __init__(self, name: str, folder: Path, settings: Mapping[str, Any]) -> None:
        self._name = name
        self._start = {
            "folder": str(folder.absolute()),
            "settings": {key: _without_paths(value) for key, value in settings.items()},
            "key": digest(str(folder), settings),
        }
        self.has_loaded = threading.Event()
        self._process: subprocess.Popen[str] | None = None

    def __call__(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        self._ask({"row": [stage, step, metrics, time.time_ns() // 10**6]})

    def finish(self, failed: bool) -> None:
        self._ask({"failed": failed})
        if self._process is not None:
            self._process.wait()  # The libraries flush their files as they exit.

    def kill(self) -> None:
        if self._process is not None:
            with suppress(OSError), self._process as process:  # That closes its pipes too.
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def _ask(self, call: Mapping[str, Any]) -> None:
        if not self.has_loaded.is_set():
            try:
                self._process = self._launch()
                self._exchange(self._start)
            finally:
                self.has_loaded.set()
        self._exchange(call)

    def _launch(self) -> "subprocess.Popen[str]":
        # Without this, it would join a W&B service that the user's own program has started.
        environment = {name: v for name, v in os.environ.items() if name != "WANDB_SERVICE"}
        return subprocess.Popen(
            [sys.executable, "-P", trackers.__file__, self._name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for the run, which then closes this in order.
        )

    def _exchange(self, call: Mapping[str, Any]) -> None:
        process = self._process
        if process is None or process.stdin is None or process.stdout is None:
            raise TrackerError("its process did not start")
        print(json.dumps(call), file=process.stdin, flush=True)
        answer = json.loads(process.stdout.readline() or '{"fault": "its process has ended"}')
        if answer.get("page"):
            log.info("The metrics also go to %s", answer["page"])
        if "fault" in answer:
            raise TrackerError(answer["fault"])


def _without_paths(value: Any) -> Any:
    """By value, since any method may add a setting, and may keep a path in one of text."""
    if isinstance(value, list | tuple):
        return [_without_paths(item) for item in value]
    if not isinstance(value, str):
        return value
    is_file_name = "." in value and os.path.lexists(value)
    return "a path" if "/" in value or "\\" in value or is_file_name else value


def check_loggers(names: Sequence[str]) -> None:
    for name in trackers.TRACKERS.keys() & names:
        # A folder of W&B's logs in the working folder would pass for a package with no origin.
        if getattr(find_spec(name), "origin", None) is None:
            raise UserError(f"run.loggers has {name}, which is not installed: pip install {name}")


@contextmanager
def open_loggers(
    names: Sequence[str],
    folder: Path,
    settings: Mapping[str, Any],
    functions: Sequence[Logger] = (),
) -> Iterator[list[Logger]]:
    """The loggers that `names` and the user's `functions` stand for, each made harmless."""
    plain = [TensorBoardLogger(folder / "tensorboard")] if "tensorboard" in names else []
    remote = {name: Tracker(name, folder, settings) for name in trackers.TRACKERS if name in names}
    relays = {name: Relay(name, tracker, pauses=RETRY_PAUSES) for name, tracker in remote.items()}
    own = [Relay(getattr(f, "__name__", type(f).__name__), f, in_step=True) for f in functions]
    failed = True
    try:
        yield [*plain, *relays.values(), *own]
        failed = False
    except Interrupted:
        failed = False
        raise
    finally:
        with ExitStack() as stack:
            for name, tracker in remote.items():
                stack.callback(tracker.kill)
                relays[name].begin_closing(partial(tracker.finish, failed))
            for relay in own:
                relay.begin_closing()
            # All of them catch up side by side, so their times do not add up.
            closing = time.monotonic()
            for relay in own:
                relay.close(closing + FUNCTION_PATIENCE)
            for tracker in remote.values():
                if not tracker.has_loaded.is_set():
                    tracker.has_loaded.wait(LOCAL_PATIENCE)
                    closing = time.monotonic()
            for name, relay in relays.items():
                is_local = trackers.TRACKERS[name].is_local()
                relay.close(closing + (LOCAL_PATIENCE if is_local else SERVER_PATIENCE))
