"""The log and the progress bar."""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")

# No markup: file and class names are shown as they are, brackets and all.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
error_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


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
    for name in ("dcfast", "dcfast_kernels", "dcfast_loaders"):
        logger = logging.getLogger(name)
        logger.handlers = [_ConsoleHandler()]
        # A bad image is seen by one rank only, so the loaders' warnings come from all of them.
        quiet = logging.WARNING if name == "dcfast_loaders" else logging.ERROR
        logger.setLevel(logging.INFO if is_main_process() else quiet)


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
    with progress_bar() as bar:
        task = bar.add_task(description, total=total, detail="")
        for item in items:
            yield item
            bar.advance(task)
