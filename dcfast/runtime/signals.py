"""Turning SIGTERM and Ctrl-C into a request to stop at the end of the step."""

import signal
from types import FrameType
from typing import Any, Self


class Interrupted(Exception):
    """A signal stopped the work, after it was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.exit_code = 128 + signal_number


class StopRequest:
    """While entered, `signal_number` is the first stop signal received, or 0."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM):
            self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        # Launchers follow Ctrl-C with SIGTERM, which must not cut a stopping process short.
        if not self.signal_number:
            for number, handler in self._previous.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.signal_number = self.signal_number or number
