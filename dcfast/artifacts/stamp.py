"""The stamp on each stored file: its kind, its format version and the release that wrote it."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dcfast.errors import DamagedFile, UserError

FORMAT_VERSIONS = {
    "run": 2,
    "checkpoint": 1,
    "encoder": 1,
    "target": 1,
    "features": 1,
    "evaluation": 1,
}


def stamp(kind: str) -> dict[str, Any]:
    return {
        "kind": kind,
        "format_version": FORMAT_VERSIONS[kind],
        "made_by": f"dcfast {version('dcfast')}",
    }


def check_stamp(path: Path, record: Mapping[str, Any], kind: str) -> None:
    if record.get("kind") != kind or not isinstance(record.get("format_version"), int):
        raise DamagedFile(f"{path} is not a dcfast {kind} file.")
    if record["format_version"] > FORMAT_VERSIONS[kind]:
        raise UserError(
            f"{path} is in format {record['format_version']}, from {record.get('made_by')}. "
            f"This release reads formats up to {FORMAT_VERSIONS[kind]}: upgrade dcfast."
        )
