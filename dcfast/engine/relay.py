"""Carrying rows to a logger on a thread, so that no logger can stop a run or hold it up."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from functools import partial

log = logging.getLogger(__name__)

Logger = Callable[[str, int, Mapping[str, float]], None]
"""Called on the first rank with a stage's name, its step and the metrics of that step."""

# Past this many waiting rows, the oldest are dropped.
MOST_ROWS = 100_000
# A function keeps in step with the run, until it has cost this much and this share of the time.
FREE_SECONDS, FREE_SHARE = 0.25, 0.01


class Complaint:
    """The one warning that a logger gets."""

    def __init__(self, name: str) -> None:
        self._name, self._is_made = name, False

    def make(self, fault: str) -> None:
        if not self._is_made:
            self._is_made = True
            log.warning(
                "The logger %s %s. The run is not affected, and its JSON lines have every row.",
                self._name,
                " ".join(fault.split()).rstrip(".")[:300],
            )


class Relay:
    """A logger that only queues. `pauses` are the waits between tries at a row that fails."""

    def __init__(
        self, name: str, logger: Logger, *, pauses: Sequence[float] = (), in_step: bool = False
    ) -> None:
        self._logger, self._pauses, self._in_step = logger, pauses, in_step
        self._complaint = Complaint(name)
        self._jobs: deque[Callable[[], None]] = deque(maxlen=MOST_ROWS)
        self._change = threading.Condition()
        self._is_busy = self._is_closing = self._is_interrupted = False
        self._started, self._waited = time.monotonic(), 0.0
        # A daemon, or a call that never returns would keep the process alive.
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._work,), name="dcfast-logger", daemon=True
        )
        self._thread.start()

    def __call__(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        with self._change:
            if len(self._jobs) == MOST_ROWS:
                self._complaint.make("cannot keep up, so it misses rows")
            self._jobs.append(partial(self._logger, stage, step, metrics))
            self._change.notify_all()
            if self._in_step:
                now = time.monotonic()
                allowed = FREE_SECONDS + FREE_SHARE * (now - self._started) - self._waited
                self._in_step = self._change.wait_for(self._is_idle, min(allowed, FREE_SECONDS))
                self._waited += time.monotonic() - now
        if self._is_interrupted:
            raise KeyboardInterrupt

    def begin_closing(self, last_job: Callable[[], None] | None = None) -> None:
        with self._change:
            self._jobs.extend([last_job] if last_job else [])
            self._is_closing = True
            self._change.notify_all()

    def close(self, deadline: float) -> None:
        """Leave it behind if it has not caught up by `deadline`, on the monotonic clock."""
        try:
            self._thread.join(max(0.0, deadline - time.monotonic()))
        finally:
            with self._change:
                if not self._is_idle():
                    self._complaint.make("did not finish in time, so it may miss rows")
                self._jobs.clear()

    def _is_idle(self) -> bool:
        return not self._jobs and not self._is_busy

    def _work(self) -> None:
        while True:
            with self._change:
                self._is_busy = False
                self._change.notify_all()
                self._change.wait_for(lambda: self._jobs or self._is_closing)
                if not self._jobs:
                    return
                job, self._is_busy = self._jobs.popleft(), True
            self._deliver(job)

    def _deliver(self, job: Callable[[], None]) -> None:
        if self._try(job):
            return
        for pause in self._pauses:
            with self._change:
                self._change.wait_for(lambda: self._is_closing, pause)
            if self._try(job):
                return
            with self._change:
                if self._is_closing:  # It is still down, so the other rows would fail too.
                    self._jobs.clear()
                    return

    def _try(self, job: Callable[[], None]) -> bool:
        try:
            job()
        except KeyboardInterrupt:  # No fault of the logger's, but a request to stop.
            self._is_interrupted = True
        except (Exception, SystemExit) as error:
            self._complaint.make(f"failed ({type(error).__name__}: {error})")
            return False
        return True
