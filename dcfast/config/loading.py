"""From a recipe and `--section.key VALUE` flags to checked settings, and back to TOML."""

import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import TypeAdapter, ValidationError

from dcfast.config.keys import (
    FIELDS,
    SECTIONS,
    SET_BY_WEIGHTS,
    depends_on_method,
    derived_settings,
    field_of,
    flatten,
    holds_paths,
    is_list,
    require_known,
)
from dcfast.config.recipes import find_class_list, find_recipe
from dcfast.config.schema import Config
from dcfast.errors import DamagedFile, UserError, nearest
from dcfast.flags import SEVERAL_ROOTS, group_flags, refuse_repeated_flags
from dcfast.methods import DEFAULT_METHOD
from dcfast.settings import path_as_text

MAX_RECIPE_BYTES = 1 << 20
DERIVED_NOTE = "# These values above were not given. Unless edited, they follow the other settings."
RECIPE_NOTE = (
    "# A setting that is commented out follows from the others. Give it to fix its value.\n"
)
METHOD_NOTE = "# These apply only while method.name selects this method.\n"

Tables = dict[str, dict[str, Any]]


class FlagText(str):
    """A value for one of the method's keys, which gets its type once the method is known."""


NO_VALUE = FlagText("true")


def load_config(recipe: str, flags: Sequence[str] = ()) -> Config:
    """The settings of `recipe`, a file or a bundled name, with command-line `flags` on top."""
    return build_config(read_recipe(find_recipe(recipe)), parse_flags(flags))


def read_recipe(path: Path) -> Tables:
    """A recipe's tables, with a run folder that is named after it unless it names one."""
    tables = read_toml(path)
    tables.setdefault("run", {}).setdefault("dir", f"runs/{path.stem}")
    return tables


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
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
    except RecursionError:
        raise UserError(f"{path} nests its values too deeply to be a file of settings.") from None


def read_toml(path: Path) -> Tables:
    """A recipe's tables, whose keys are all known."""
    tables = parse_toml(path)
    derived = tables.pop("derived", {})
    for section, values in [*tables.items(), ("derived", derived)]:
        if section in (*SECTIONS, "derived") and not isinstance(values, dict):
            raise UserError(f"{path}: '{section}' must be a [{section}] section, not a value.")
    for section, values in tables.items():
        for key in dotted({section: values}):
            method, setting = _split_method_key(key)
            require_known(setting, method)
        if section not in SECTIONS:
            raise UserError(
                f"{path}: there is no section '{section}'. "
                f"Did you mean '{nearest(section, SECTIONS)}'?"
            )
    for key, value in derived.items():  # Unless it was edited, it is worked out again.
        section, _, name = key.partition(".")
        if tables.get(section, {}).get(name) == value:
            del tables[section][name]
    return tables


def dotted(table: Mapping[str, Any]) -> dict[str, Any]:
    """TOML nests `a.b = 1`, and leaves `"a.b" = 1` as it is. Both mean the same here."""
    settings: dict[str, Any] = {}
    for name, value in table.items():
        for inner, item in (dotted(value) if isinstance(value, dict) else {"": value}).items():
            if (key := f"{name}.{inner}".rstrip(".")) in settings:
                raise UserError(f"{key} is set twice in one table. Set it once.")
            settings[key] = item
    return settings


def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
    """Typed values by dotted key, from `--key VALUE` and `--key=VALUE`. A switch needs no value."""
    refuse_repeated_flags(flags)
    overrides: dict[str, Any] = {}
    for key, texts in group_flags(flags):
        if not key:
            raise _not_a_flag(texts[0])
        require_known(key)
        if texts and _takes_several_paths(key):
            overrides[key] = [*overrides.get(key, ()), *chain.from_iterable(map(_paths_in, texts))]
        elif len(texts) > 1:
            raise _not_a_flag(texts[1], key)
        else:
            overrides[key] = _typed(key, texts[0] if texts else NO_VALUE)
    return overrides


def typed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Values by dotted key, from Python's own values or from text as a flag would give it."""
    typed = {}
    for key, value in dotted(settings).items():
        require_known(key)
        if _takes_several_paths(key) and isinstance(value, str | os.PathLike):
            value = _paths_in(os.fspath(value))
        elif isinstance(value, str):
            value = _typed(key, value)
        typed[key] = value.tolist() if hasattr(value, "tolist") else value
    return typed


def build_config(tables: Tables, overrides: Mapping[str, Any]) -> Config:
    given = _for_chosen_method(dotted(tables), overrides)
    if overrides.get("model.weights"):
        given = {key: value for key, value in given.items() if key not in SET_BY_WEIGHTS}
    if "target.epochs" in overrides:  # A length that is asked for is not then made longer.
        given["target.min_steps"] = 0
    optimizer = given.get("optimizer.name", FIELDS["optimizer.name"].default)
    if overrides.get("optimizer.name", optimizer) != optimizer:
        # One optimiser's learning rate would be a trap for another.
        given = {key: value for key, value in given.items() if not key.startswith("optimizer.")}
    given = _with_implied_fit(given) | _with_implied_fit(overrides)
    if isinstance(given.get("data.classes"), str):
        given["data.classes"] = find_class_list(given["data.classes"])
    merged: Tables = {section: {} for section in SECTIONS}
    method = given["method.name"]
    if not isinstance(method, str):
        raise UserError(f"method.name cannot be {method!r}. It takes one name.")
    for key, value in given.items():
        require_known(key, method)
        section, name = key.split(".")
        merged[section][name] = _typed(key, value, method) if isinstance(value, FlagText) else value
    try:
        # Strict JSON takes a list for a pair and text for a path, but not "10" for a number.
        return Config.model_validate_json(json.dumps(_as_text(merged), default=str), strict=True)
    except ValidationError as error:
        raise _explain(error) from None


def changed(config: Config, values: Mapping[str, Any]) -> Config:
    given = config.model_dump(mode="json", exclude_unset=True)
    return build_config(given, values).with_format(config.pixel_format)


def to_toml(config: Config, *, exclude: Mapping[str, set[str]] | None = None) -> str:
    """The record of a run: every setting, and which of them were derived."""
    text = tomli_w.dumps(config.model_dump(mode="json", exclude_none=True, exclude=exclude))
    derived = {key: value for key, value in derived_settings(config).items() if value is not None}
    return f"{text}\n{DERIVED_NOTE}\n{tomli_w.dumps({'derived': derived})}"


def to_recipe(config: Config) -> str:
    """A recipe to edit. Derived values are comments, and the method's own have their own table."""
    # The run folder follows from the name of the recipe's file.
    derived, own = {*derived_settings(config), "run.dir"}, f"method.{config.method.name}"
    lines: dict[str, list[str]] = {}
    for key, value in flatten(config).items():
        if value is None:
            continue
        table, name = key.split(".")
        if _belongs_to_method(key, value):
            table, name = own, key.removeprefix("method.")
        # These values are written alike in JSON, which keeps a pair on one line.
        line = f"{name} = {json.dumps(value, ensure_ascii=False)}\n"
        lines.setdefault(table, []).append(f"# {line}" if key in derived else line)
    lines[own].insert(0, METHOD_NOTE)
    return RECIPE_NOTE + "".join(f"\n[{table}]\n{''.join(rows)}" for table, rows in lines.items())


def _with_implied_fit(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Whoever asks for a share of the centre is asking for a crop."""
    asks_for_crop = settings.get("data.eval_crop", 1) != 1
    return {"data.fit": "crop", **settings} if asks_for_crop else dict(settings)


def _not_a_flag(word: str, after: str = "") -> UserError:
    advice = SEVERAL_ROOTS if after == "data.root" else " Write settings as --section.key VALUE."
    return UserError(f"'{word}' is not a flag.{advice}")


def _takes_several_paths(key: str) -> bool:
    return not depends_on_method(key) and holds_paths(key) and is_list(key)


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


def _for_chosen_method(given: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's settings, less those for other methods. One's head or λ is a trap for another."""
    written = given.get("method.name", DEFAULT_METHOD.name)
    chosen = overrides.get("method.name", written)
    own, shared = {}, {}
    for full_key, value in given.items():
        method, key = _split_method_key(full_key)
        if method == chosen:
            own[key] = value
        elif method is None and (chosen == written or not _belongs_to_method(key, value)):
            shared[key] = value
    return own | shared | {"method.name": chosen}


def _split_method_key(key: str) -> tuple[str | None, str]:
    """The method whose `[method.NAME]` table holds `key`, if any, and the setting that it means."""
    section, *rest = key.split(".")
    if section != "method" or len(rest) < 2:
        return None, key
    return rest[0], ".".join(rest[1:] if len(rest) > 2 else [section, rest[1]])


def _belongs_to_method(key: str, value: Any) -> bool:
    if key == "coloring.weight":  # Coloring that is off stays off.
        return bool(value)
    return key == "optimizer.loss_scale" or depends_on_method(key)


def _typed(key: str, text: str, method: str | None = None) -> Any:
    if depends_on_method(key) and method is None:
        return text if isinstance(text, FlagText) else FlagText(text)
    annotation: Any = field_of(key, method).annotation
    if text is NO_VALUE and annotation not in (bool, bool | None):
        raise UserError(f"--{key} needs a value.")
    text, takes_list = str(text), is_list(key, method)
    if not text and takes_list:
        return []
    if takes_list and depends_on_method(key) and holds_paths(key, method):  # Or models' names.
        return [text] if os.path.exists(text) else text.split(",")  # noqa: PTH110
    # A path stays as it was typed, since a list of classes may be a bundled one.
    if not text or holds_paths(key, method) or key == "method.name":
        return _paths_in(text) if takes_list else text
    items = re.sub(r"[][()]", "", text).split(",")
    if key == "data.image_size":  # Whatever is no number is left for the schema to refuse.
        numbers = [int(item) if re.fullmatch(r" *\d{1,9} *", item) else item for item in items]
        return numbers if len(numbers) > 1 else numbers[0]
    adapter = TypeAdapter(annotation)
    try:
        value = adapter.validate_python(items if takes_list else text)
    except ValidationError as error:
        raise UserError(f"{key} cannot be '{text}'. {error.errors()[0]['msg']}.") from None
    return adapter.dump_python(value, mode="json")


def _explain(error: ValidationError) -> UserError:
    fault = error.errors()[0]
    place = [str(part) for part in fault["loc"]]
    key = ".".join(place[:2])
    reason = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing" and len(place) == 2:
        return UserError(f"{key} is not set. Give it in the recipe, or as --{key} VALUE.")
    if len(place) < 2:
        return UserError(f"In [{key}], {reason}." if key else f"{reason}.")
    return UserError(f"{key} cannot be {fault['input']!r}. {reason[0].upper()}{reason[1:]}.")
