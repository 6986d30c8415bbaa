"""Binding a run folder to its settings, images, starting weights and E, and resuming only that."""

import logging
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from dcfast.artifacts.files import digest, stamp, write_bytes, write_json
from dcfast.config import Config, build_config, to_toml
from dcfast.config.format_1 import implied_settings
from dcfast.config.keys import bound_settings, decides, flatten, holds_paths
from dcfast.config.loading import changed
from dcfast.errors import UserError
from dcfast.pixels import format_for_run
from dcfast.pretraining.initial_weights import (
    InitialWeights,
    open_initial_weights,
    with_implied_settings,
)
from dcfast.runs.folder import RunFolder
from dcfast.targets.stage import load_target
from dcfast_kernels import ColoringTarget
from dcfast_loaders import ORDINARY, Dataset, Split

log = logging.getLogger(__name__)

ELSEWHERE = "choose another folder with --run.dir"
# Left out of `config.toml`, so that a copy of it neither writes to the original nor stops again.
OF_ONE_COMMAND = {"run": {"dir", "stop_after_steps"}}


@dataclass(frozen=True)
class RunInputs:
    """What a run is made from."""

    config: Config
    data: Dataset
    weights_digest: str | None = None

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.run.dir)

    def binding(self) -> dict[str, Any]:
        train, val = self.data.train, self.data.val
        scored = (None, None) if val is None else (val.fingerprint, val.labels)
        return {
            "settings": bound_settings(self.config),
            "data_fingerprint": train.fingerprint,
            # The scores before and after training must be of the same images and labels.
            "scoring_fingerprint": digest(train.labels, *scored),
            "weights_digest": self.weights_digest,
        }


def resolve_settings(
    config: Config, flagged: Collection[str] = ()
) -> tuple[Config, InitialWeights | None]:
    """Fill in the settings that stored files decide. The user named the `flagged` ones outright."""
    if weights := open_initial_weights(config):
        config = with_implied_settings(config, weights)
    folder = RunFolder(config.run.dir)
    began_in = folder.began_in_format()
    if began_in > 2:
        return config, weights
    stored, wanted = flatten(_stored_config(folder)), flatten(config)
    # Its release lacked these, so its own command cannot have named them.
    unnamed = [key for key in implied_settings(stored) if began_in == 1 and key not in flagged]
    if "fit" not in config.data.model_fields_set:
        unnamed.append("data.fit")
    kept = {key: stored[key] for key in unnamed if stored[key] != wanted.get(key, stored[key])}
    if kept:
        values = ", ".join(f"{key} {_shown(value)}" for key, value in kept.items())
        log.info("%s was begun by an earlier release, and keeps its %s.", folder.path, values)
    return changed(config, kept), weights


def resolve_format(config: Config, weights: InitialWeights | None, data: Dataset) -> Config:
    """A run measures its images once, and then keeps that format whatever a later release finds."""
    folder = RunFolder(config.run.dir)
    if folder.has_work():
        return config.with_format(folder.read_format())
    return with_new_format(config, weights, data.train, data.val)


def with_new_format(
    config: Config, weights: InitialWeights | None, split: Split, scored: Split | None = None
) -> Config:
    own = weights.encoder.spec.format if weights else ORDINARY
    format = format_for_run(own, split, config.data, scored)
    for name in ("mean", "std"):
        count = len(getattr(config.data, name))
        if count not in (1, own.channels, format.channels):
            raise UserError(
                f"data.{name} has {count} values, but the images give {format.channels} channels. "
                "Give one value for each channel, or one for all."
            )
    return config.with_format(format)


def bind_folder(
    inputs: RunInputs, weights: InitialWeights | None, given: ColoringTarget | None
) -> None:
    """Make the folder this run's. If it holds anything else, refuse and change nothing."""
    folder = inputs.folder
    if not folder.record.exists():
        for entry in folder.entries():
            if entry.exists():
                raise UserError(
                    f"{folder.path} already holds {entry.name}, but no dcfast run. "
                    f"Move that away, or {ELSEWHERE}."
                )
    elif changes := differences(inputs):
        raise UserError(
            _how_to_go_on(inputs.config, changes)
            or f"{folder.path} holds a different run: {'; '.join(changes.values())}. "
            f"Repeat what it began with to resume it, or {ELSEWHERE}."
        )
    elif folder.is_finished():
        return
    else:
        _require_checkpoints(folder)
        _require_target(inputs.config, given)

    record = _next_record(inputs)
    if not folder.record.exists():  # Without it, whatever a crash left would look foreign.
        write_json(folder.record, record)
    if weights and not (folder.has_pretrained() and folder.initial_encoder.exists()):
        weights.save(folder.initial_encoder)
    elif not weights:
        folder.initial_encoder.unlink(missing_ok=True)
    write_bytes(folder.config, to_toml(inputs.config, exclude=OF_ONE_COMMAND).encode())
    write_json(folder.record, record)
    # Format 1 noted none.
    folder.target_checkpoints.record_newest()
    folder.checkpoints.record_newest()


def bind_target(folder: RunFolder, target: ColoringTarget) -> None:
    if not folder.is_finished():
        folder.update_record({"target_digest": _target_digest(target)})


def differences(inputs: RunInputs) -> dict[str, str]:
    """Each change to something that the folder's stored work depends on, in words, by its key."""
    folder, wanted = inputs.folder, bound_settings(inputs.config)
    record = folder.read_record()
    if not folder.has_work():
        return {}
    has_pretrained, stored = folder.has_pretrained(), flatten(_stored_config(folder))
    changes = {
        key: f"{key} is {_shown(stored[key])} there and {_shown(value)} here"
        for key, value in wanted.items()
        # A key that only one of two methods reads is covered by their names.
        if (has_pretrained or decides(key, "target")) and stored.get(key, value) != value
    }
    changes |= _other_images(inputs, record, stored["data.root"], has_pretrained)
    if has_pretrained and record.get("weights_digest") != inputs.weights_digest:
        changes["model.weights"] = _other_weights(inputs.config, stored["model.weights"])
    if folder.target.exists():
        changes = _other_target(folder, record, stored) | changes
    return changes


def _stored_config(folder: RunFolder) -> Config:
    """From the record, since `config.toml` may be the very file that the user has edited."""
    record = folder.read_record()
    if record["format_version"] == 1:
        return folder.read_config()
    return build_config({}, record["settings"] | record["sources"] | {"run.dir": folder.path})


def _next_record(inputs: RunInputs) -> dict[str, Any]:
    folder, binding, settings = inputs.folder, inputs.binding(), flatten(inputs.config)
    kept = folder.read_record() if folder.record.exists() else {}
    is_other = any(kept.get(key) != binding[key] for key in binding)
    if not folder.has_pretrained() and (
        is_other or folder.read_format() != inputs.config.pixel_format
    ):
        # Whatever else is there, such as the untrained score, is of a run that never began.
        of_target = ["target_digest", folder.target_checkpoints.record_key]
        kept = {key: kept[key] for key in of_target if key in kept and folder.has_target_work()}
    if "target_digest" in kept and not folder.has_work():  # It was removed, to be built again.
        kept = {}
    sources = {key: settings[key] for key in ("data.root", "model.weights")}
    format = inputs.config.pixel_format
    found = {
        "began_in_format": folder.began_in_format(),
        "sources": sources,
        "pixel_format": format and format.as_record(),
    }
    return kept | stamp("run") | binding | found


def _other_images(
    inputs: RunInputs, record: dict[str, Any], root: str | None, has_pretrained: bool
) -> dict[str, str]:
    if record["format_version"] == 1:
        found = {"data_fingerprint": inputs.data.train.format_1_fingerprint}
    else:
        found = inputs.binding()
    if record["data_fingerprint"] != found["data_fingerprint"]:
        what = "training images"
    elif has_pretrained and record.get("scoring_fingerprint") != found.get("scoring_fingerprint"):
        what = "validation images or labels"
    else:
        return {}
    sources = "and data.unlabelled give" if inputs.config.data.unlabelled else "gives"
    now = f"data.root {sources}" if inputs.config.data.root else "the data set gives"
    change = f"{now} other {what} than {root or 'its data set'} did when it began"
    if inputs.folder.began_in_format() < 3:
        change += (
            " (an earlier release began it, and may have read these files by other rules: if they "
            "have not changed, finish it with that release)"
        )
    return {"data.root": change}


def _other_weights(config: Config, stored: str | None) -> str:
    if stored is None or config.model.weights is None:
        return f"model.weights is {_shown(stored)} there and {_shown(config.model.weights)} here"
    copy = RunFolder(config.run.dir).initial_encoder
    return f"model.weights holds other weights than it began with, which are kept in {copy}"


def _other_target(
    folder: RunFolder, record: dict[str, Any], stored: dict[str, Any]
) -> dict[str, str]:
    target = load_target(folder.target)
    if record.get("target_digest", _target_digest(target)) != _target_digest(target):
        return {"coloring.target": f"{folder.target.name} is not the target that it began with"}
    if record["format_version"] > 1 or not folder.target_metrics.exists():
        return {}
    # Format 1 has no digest and only an editable copy of its settings, but E names its own.
    return {
        key: f"{folder.target.name} was built with {key} {_shown(value)}, not {_shown(stored[key])}"
        for key, value in target.provenance.get("settings", {}).items()
        if stored.get(key, value) != value
    }


def _target_digest(target: ColoringTarget) -> str:
    # Of the stored numbers, since a product of factors rounds differently on each processor.
    parts = [part.cpu().numpy() for part in target.operands[:2] if part is not None]
    return digest(*parts, bool(target.provenance.get("withheld")))


def _require_checkpoints(folder: RunFolder) -> None:
    """Only a stage that never saved may begin again: it then repeats the few steps that it lost."""
    record = folder.read_record()
    # Format 1 does not say whether it saved.
    may_have_saved = record["format_version"] == 1 and folder.has_pretrained()
    saved = folder.checkpoints.recorded_step() or folder.encoder.exists() or folder.summary.exists()
    lost_pretraining = (saved or may_have_saved) and not folder.checkpoints.steps()
    was_building = folder.target_checkpoints.recorded_step() and "target_digest" not in record
    if lost_pretraining or (was_building and not folder.has_target_work()):
        raise UserError(
            f"{folder.path} has been trained, but has no checkpoint in {folder.checkpoint_folder} "
            "to resume from, and starting again would replace its work. Put the checkpoints back, "
            f"or {ELSEWHERE}."
        )


def _require_target(config: Config, given: ColoringTarget | None) -> None:
    folder = RunFolder(config.run.dir)
    if not config.coloring.weight or folder.target.exists() or not folder.has_pretrained():
        return
    if given is None:
        raise UserError(
            f"{folder.target} is missing, and a new one would change the run halfway. "
            "Put it back, or name a copy with --coloring.target."
        )
    if folder.read_record().get("target_digest") not in (None, _target_digest(given)):
        raise UserError(
            f"{folder.path} holds a different run: its target is not the one in coloring.target, "
            f"{config.coloring.target}. Name a copy of its own, or {ELSEWHERE}."
        )


def _how_to_go_on(config: Config, changes: Collection[str]) -> str | None:
    """The message for a run that has finished, and is asked for nothing but more epochs."""
    folder = RunFolder(config.run.dir)
    if set(changes) != {"train.epochs"} or not folder.is_finished():
        return None
    done = _stored_config(folder).train.epochs
    if config.train.epochs < done:
        return None
    names = (f"{folder.path.resolve()}-{number}" for number in count(2))
    flags = {
        "model.weights": folder.path,
        "train.epochs": config.train.epochs - done,
        "run.dir": next(name for name in names if not Path(name).exists()),
    }
    if config.coloring.weight and folder.target.exists():
        flags["coloring.target"] = folder.target
        if load_target(folder.target).provenance.get("withheld"):
            flags["target.require_signal"] = "always"
    # What this command changed besides, such as where the images are now.
    stored = flatten(folder.read_config())
    others = {key: value for key, value in flatten(config).items() if value != stored[key]}
    others.pop("run.stop_after_steps", None)
    words = ["dcfast", "train", "--cfg", str(folder.config)]
    for key, value in (others | flags).items():
        if holds_paths(key):  # An empty value takes a path back.
            paths = value if isinstance(value, list) else [value or ""]
            words += [f"--{key}", *map(str, paths or [""])]
        elif value is not None:
            words += [f"--{key}", str(value)]
    return (
        f"{folder.path} has finished: train.epochs is {done} there and {config.train.epochs} here, "
        "and its learning rate has already fallen to the end of its schedule. To go on, start a "
        f"new run from its encoder: {shlex.join(words)}"
    )


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)
