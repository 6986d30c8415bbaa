"""Writing a file so that a crash leaves the old one or the new one, and never a part."""

import json
import os
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from dcfast.errors import UserError

# What dcfast keeps in a run folder. `*` also matches across folders.
RUN_FILES = (
    *("run.json", "config.toml", "summary.json", "trace.json", ".lock"),
    *("encoder.safetensors", "initial_encoder.safetensors", "target.safetensors"),
    *("metrics.jsonl", "target_metrics.jsonl", "checkpoints", "checkpoints/*"),
    *("tensorboard", "tensorboard/*", "eval", "eval/*.json", "eval/*.safetensors", "eval/*/*"),
)


def prepare_output(path: Path, *, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Find out before the work, and not after it, whether its result can go to `path`.

    Not even `force` replaces a run's file, or one of the `inputs` that the result is made from.
    """
    # A link in a run folder is that run's file, and so is one that a link leads to.
    for real in (path.parent.resolve() / path.name, path.resolve()):
        for folder in real.parents:
            name = real.relative_to(folder).as_posix()
            if any(fnmatch(name, own) for own in RUN_FILES) and (folder / "run.json").is_file():
                raise UserError(f"{path} is a part of the run {folder}. Name another file.")
    if any(path.resolve() == source.resolve() for source in inputs):
        raise UserError(f"{path} is what this command reads. Name another file to write.")
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")
    if path.exists() and not force:
        raise UserError(f"{path} exists. Name another file, or replace it with --force.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"{path} cannot be written, because its folder is read-only.")


def partial_path(path: Path) -> Path:
    """Where `path` is assembled. The name is fixed, so a retry clears what a crash left."""
    return path.with_name(f".{path.name}.partial")


def write_bytes(path: Path, data: bytes) -> None:
    partial = partial_path(path)
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
    # The new name must reach the disk before anything older is pruned.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())
