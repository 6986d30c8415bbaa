"""The layout of a run folder, and its record of what the run was made from."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Self

from dcfast.artifacts.checkpoints import Checkpoint, Checkpoints
from dcfast.artifacts.files import write_json
from dcfast.config import Config, build_config
from dcfast.config.loading import Tables, read_json, read_recipe, read_toml
from dcfast.data import TODAY, ListingRules
from dcfast.errors import UserError
from dcfast.runs import upgrades
from dcfast.runs.record import Record, read_record
from dcfast.runtime.world import World
from dcfast_kernels import ColoringTarget
from dcfast_loaders import locked

# What dcfast keeps in a run folder. `*` also matches across folders.
RUN_FILES = (
    *("run.json", "config.toml", "summary.json", "trace.json", ".lock"),
    *("encoder.safetensors", "initial_encoder.safetensors", "target.safetensors"),
    *("teacher_features.safetensors", "adapted_features.safetensors"),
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
        self.adapted_features = path / "adapted_features.safetensors"
        self.target_metrics = path / "target_metrics.jsonl"
        self.metrics = path / "metrics.jsonl"
        self.encoder = path / "encoder.safetensors"
        self.summary = path / "summary.json"
        self.trace = path / "trace.json"
        self.checkpoint_folder = path / "checkpoints"
        self.target_checkpoints = RunCheckpoints(self.checkpoint_folder, "target", self)
        self.checkpoints = RunCheckpoints(self.checkpoint_folder, "pretrain", self)

    @classmethod
    def of_encoder(cls, path: Path) -> Self:
        """`path` is a run's folder, or its encoder's file."""
        return cls(path.parent if path.name == cls(path).encoder.name else path)

    def entries(self) -> list[Path]:
        """Everything that a run writes, besides its record."""
        return [
            self.config,
            self.initial_encoder,
            self.target,
            self.teacher_features,
            self.adapted_features,
            self.target_metrics,
            self.metrics,
            self.encoder,
            self.summary,
            self.trace,
            self.checkpoint_folder,
        ]

    def is_finished(self) -> bool:
        return self.summary.exists() and read_json(self.summary).get("finished") is True

    def read_state(self) -> "RunState":
        record = self.read_record()
        has_logged = self.metrics.exists() and self.metrics.stat().st_size > 0
        has_saved = bool(self.checkpoints.steps() or (record and record.saved_step("pretrain")))
        has_ended = self.encoder.exists() or self.summary.exists()
        return RunState(
            folder=self,
            record=record,
            is_finished=self.is_finished(),
            has_weights=has_saved or has_ended,
            has_pretrained=has_logged or has_saved or has_ended,
            has_target_work=self.target.exists() or bool(self.target_checkpoints.steps()),
        )

    def read_record(self) -> Record | None:
        return read_record(self.record, self.config) if self.record.exists() else None

    def update_record(self, **entries: Any) -> None:
        write_json(self.record, read_json(self.record) | entries)

    def add_seconds(self, name: str, started: float, world: World) -> None:
        """Note how long a pass has taken, from `time.monotonic()` at its start."""
        if world.is_main:
            earlier = read_json(self.record).get("seconds", {})
            self.update_record(seconds=earlier | {name: time.monotonic() - started})
        world.barrier()

    def read_config(self, *, with_method: bool = True) -> Config:
        """The settings that the run was trained with, and the others of its `config.toml`.

        Without the method's own, they can be read where that method is not installed.
        """
        record = self.read_record()
        bound = record.settings if record else {}
        tables = read_recipe_or_run(self.config)
        if not with_method:
            tables.pop("method", None)
            bound = {key: value for key, value in bound.items() if not key.startswith("method.")}
        config = build_config(tables, bound | {"run.dir": self.path})
        return config.with_format(record.pixel_format if record else None)

    def read_summary(self) -> dict[str, Any]:
        """Empty for a run that has written none."""
        return upgrades.upgrade_summary(read_json(self.summary)) if self.summary.exists() else {}


@dataclass(frozen=True)
class RunState:
    """What a folder held at one moment."""

    folder: RunFolder
    record: Record | None
    is_finished: bool
    has_weights: bool
    """Pre-training has saved some, so it goes on from those and not from its start."""
    has_pretrained: bool
    """It has taken a step. One that failed sooner, for want of memory say, has nothing to lose."""
    has_target_work: bool
    """The target is there, or a part of the stage that builds it."""

    @property
    def binding_record(self) -> Record | None:
        """The record, if there is work that holds the run to it."""
        return self.record if self.has_pretrained or self.has_target_work else None

    @property
    def listing_rules(self) -> ListingRules:
        return self.binding_record.listing_rules if self.binding_record else TODAY


@dataclass(frozen=True)
class RunCheckpoints(Checkpoints):
    """They name their run, and its record notes each, so a swap or a removal is seen."""

    run: RunFolder

    def save(self, checkpoint: Checkpoint, *, keep: int) -> None:
        super().save(checkpoint, keep=keep)
        self.record_newest()

    def record_newest(self) -> None:
        identity, steps = self._identity(), self.steps()
        if identity and steps:
            self.run.update_record(**{f"{self.stage}_checkpoint": identity | {"step": steps[0]}})

    def _identity(self) -> dict[str, Any]:
        record = self.run.read_record()
        return {"run": record.checkpoint_name(self.stage)} if record else {}


def read_recipe_or_run(path: Path) -> Tables:
    """A recipe's tables. A run's `config.toml` means the folder that it lies in."""
    real = path.resolve()
    folder = RunFolder(real.parent)
    if real != folder.config or not folder.record.is_file():
        return read_recipe(path)
    tables = read_toml(path)
    upgrades.upgrade_settings(tables, read_json(folder.record).get("format_version", 0))
    tables.setdefault("run", {}).setdefault("dir", str(folder.path))
    return tables


def load_target(path: Path) -> ColoringTarget:
    try:
        return ColoringTarget.load(path)
    except ValueError as error:
        raise UserError(f"{str(error)[0].upper()}{str(error)[1:]}.") from None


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
