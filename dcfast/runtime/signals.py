"""Turning SIGTERM, SIGHUP and Ctrl-C into a request to stop at the end of the step."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any, NoReturn, Self

from dcfast.runtime.console import console, is_main_process

# A launcher passes a Ctrl-C on within this time, so a SIGINT that soon is no second Ctrl-C.
ECHO_SECONDS = 1.0
POLL_SECONDS = 0.1
STDOUT, STDERR = 1, 2

owns_process = ContextVar("owns_process", default=False)
"""True in a command. Elsewhere the process is someone's program, which must outlive the work."""


class Interrupted(Exception):
    """A signal stopped the work, after it was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.signal_number, self.exit_code = signal_number, 128 + signal_number


class StopRequest:
    """While entered, `signal_number` is the first stop signal received, or 0.

    From that signal on, a loader's stuck worker is not waited for, and a second Ctrl-C ends the
    process. A thread sees to both, because Python runs no handler during a collective.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous: dict[int, Any] = {}
        self._has_left, self._owns_process = False, owns_process.get()

    def __enter__(self) -> Self:
        # Here, since `dcfast --help` imports this module and must not wait for torch.
        from dcfast_loaders import STOP_SIGNALS, release_stuck_workers

        if threading.current_thread() is not threading.main_thread():
            return self  # Python gives signals to its main thread alone.
        for number in STOP_SIGNALS:
            is_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_nohup:
                self._previous[number] = signal.signal(number, self._receive)
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._previous_writer = signal.set_wakeup_fd(self._writer)
        self._watchdog = threading.Thread(
            target=self._watch, args=(reader, release_stuck_workers), daemon=True
        )
        self._watchdog.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._has_left = True
        # Launchers follow Ctrl-C with SIGTERM, which must not cut a stopping process short.
        if self._previous and not (self.signal_number and self._owns_process):
            for number, handler in self._previous.items():
                signal.signal(number, handler)
            signal.set_wakeup_fd(self._previous_writer)
            os.write(self._writer, b"\0")  # Closing would not do: forked workers hold it too.
            self._watchdog.join()
            os.close(self._writer)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.signal_number == number == signal.SIGINT and not self._owns_process:
            raise KeyboardInterrupt
        self.signal_number = self.signal_number or number
        _silence_lost_output()

    def _watch(self, reader: int, release_stuck_workers: Callable[[], None]) -> None:
        """Read each signal's number as it arrives, until a 0."""
        is_stopping, has_hinted, pressed_at = False, not is_main_process(), None
        arrivals = select.poll()
        arrivals.register(reader, select.POLLIN)
        while True:
            timeout = 1000 * POLL_SECONDS if is_stopping and not self._has_left else None
            number = os.read(reader, 1)[0] if arrivals.poll(timeout) else None
            if number == 0:
                return os.close(reader)
            is_stopping |= number in self._previous
            if number == signal.SIGINT and pressed_at is None:
                pressed_at = time.monotonic()
            is_overdue = pressed_at is not None and time.monotonic() > pressed_at + ECHO_SECONDS
            if is_overdue and number == signal.SIGINT and self._owns_process:
                _end_at_once()
            if is_stopping and not self._has_left:
                _silence_lost_output()
                release_stuck_workers()
                if is_overdue and not has_hinted:
                    console.print("Stopping. Another Ctrl-C ends this at once, without saving.")
                    has_hinted = True


def _silence_lost_output() -> None:
    """The signal may have taken the terminal, or a `tee`. Printing must not fail the save."""
    outputs = select.poll()
    for descriptor in (STDOUT, STDERR):
        outputs.register(descriptor, select.POLLHUP | select.POLLERR)
    for descriptor, _ in outputs.poll(0):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _end_at_once() -> NoReturn:
    """Files are renamed only when whole, so the last checkpoint is safe."""
    with suppress(OSError):
        if console.is_terminal:  # Not through the console, whose lock the main thread may hold.
            os.write(STDOUT, b"\x1b[?25h\n")  # The progress bar hid the cursor.
    os._exit(128 + signal.SIGINT)
