"""Reading any trainer's checkpoint without running anything that it holds."""

import json
import pickle
import warnings
import zipfile
from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor
from torch._weights_only_unpickler import get_globals_in_pkl

from dcfast.errors import UserError

# What torch itself puts into the names of a module that it wraps, at any depth.
WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
DEEPEST_NESTING = 16
# Before it wrote archives, torch wrote three pickles about the format, and then the contents.
PICKLES_IN_OLD_FORMAT = 4
SAVE_ONE = (
    "Save a state dict with safetensors.torch.save_file(model.state_dict(), 'weights.safetensors')."
)


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]
    """By their whole paths through the file's dicts, such as `teacher.backbone.cls_token`."""
    notes: list[Mapping[Any, Any]]
    """Each of those dicts, and each object's attributes. A trainer's settings are among them."""


def read_checkpoint(path: Path) -> Checkpoint:
    if path.name.endswith(".index.json"):
        shards = [read_checkpoint(path.with_name(name)) for name in shard_names(path)]
        return Checkpoint({k: v for shard in shards for k, v in shard.tensors.items()}, [])
    with path.open("rb") as file:
        try:
            checkpoint = _flattened(_contents(file))
        except OSError as error:
            if error.filename:
                raise
            raise UserError(f"{path} is damaged.") from None
        except Exception:  # A damaged pickle can fail in any way.
            raise UserError(f"{path} is damaged, or holds more than tensors. {SAVE_ONE}") from None
    if not checkpoint.tensors:
        raise UserError(
            f"{path} holds no state dict, which is a dict of tensors by name. If it holds more "
            f"than tensors, such as a whole model, dcfast does not run that. {SAVE_ONE}"
        )
    return checkpoint


def shard_names(index: Path) -> list[str]:
    """The files beside `index` that a large model is cut into."""
    try:
        names = json.loads(index.read_bytes())["weight_map"].values()
        return sorted({Path(name).name for name in names if not name.endswith(".json")})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UserError(f"{index} is damaged.") from None


def _contents(file: BinaryIO) -> Any:
    start = file.read(9)
    file.seek(0)
    if start[8:] == b"{":  # A safetensors header follows its length.
        return safetensors.torch.load(file.read())
    names = _names_of_classes(file, is_archive=start.startswith(b"PK"))
    try:
        return _unpickled(file, {n: _Inert if n.startswith("numpy") else _Table for n in names})
    except (pickle.UnpicklingError, TypeError, ValueError):
        return _unpickled(file, dict.fromkeys(names, _Inert))


def _names_of_classes(file: BinaryIO, *, is_archive: bool) -> set[str]:
    if not is_archive:
        return {name for _ in range(PICKLES_IN_OLD_FORMAT) for name in get_globals_in_pkl(file)}
    with zipfile.ZipFile(file) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as contents:
            return get_globals_in_pkl(contents)


def _unpickled(file: BinaryIO, stand_ins: Mapping[str, type]) -> Any:
    """torch builds tensors and plain containers. Any other class is replaced, never imported."""
    file.seek(0)
    allowed: list[Any] = [(stand_in, name) for name, stand_in in stand_ins.items()]
    # The program's own allowances would let their classes run.
    own = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    finally:
        torch.serialization.add_safe_globals(own)


class _Inert:
    """Stands in for any class or function, and keeps only an object's attributes."""

    def __new__(cls, *arguments: object) -> Any:
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _Table:
    """Many classes of settings are dicts, and torch fills only the dicts that it knows."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _flattened(contents: Any) -> Checkpoint:
    checkpoint, seen = Checkpoint({}, []), set()
    waiting: deque[tuple[tuple[str, ...], Any]] = deque([((), contents)])
    while waiting:
        steps, value = waiting.popleft()
        if isinstance(value, Tensor) and steps and "" not in steps:
            name = ".".join(steps)
            for wrapper in WRAPPERS:
                name = name.replace(wrapper, "")
            checkpoint.tensors[name] = value.detach()
        elif isinstance(value, dict | _Inert) and id(value) not in seen:
            seen.add(id(value))
            if len(steps) < DEEPEST_NESTING:
                waiting += [((*steps, key), item) for key, item in _entries(value)]
            if isinstance(value, dict):
                checkpoint.notes.append(value)
    return checkpoint


def _entries(value: Any) -> list[tuple[str, Any]]:
    """An object's attributes go under no name. They are notes, and never weights."""
    items = value.items() if isinstance(value, dict) else ()
    entries = [(str(key), item) for key, item in items if isinstance(key, str | int)]
    return [*entries, ("", getattr(value, "__dict__", None))]
