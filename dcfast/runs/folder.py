"""The layout of a run folder, and its record of what the run was made from."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from dcfast.artifacts.checkpoints import Checkpoint, Checkpoints
from dcfast.artifacts.files import FORMAT_VERSIONS, check_stamp, digest, write_json
from dcfast.config import Config, build_config
from dcfast.config.format_2 import IMPLIED_FIT, without_implied
from dcfast.config.keys import FIELDS
from dcfast.config.loading import read_json, read_recipe
from dcfast.errors import DamagedFile, UserError
from dcfast_loaders import PixelFormat, locked

# The entries of `run.json` that say what a run is. Each is there from format 2 on.
BINDING = ("settings", "data_fingerprint", "scoring_fingerprint", "weights_digest")
# What dcfast keeps in a run folder. `*` also matches across folders.
RUN_FILES = (
    *("run.json", "config.toml", "summary.json", "trace.json", ".lock"),
    *("encoder.safetensors", "initial_encoder.safetensors", "target.safetensors"),
    "teacher_features.safetensors",
    *("metrics.jsonl", "target_metrics.jsonl", "checkpoints", "checkpoints/*"),
    *("tensorboard", "tensorboard/*", "eval", "eval/*.json", "eval/*.safetensors", "eval/*/*"),
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.config = path / "config.toml"
        self.initial_encoder = path / "initial_encoder.safetensors"
        self.target = path / "target.safetensors"
        self.teacher_features = path / "teacher_features.safetensors"
        self.target_metrics = path / "target_metrics.jsonl"
        self.metrics = path / "metrics.jsonl"
        self.encoder = path / "encoder.safetensors"
        self.summary = path / "summary.json"
        self.trace = path / "trace.json"
        self.checkpoint_folder = path / "checkpoints"
        self.target_checkpoints = RunCheckpoints(self.checkpoint_folder, "target", self)
        self.checkpoints = RunCheckpoints(self.checkpoint_folder, "pretrain", self)

    def entries(self) -> list[Path]:
        """Everything that a run writes, besides its record."""
        return [
            self.config,
            self.initial_encoder,
            self.target,
            self.teacher_features,
            self.target_metrics,
            self.metrics,
            self.encoder,
            self.summary,
            self.trace,
            self.checkpoint_folder,
        ]

    def is_finished(self) -> bool:
        return self.summary.exists() and read_json(self.summary).get("finished") is True

    def has_pretrained(self) -> bool:
        """A run that failed before its first step, for want of memory say, has nothing to lose."""
        has_logged = self.metrics.exists() and self.metrics.stat().st_size > 0
        has_saved = self.checkpoints.steps() or self.checkpoints.recorded_step()
        return has_logged or bool(has_saved) or self.encoder.exists() or self.summary.exists()

    def has_target_work(self) -> bool:
        """Whether the target, or a part of the stage that builds it, is stored here."""
        return self.target.exists() or bool(self.target_checkpoints.steps())

    def has_work(self) -> bool:
        """Whether it holds anything that binds the run to its settings and its images."""
        return self.record.exists() and (self.has_pretrained() or self.has_target_work())

    def began_in_format(self) -> int:
        """The format of the release that began the run. One with no work yet begins now."""
        if not self.has_work():
            return FORMAT_VERSIONS["run"]
        record = self.read_record()
        return int(record.get("began_in_format", record["format_version"]))

    def read_config(self) -> Config:
        """The settings that the run was trained with, and the others of its `config.toml`."""
        bound = self.read_record().get("settings", {}) if self.record.exists() else {}
        config = build_config(read_recipe(self.config), bound | {"run.dir": self.path})
        return config.with_format(self.read_format())

    def read_format(self) -> PixelFormat | None:
        """How the run reads images. None if it began before formats were stored."""
        stored = self.read_record().get("pixel_format") if self.record.exists() else None
        try:
            return None if stored is None else PixelFormat.from_record(stored)
        except (TypeError, ValueError) as error:
            raise DamagedFile(f"{self.record} has a damaged pixel_format ({error}).") from None

    def read_record(self) -> dict[str, Any]:
        record = read_json(self.record)
        check_stamp(self.record, record, "run")
        needed = ["data_fingerprint"] if record["format_version"] == 1 else [*BINDING, "sources"]
        if missing := [key for key in needed if key not in record]:
            raise DamagedFile(f"{self.record} is damaged: it lacks '{missing[0]}'.")
        if unknown := sorted(record.get("settings", {}).keys() - FIELDS.keys()):
            raise UserError(
                f"{self.record} has the setting {unknown[0]}, from {record.get('made_by')}, "
                "which this release does not know: upgrade dcfast."
            )
        if record["format_version"] == 2:
            record["settings"].setdefault("data.fit", IMPLIED_FIT)
        return record

    def update_record(self, entries: Mapping[str, Any]) -> None:
        write_json(self.record, {**self.read_record(), **entries})


@dataclass(frozen=True)
class RunCheckpoints(Checkpoints):
    """They name their run, and its record notes each, so a swap or a removal is seen."""

    run: RunFolder

    @property
    def record_key(self) -> str:
        return f"{self.stage}_checkpoint"

    def recorded_step(self) -> int:
        """The step of the latest checkpoint that was saved, whether or not it is still there."""
        return int(self._record().get(self.record_key, {}).get("step", 0))

    def save(self, checkpoint: Checkpoint, *, keep: int) -> None:
        super().save(checkpoint, keep=keep)
        self.record_newest()

    def record_newest(self) -> None:
        if (identity := self._identity()) and (steps := self.steps()):
            self.run.update_record({self.record_key: {**identity, "step": steps[0]}})

    def _identity(self) -> dict[str, Any]:
        record = self._record()
        if self.record_key in record:
            # Not worked out again: it would change with each setting that a release adds.
            return {"run": record[self.record_key]["run"]}
        if "settings" not in record:
            return {}
        if self.stage == "target":  # It outlives a change to the settings of pre-training.
            return {"run": record["data_fingerprint"]}
        record["settings"] = without_implied(record["settings"])
        return {"run": digest(*(record.get(key) for key in (*BINDING, "target_digest")))}

    def _record(self) -> dict[str, Any]:
        return self.run.read_record() if self.run.record.exists() else {}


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


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Hold `folder` against other writers. The system lets go when this process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(locked(folder / ".lock", wait=False))
        except TimeoutError:
            raise UserError(
                f"Another run is writing to {folder}. Two cannot share a folder."
            ) from None
        yield
