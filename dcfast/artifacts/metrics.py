"""The log of a stage, as one JSON object a line."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dcfast.artifacts.files import write_bytes
from dcfast.errors import DamagedFile


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The rows, less a last one that a crash left without its line end."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise DamagedFile(f"{path} has a line that is not JSON ({error}). Remove it.") from None


def seconds_spent(path: Path) -> float:
    """The time that the stage has taken, over all its resumptions."""
    return max((row.get("seconds", 0.0) for row in read_metrics(path)), default=0.0)


def add_seconds(path: Path, seconds: float) -> None:
    """Count work that followed the last step in the stage's time."""
    rows = read_metrics(path)
    for last in rows[-1:]:
        last["seconds"] = round(seconds_spent(path) + seconds, 3)
    _write(path, rows)


def rewind_metrics(path: Path, step: int) -> None:
    """Drop the rows after `step`, which a resumed run is about to log again."""
    _write(path, [row for row in read_metrics(path) if row["step"] <= step])


def append_metrics(path: Path, row: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_line(row))
        file.flush()
        # A row must be on the disk before any checkpoint that follows it.
        os.fsync(file.fileno())


def _write(path: Path, rows: list[dict[str, Any]]) -> None:
    write_bytes(path, "".join(map(_line, rows)).encode())


def _line(row: Mapping[str, Any]) -> str:
    # JSON has no NaN.
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }
    return json.dumps(finite) + "\n"
