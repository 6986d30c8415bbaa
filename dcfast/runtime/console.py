"""The log and the progress bar."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from time import monotonic
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

log = logging.getLogger(__name__)

Item = TypeVar("Item")

QUIET_SECONDS = 5
LOGGERS = ("dcfast", "dcfast_kernels", "dcfast_loaders")
# Control codes but the line feed, the marks that reorder text, and bytes that are not UTF-8.
UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\udc80-\udcff]")


class PlainConsole(Console):
    """Shows file and class names as text, whatever brackets, escape codes or bytes they hold."""

    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def render_str(self, text: str, **options: Any) -> Text:
        """Every string passes through here, those in a table's cells too."""
        text = UNPRINTABLE.sub(_escaped, text)
        text = text.encode(self.encoding, "backslashreplace").decode(self.encoding)
        return super().render_str(text, **options)


def _escaped(match: re.Match[str]) -> str:
    code = ord(match[0])
    # Python carries a file name's byte 0xE9 as the character U+DCE9.
    return f"\\u{code:04x}" if 0xFF < code < 0xDC80 else f"\\x{code & 0xFF:02x}"


console = PlainConsole()
error_console = PlainConsole(stderr=True)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def show_error(message: str) -> None:
    error_console.print(f"error: {message}", style="red")


class _ConsoleHandler(logging.Handler):
    """Prints through the console that draws the bar, so that lines appear above it."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            console.print(f"warning: {record.getMessage()}", style="yellow")
        else:
            console.print(record.getMessage())


def start_logging() -> None:
    """Send dcfast's log to the console: once for the job, however many ranks it has."""
    for name in LOGGERS:
        logger = logging.getLogger(name)
        logger.handlers = [_ConsoleHandler()]
        # A bad image is seen by one rank only, so the loaders' warnings come from all of them.
        quiet = logging.WARNING if name == "dcfast_loaders" else logging.ERROR
        logger.setLevel(logging.INFO if is_main_process() else quiet)
    if not is_main_process():
        # Every rank reads the same sources, but only one, and any one, hashes the images.
        logging.getLogger("dcfast_loaders.sources").setLevel(logging.ERROR)
        logging.getLogger("dcfast_loaders.system.hashing").setLevel(logging.INFO)


def progress_bar() -> Progress:
    """A bar whose tasks have a `detail` field. It is drawn only on the main rank's terminal."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not (is_main_process() and console.is_terminal),
    )


def track(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Show a bar. A log file gets none, so it gets a line now and then."""
    with progress_bar() as bar:
        task, started = bar.add_task(description, total=total, detail=""), monotonic()
        due = started + QUIET_SECONDS
        for done, item in enumerate(items, 1):
            yield item
            bar.advance(task)
            if bar.disable and monotonic() > due and done < total:
                left = timedelta(seconds=round((monotonic() - started) * (total / done - 1)))
                log.info("%s: %d%% done, %s left.", description, 100 * done // total, left)
                due = monotonic() + QUIET_SECONDS
