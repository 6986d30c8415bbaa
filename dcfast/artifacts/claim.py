"""Taking a run folder for one run: alone, and without overwriting another's work."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from dcfast.artifacts.atomic import write_bytes, write_json
from dcfast.artifacts.run_folder import RunFolder
from dcfast.artifacts.stamp import stamp
from dcfast.config import Config, to_toml
from dcfast.config.keys import flatten, is_free, shapes_target
from dcfast.errors import UserError

ELSEWHERE = "choose another folder with --run.dir"


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold `folder` against other writers. The system lets go when this process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another run is writing to {folder}. Two cannot share a folder.") from None
    with held:
        yield


def claim(folder: RunFolder, config: Config, data_fingerprint: str) -> None:
    """Make the folder this run's, or refuse if it holds something else."""
    if not folder.record.exists():
        for entry in folder.entries():
            if entry.exists():
                raise UserError(
                    f"{folder.path} already holds {entry.name}, but no dcfast run. "
                    f"Move that away, or {ELSEWHERE}."
                )
    elif changes := differences(folder, config, data_fingerprint):
        raise UserError(
            f"{folder.path} holds a different run: {'; '.join(changes)}. "
            f"Repeat its settings to resume it, or {ELSEWHERE}."
        )
    if not _has_pretrained(folder):
        write_json(folder.record, {**stamp("run"), "data_fingerprint": data_fingerprint})
    if not folder.is_finished():
        write_bytes(folder.config, to_toml(config).encode())


def _has_pretrained(folder: RunFolder) -> bool:
    """A run that failed before its first step, for want of memory say, has nothing to lose."""
    has_logged = folder.metrics.exists() and folder.metrics.stat().st_size > 0
    return has_logged or bool(folder.checkpoints.steps()) or folder.encoder.exists()


def differences(folder: RunFolder, config: Config, data_fingerprint: str) -> list[str]:
    """What differs among the things that the folder's stored work depends on."""
    record = folder.read_record()
    wanted = flatten(config)
    if _has_pretrained(folder):
        binding = [key for key in wanted if not is_free(key)]
    elif folder.target.exists() or folder.target_checkpoints.steps():
        binding = [key for key in wanted if shapes_target(key)]
    else:
        return []
    stored = flatten(folder.read_config())
    changes = [
        f"{key} is {_shown(stored[key])} there and {_shown(wanted[key])} here"
        for key in binding
        # A key that only one of two methods reads is covered by their names.
        if key in stored and stored[key] != wanted[key]
    ]
    if record["data_fingerprint"] != data_fingerprint:
        changes.append(f"data.root gives other training images than {stored['data.root']} did")
    return changes


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)
