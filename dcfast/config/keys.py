"""Settings addressed by dotted key, such as `train.epochs`, and what each one affects."""

from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from dcfast.config.schema import Config
from dcfast.errors import UserError, nearest
from dcfast.methods import METHOD_SETTINGS
from dcfast.settings import Effects

SECTIONS: dict[str, list[Any]] = {
    name: list(METHOD_SETTINGS.values()) if name == "method" else [field.annotation]
    for name, field in Config.model_fields.items()
}
"""The classes that each section can be."""
FIELDS: dict[str, FieldInfo] = {
    f"{section}.{name}": field
    for section, models in SECTIONS.items()
    for model in models
    for name, field in model.model_fields.items()
}

SET_BY_WEIGHTS = ("model.backbone", "model.stem", "data.mean", "data.std")
"""What `model.weights` implies."""


def require_known(key: str) -> None:
    if key not in FIELDS:
        name = key.rpartition(".")[2]
        # The right name in the wrong section is a likelier slip than a near spelling.
        likely = [known for known in FIELDS if known.endswith(f".{name}")] or [nearest(key, FIELDS)]
        guesses = " or ".join(f"'{known}'" for known in likely)
        raise UserError(f"There is no setting '{key}'. Did you mean {guesses}?")


@cache
def effects(key: str) -> Effects:
    section = key.partition(".")[0]
    own = next((note for note in FIELDS[key].metadata if isinstance(note, Effects)), Effects())
    # Each method has defaults of its own.
    derived = own.derived or (section == "method" and key != "method.name")
    return replace(own, read_by=own.read_by or SECTIONS[section][0].read_by, derived=derived)


def decides(key: str, stage: str) -> bool:
    """Whether a change to the setting changes what `stage` gives."""
    return stage in effects(key).read_by and not effects(key).resumable


def derived_settings(config: Config) -> dict[str, Any]:
    """The values that were not given, and follow from other settings."""
    given = flatten(config, only_given=True)
    return {k: v for k, v in flatten(config).items() if effects(k).derived and k not in given}


def holds_paths(key: str) -> bool:
    """Whether the setting is a path, or a list of them."""
    return "'format': 'path'" in str(_json_schema(key))


def is_list(key: str) -> bool:
    return _json_schema(key).get("type") == "array"


@cache
def _json_schema(key: str) -> dict[str, Any]:
    return TypeAdapter(FIELDS[key].rebuild_annotation()).json_schema()


def bound_settings(config: Config) -> dict[str, Any]:
    """The settings that may not change when a run resumes."""
    return {key: value for key, value in flatten(config).items() if not effects(key).resumable}


def flatten(config: Config, *, only_given: bool = False) -> dict[str, Any]:
    """Every setting by its dotted key, as JSON would hold it."""
    return {
        f"{section}.{name}": values[name]
        for section, values in config.model_dump(mode="json", exclude_unset=only_given).items()
        for name in sorted(values, key=lambda name: name != "name")
    }
