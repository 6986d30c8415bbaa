"""From a recipe and `--section.key VALUE` flags to checked settings, and back to TOML."""

import json
import os
import tomllib
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import TypeAdapter, ValidationError

from dcfast.config.format_1 import IMPLIED_SETTINGS
from dcfast.config.keys import FIELDS, SECTIONS, SET_BY_WEIGHTS, holds_paths, is_list, require_known
from dcfast.config.methods import COLORING_WEIGHTS, METHOD_DEFAULTS
from dcfast.config.recipes import find_class_list, find_recipe
from dcfast.config.schema import Config
from dcfast.config.section import path_as_text
from dcfast.errors import DamagedFile, UserError, nearest

MAX_RECIPE_BYTES = 1 << 20
REPEATABLE_FLAGS = ("data.unlabelled", "unlabelled")
SEVERAL_ROOTS = " To pre-train on more images as well, name them with --data.unlabelled."

Tables = dict[str, dict[str, Any]]


def load_config(recipe: str, flags: Sequence[str] = ()) -> Config:
    """The settings of `recipe`, a file or a bundled name, with command-line `flags` on top."""
    return build_config(read_recipe(find_recipe(recipe)), parse_flags(flags))


def read_recipe(path: Path) -> Tables:
    """A recipe's tables, with a run folder. For a run's `config.toml`, that is where it lies."""
    tables = read_toml(path)
    run = tables.setdefault("run", {})
    real = path.resolve()
    record = real.with_name("run.json")
    if real.name != "config.toml" or not record.is_file():
        run.setdefault("dir", f"runs/{path.stem}")
        return tables
    if read_json(record).get("format_version") == 1:
        # That format stored the folder's first location, and the flag that stopped the run.
        for name in ("dir", "stop_after_steps"):
            run.pop(name, None)
        for key, value in IMPLIED_SETTINGS.items():
            section, name = key.split(".")
            tables.setdefault(section, {}).setdefault(name, value)
    run.setdefault("dir", str(real.parent))
    return tables


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DamagedFile(f"{path} is damaged ({error}).") from None


def parse_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is larger than 1 MiB, the limit for a file of settings.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None


def read_toml(path: Path) -> Tables:
    """A recipe's tables, whose keys are all known."""
    tables = parse_toml(path)
    for section, values in tables.items():
        if section in SECTIONS and not isinstance(values, dict):
            raise UserError(f"{path}: '{section}' must be a [{section}] section, not a value.")
        keys = [f"{section}.{name}" for name in values] if isinstance(values, dict) else [section]
        for key in keys:
            require_known(key)
        if section not in SECTIONS:
            raise UserError(
                f"{path}: there is no section '{section}'. "
                f"Did you mean '{nearest(section, SECTIONS)}'?"
            )
    return tables


def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
    """Typed values by dotted key, from `--key VALUE` and `--key=VALUE`. A switch needs no value."""
    refuse_repeated_flags(flags)
    overrides: dict[str, Any] = {}
    for key, texts in _group_flags(flags):
        if not key:
            raise _not_a_flag(texts[0])
        require_known(key)
        if not texts and FIELDS[key].annotation not in (bool, bool | None):
            raise UserError(f"--{key} needs a value.")
        if holds_paths(key) and is_list(key):
            overrides[key] = [*overrides.get(key, ()), *chain.from_iterable(map(_paths_in, texts))]
        elif len(texts) > 1:
            raise _not_a_flag(texts[1], key)
        else:
            overrides[key] = _typed(key, texts[0] if texts else "true")
    return overrides


def refuse_repeated_flags(words: Sequence[str]) -> None:
    """A parser would keep the last value, and drop the others in silence."""
    seen: dict[str, list[str]] = {}
    for key, texts in _group_flags(words):
        if seen.setdefault(key, texts[:1]) != texts[:1] and key not in REPEATABLE_FLAGS:
            first, second = ("".join(value) for value in (seen[key], texts[:1]))
            raise UserError(
                f"--{key} is given twice, as '{first}' and as '{second}'. Give it once."
                f"{SEVERAL_ROOTS if key == 'data.root' else ''}"
            )


def build_config(tables: Tables, overrides: Mapping[str, Any]) -> Config:
    merged = {section: dict(tables.get(section, {})) for section in SECTIONS}
    _forget_what_is_switched(merged, overrides)
    for key, value in overrides.items():
        section, name = key.split(".")
        merged[section][name] = value
    _bring_method_defaults(merged)
    if isinstance(merged["data"].get("classes"), str):
        merged["data"]["classes"] = find_class_list(merged["data"]["classes"])
    try:
        # Strict JSON takes a list for a pair and text for a path, but not "10" for a number.
        config = Config.model_validate_json(json.dumps(_as_text(merged), default=str), strict=True)
    except ValidationError as error:
        raise _explain(error) from None
    if "loss_scale" in merged["optimizer"] or config.optimizer.name == "adamw":
        return config
    # Copied and not built again, so that each section still knows which keys were given.
    optimizer = config.optimizer.model_copy(update={"loss_scale": config.method.loss_scale})
    return config.model_copy(update={"optimizer": optimizer})


def changed(config: Config, values: Mapping[str, Any]) -> Config:
    return build_config(config.model_dump(mode="json"), values)


def to_toml(config: Config, *, exclude: Mapping[str, set[str]] | None = None) -> str:
    return tomli_w.dumps(config.model_dump(mode="json", exclude_none=True, exclude=exclude))


def _group_flags(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag's name with the words that follow it. Words before the first have no name."""
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--") and word[2:3] not in ("", "="):
            key, equals, text = word[2:].partition("=")
            groups.append((key, [text] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            groups.append(("", [word]))
    return groups


def _not_a_flag(word: str, after: str = "") -> UserError:
    advice = SEVERAL_ROOTS if after == "data.root" else " Write settings as --section.key VALUE."
    return UserError(f"'{word}' is not a flag.{advice}")


def _paths_in(text: str) -> list[str]:
    """Other lists are written with commas, but a path that holds one must stay whole."""

    def exists(path: str) -> bool:
        return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111

    parts = text.split(",")
    if not exists(text) and all(map(exists, parts)):
        return parts
    return [text] if text else []


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_text(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    return path_as_text(value) if isinstance(value, str | Path) else value


def _forget_what_is_switched(merged: Tables, overrides: Mapping[str, Any]) -> None:
    """One optimiser's rate, one method's head or one encoder's stem would be a trap for another."""

    def is_switched(section: str) -> bool:
        current = merged[section].get("name", FIELDS[f"{section}.name"].default)
        return bool(overrides.get(f"{section}.name", current) != current)

    if overrides.get("model.weights"):
        for key in SET_BY_WEIGHTS:
            section, name = key.split(".")
            merged[section].pop(name, None)
    if "target.epochs" in overrides:  # A length that is asked for is not then made longer.
        merged["target"]["min_steps"] = 0
    if is_switched("optimizer"):
        merged["optimizer"] = {}
    if is_switched("method"):
        merged["method"] = {}
        merged["optimizer"].pop("loss_scale", None)
        if merged["coloring"].get("weight"):
            del merged["coloring"]["weight"]


def _bring_method_defaults(merged: Tables) -> None:
    """Those that depend on two sections, which neither section can fill in by itself."""
    name, batch = str(merged["method"].get("name")), merged["train"].get("batch_size")
    if name in COLORING_WEIGHTS:
        merged["coloring"].setdefault("weight", COLORING_WEIGHTS[name])
    if name == "wmse" and isinstance(batch, int):
        # A small batch cannot be whitened at the published width.
        widest = METHOD_DEFAULTS[name]["width"]
        merged["method"].setdefault("width", max(2, min(widest, batch // 2)))


def _typed(key: str, text: str) -> Any:
    # A path stays as it was typed, since a list of classes may be a bundled one.
    if not text or holds_paths(key):
        return text
    annotation: Any = FIELDS[key].annotation
    adapter = TypeAdapter(annotation)
    try:
        value = adapter.validate_python(text.strip("[]()").split(",") if is_list(key) else text)
    except ValidationError as error:
        raise UserError(f"{key} cannot be '{text}'. {error.errors()[0]['msg']}.") from None
    return adapter.dump_python(value, mode="json")


def _explain(error: ValidationError) -> UserError:
    fault = error.errors()[0]
    key = ".".join(str(part) for part in fault["loc"][:2])
    reason = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing" and len(fault["loc"]) == 2:
        return UserError(f"{key} is not set. Give it in the recipe, or as --{key} VALUE.")
    if key not in FIELDS:
        return UserError(f"In [{key}], {reason}." if key else f"{reason}.")
    return UserError(f"{key} cannot be {fault['input']!r}. {reason[0].upper()}{reason[1:]}.")
