"""Where a stage's metrics can go besides its JSON lines."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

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
