"""From a recipe and `--section.key VALUE` flags to checked settings, and back to TOML."""

import json
import tomllib
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import TypeAdapter, ValidationError

from dcfast.config.keys import FIELDS, SECTIONS, require_known
from dcfast.config.methods import COLORING_WEIGHTS, METHOD_DEFAULTS
from dcfast.config.recipes import find_class_list, find_recipe
from dcfast.config.schema import Config
from dcfast.errors import UserError, nearest

MAX_RECIPE_BYTES = 1 << 20

Tables = dict[str, dict[str, Any]]


def load_config(recipe: str, flags: Sequence[str] = ()) -> Config:
    """The settings of `recipe`, a file or a bundled name, with command-line `flags` on top."""
    path = find_recipe(recipe)
    tables = read_toml(path)
    tables.setdefault("run", {}).setdefault("dir", f"runs/{path.stem}")
    return build_config(tables, parse_flags(flags))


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
    overrides = {}
    words = deque(flags)
    while words:
        word = words.popleft()
        if not word.startswith("--"):
            raise UserError(f"'{word}' is not a flag. Write settings as --section.key VALUE.")
        key, equals, text = word[2:].partition("=")
        require_known(key)
        if not equals and words and not words[0].startswith("--"):
            text = words.popleft()
        elif not equals and FIELDS[key].annotation in (bool, bool | None):
            text = "true"
        elif not equals:
            raise UserError(f"--{key} needs a value.")
        overrides[key] = _typed(key, text)
    return overrides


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
        config = Config.model_validate_json(json.dumps(merged, default=str), strict=True)
    except ValidationError as error:
        raise _explain(error) from None
    if "loss_scale" in merged["optimizer"] or config.optimizer.name == "adamw":
        return config
    return changed(config, {"optimizer.loss_scale": config.method.loss_scale})


def changed(config: Config, values: Mapping[str, Any]) -> Config:
    return build_config(config.model_dump(mode="json"), values)


def to_toml(config: Config) -> str:
    return tomli_w.dumps(config.model_dump(mode="json", exclude_none=True))


def _forget_what_is_switched(merged: Tables, overrides: Mapping[str, Any]) -> None:
    """One optimiser's rate, or one method's head and λ, would be a trap for another."""

    def is_switched(section: str) -> bool:
        current = merged[section].get("name", FIELDS[f"{section}.name"].default)
        return bool(overrides.get(f"{section}.name", current) != current)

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
    # No text means no path, and a list of classes may be a bundled one, which is no path yet.
    if not text or key == "data.classes":
        return text
    annotation: Any = FIELDS[key].annotation
    adapter = TypeAdapter(annotation)
    is_list = adapter.json_schema().get("type") == "array"
    try:
        value = adapter.validate_python(text.strip("[]()").split(",") if is_list else text)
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
