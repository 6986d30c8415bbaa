"""Binding a run folder to its settings, images, starting weights and E, and resuming only that."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from dcfast.artifacts.files import digest, stamp, write_bytes, write_json
from dcfast.config.keys import bound_settings, decides, flatten, holds_paths
from dcfast.data import TODAY
from dcfast.errors import UserError
from dcfast.runs import upgrades
from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runs.folder import RunFolder, RunState, load_target
from dcfast.runs.record import Record
from dcfast.settings import MODULE_PREFIX
from dcfast_kernels import ColoringTarget
from dcfast_loaders import Dataset, PixelFormat

ELSEWHERE = "choose another folder with --run.dir"


@dataclass(frozen=True)
class Binding:
    """What a command would make its run from."""

    settings: Mapping[str, Any]
    """Every setting, by its dotted key."""
    toml: str
    data: Dataset
    pixel_format: PixelFormat | None
    weights_digest: str | None
    program: Mapping[str, str]

    @property
    def bound_settings(self) -> dict[str, Any]:
        return bound_settings(self.settings)

    @property
    def needs_its_program(self) -> bool:
        """Whether Python gave it something that no command could."""
        teacher = str(self.settings.get("method.teacher"))
        return bool(self.program) or teacher.startswith(MODULE_PREFIX)

    @property
    def scoring_fingerprint(self) -> str:
        """The scores before and after training must be of the same images and labels."""
        train, val = self.data.train, self.data.val
        scored = (None, None) if val is None else (val.fingerprint, val.labels)
        return digest(train.labels, *scored)

    def entries(self) -> dict[str, Any]:
        """As the record holds them."""
        return {
            "settings": self.bound_settings,
            "data_fingerprint": self.data.train.fingerprint,
            "scoring_fingerprint": self.scoring_fingerprint,
            "weights_digest": self.weights_digest,
            "program": dict(self.program),
            "pixel_format": self.pixel_format and self.pixel_format.as_record(),
        }


def bind_folder(
    folder: RunFolder, binding: Binding, start: StoredEncoder | None, given: ColoringTarget | None
) -> None:
    """Make the locked folder this run's. If it holds anything else, refuse and change nothing."""
    state = folder.read_state()
    if state.record is None:
        _require_empty(folder)
    elif changes := differences(binding, state):
        raise UserError(
            _how_to_go_on(binding, state, changes)
            or f"{folder.path} holds a different run: {'; '.join(changes.values())}. "
            f"Repeat what it began with to resume it, or {ELSEWHERE}."
        )
    elif state.is_finished:
        return
    elif binding.settings["train.epochs"]:
        _require_checkpoints(state, state.record)
        _require_target(binding.settings, state, state.record, given)

    record = _next_record(binding, state)
    if state.record is None:  # Without it, whatever a crash left would look foreign.
        write_json(folder.record, record)
    if start and not (state.has_weights and folder.initial_encoder.exists()):
        start.save(folder.initial_encoder)
    elif not (start or state.has_pretrained):
        folder.initial_encoder.unlink(missing_ok=True)
    write_bytes(folder.config, binding.toml.encode())
    write_json(folder.record, record)
    # A partial record had noted none.
    folder.target_checkpoints.record_newest()
    folder.checkpoints.record_newest()


def bind_target(folder: RunFolder, target: ColoringTarget) -> None:
    folder.update_record(target_digest=_target_digest(target))


def differences(binding: Binding, state: RunState) -> dict[str, str]:
    """Each change to something that the folder's stored work depends on, in words, by its key."""
    record = state.binding_record
    if record is None:
        return {}
    stored = record.every_setting()
    changes = {
        key: _change(key, stored[key], value)
        for key, value in binding.bound_settings.items()
        # A key that only one of two methods reads is covered by their names.
        if (state.has_pretrained or decides(key, "target")) and stored.get(key, value) != value
    }
    changes |= _other_images(binding, record, state.has_pretrained)
    if state.has_pretrained and record.weights_digest != binding.weights_digest:
        here, there = binding.settings["model.weights"], stored["model.weights"]
        changes["model.weights"] = _other_weights(there, here, state.folder)
    for name in sorted({*record.program, *binding.program}) if state.has_pretrained else ():
        here, there = binding.program.get(name), record.program.get(name)
        if here != there:
            changes[name] = _change(f"`{name}=`", there, here)
    if state.folder.target.exists():
        changes = _other_target(state.folder, record, stored) | changes
    return changes


def _next_record(binding: Binding, state: RunState) -> dict[str, Any]:
    entries, record = binding.entries(), state.binding_record
    about = {
        "began_in_format": record.began_in_format if record else upgrades.CURRENT,
        "sources": {key: binding.settings[key] for key in ("data.root", "model.weights")},
    }
    return _notes_that_hold(state, entries) | stamp("run") | entries | about


def _notes_that_hold(state: RunState, entries: Mapping[str, Any]) -> dict[str, Any]:
    """What the record has noted, such as scores and checkpoints, that is still of this run."""
    notes = state.record.model_dump(exclude_none=True) if state.record else {}
    if state.has_pretrained:
        return notes
    if "target_digest" in notes and not state.has_target_work:  # It was removed, to be built again.
        return {}
    # Digests take a tuple and the list that JSON made of it for the same.
    if digest([notes.get(key) for key in entries]) == digest(list(entries.values())):
        return notes
    # Another run takes the place of one that never began, and keeps only its target stage.
    of_target = ("target_digest", "target_checkpoint") if state.has_target_work else ()
    return {key: value for key, value in notes.items() if key in of_target}


def _other_images(binding: Binding, record: Record, has_pretrained: bool) -> dict[str, str]:
    scoring = record.scoring_fingerprint
    if not record.trained_on(binding.data.train):
        what = "training images"
    elif has_pretrained and scoring is not None and scoring != binding.scoring_fingerprint:
        what = "validation images or labels"
    else:
        return {}
    sources = "and data.unlabelled give" if binding.settings["data.unlabelled"] else "gives"
    now = f"data.root {sources}" if binding.settings["data.root"] else "the data set gives"
    root = record.sources.get("data.root") or "its data set"
    change = f"{now} other {what} than {root} did when it began"
    if record.listing_rules != TODAY:
        change += (
            " (an earlier release began it, and may have read these files by other rules: if they "
            "have not changed, finish it with that release)"
        )
    return {"data.root": change}


def _other_weights(there: str | None, here: str | None, folder: RunFolder) -> str:
    if there is None or here is None:
        return _change("model.weights", there, here)
    copy = folder.initial_encoder
    return f"model.weights holds other weights than it began with, which are kept in {copy}"


def _other_target(folder: RunFolder, record: Record, stored: dict[str, Any]) -> dict[str, str]:
    target = load_target(folder.target)
    if record.target_digest not in (None, _target_digest(target)):
        return {"coloring.target": f"{folder.target.name} is not the target that it began with"}
    if not (record.is_partial and folder.target_metrics.exists()):
        return {}
    # Its settings may have been edited, but E names its own.
    return {
        key: f"{folder.target.name} was built with {key} {shown(value)}, not {shown(stored[key])}"
        for key, value in target.provenance.get("settings", {}).items()
        if stored.get(key, value) != value
    }


def _target_digest(target: ColoringTarget) -> str:
    # Of the stored numbers, since a product of factors rounds differently on each processor.
    parts = [part.cpu().numpy() for part in target.operands[:2] if part is not None]
    return digest(*parts, bool(target.provenance.get("withheld")))


def _require_empty(folder: RunFolder) -> None:
    for entry in folder.entries():
        if entry.exists():
            raise UserError(
                f"{folder.path} already holds {entry.name}, but no dcfast run. "
                f"Move that away, or {ELSEWHERE}."
            )


def _require_checkpoints(state: RunState, record: Record) -> None:
    """Only a stage that never saved may begin again: it then repeats the few steps that it lost."""
    folder = state.folder
    saved = record.saved_step("pretrain") or folder.encoder.exists() or folder.summary.exists()
    may_have_saved = record.is_partial and state.has_pretrained
    lost_pretraining = (saved or may_have_saved) and not folder.checkpoints.steps()
    was_building = record.saved_step("target") and record.target_digest is None
    if lost_pretraining or (was_building and not state.has_target_work):
        raise UserError(
            f"{folder.path} has been trained, but has no checkpoint in {folder.checkpoint_folder} "
            "to resume from, and starting again would replace its work. Put the checkpoints back, "
            f"or {ELSEWHERE}."
        )


def _require_target(
    settings: Mapping[str, Any], state: RunState, record: Record, given: ColoringTarget | None
) -> None:
    folder = state.folder
    if not settings["coloring.weight"] or folder.target.exists() or not state.has_pretrained:
        return
    if given is None:
        raise UserError(
            f"{folder.target} is missing, and a new one would change the run halfway. "
            "Put it back, or name a copy with --coloring.target."
        )
    if record.target_digest not in (None, _target_digest(given)):
        raise UserError(
            f"{folder.path} holds a different run: its target is not the one in coloring.target, "
            f"{settings['coloring.target']}. Name a copy of its own, or {ELSEWHERE}."
        )


def _how_to_go_on(binding: Binding, state: RunState, changes: Collection[str]) -> str | None:
    """The message for a run that has finished, and is asked for nothing but more epochs."""
    if set(changes) != {"train.epochs"} or not state.is_finished:
        return None
    folder, settings = state.folder, binding.settings
    stored = flatten(folder.read_config())
    done, wanted = stored["train.epochs"], settings["train.epochs"]
    if wanted < done:
        return None
    names = (f"{folder.path.resolve()}-{number}" for number in count(2))
    flags = {
        "model.weights": folder.path,
        "train.epochs": wanted - done,
        "run.dir": next(name for name in names if not Path(name).exists()),
    }
    if settings["coloring.weight"] and folder.target.exists():
        flags["coloring.target"] = folder.target
        if load_target(folder.target).provenance.get("withheld"):
            flags["target.require_signal"] = "always"
    reason = ", and its learning rate has already fallen to the end of its schedule" if done else ""
    advice = (
        f"{folder.path} has finished: train.epochs is {done} there and {wanted} here{reason}. "
        "To go on, start a new run from its encoder"
    )
    if binding.needs_its_program:
        out = flags.pop("run.dir")
        given = {key: str(each) if isinstance(each, Path) else each for key, each in flags.items()}
        return f"{advice}. Repeat this call with out={out!r}, and these settings too: {given}"
    # What this command changed besides, such as where the images are now.
    others = {key: value for key, value in settings.items() if value != stored[key]}
    others.pop("run.stop_after_steps", None)
    words = ["dcfast", "train", "--cfg", str(folder.config)]
    for key, value in (others | flags).items():
        if holds_paths(key):  # An empty value takes a path back.
            paths = value if isinstance(value, list) else [value or ""]
            words += [f"--{key}", *map(str, paths or [""])]
        elif value is not None:
            words += [f"--{key}", str(value)]
    return f"{advice}: {shlex.join(words)}"


def _change(name: str, there: object, here: object) -> str:
    return f"{name} is {shown(there)} there and {shown(here)} here"


def shown(value: object) -> str:
    return "unset" if value is None else str(value)
