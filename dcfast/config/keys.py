"""Settings addressed by dotted key, such as `train.epochs`, and what each one affects."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from dcfast.config.schema import Config
from dcfast.errors import UserError, nearest
from dcfast.methods import METHODS
from dcfast.settings import PRETRAIN, Effects

SECTIONS: dict[str, list[Any]] = {
    name: list(METHODS.built_in.values()) if name == "method" else [field.annotation]
    for name, field in Config.model_fields.items()
}
"""The classes that each section can be, in dcfast itself."""
FIELDS: dict[str, FieldInfo] = {
    f"{section}.{name}": field
    for section, models in SECTIONS.items()
    for model in models
    for name, field in model.model_fields.items()
}
"""dcfast's own settings. What a key under `method.` takes is for the chosen method to say."""

SET_BY_WEIGHTS = ("model.backbone", "model.stem", "data.mean", "data.std")
"""What `model.weights` implies."""


def depends_on_method(key: str) -> bool:
    """Two methods may give one such key different types, and any may have keys of its own."""
    return key.startswith("method.") and key != "method.name"


def require_known(key: str, method: str | None = None) -> None:
    """Until the method is known, any key that could be a method's own passes."""
    if not depends_on_method(key) or key.count(".") > 1:
        if key not in FIELDS:
            raise _unknown(key, FIELDS)
        return
    name = key.removeprefix("method.")
    if method is None or name in METHODS.settings(method).model_fields:
        return
    readers = [other for other in METHODS if name in METHODS.settings(other).model_fields]
    if readers:
        is_of_teacher = name == "teacher" and method not in METHODS.built_in
        advice = " To give it one, subclass dcfast.TeacherSettings." if is_of_teacher else ""
        raise UserError(
            f"In [method], {name} is a setting of {' and '.join(readers)}, "
            f"but the method is {method}.{advice}"
        )
    others = [known for known in FIELDS if not depends_on_method(known)]
    own = [f"method.{known}" for known in METHODS.settings(method).model_fields]
    raise _unknown(key, [*others, *own])


def _unknown(key: str, known: Collection[str]) -> UserError:
    name = key.rpartition(".")[2]
    # The right name in the wrong section is a likelier slip than a near spelling.
    likely = [other for other in known if other.endswith(f".{name}")] or [nearest(key, known)]
    guesses = " or ".join(f"'{other}'" for other in likely)
    return UserError(f"There is no setting '{key}'. Did you mean {guesses}?")


def field_of(key: str, method: str | None = None) -> FieldInfo:
    if method is None or not depends_on_method(key):
        return FIELDS[key]
    return METHODS.settings(method).model_fields[key.removeprefix("method.")]


@cache
def effects(key: str) -> Effects:
    if depends_on_method(key):
        return Effects(PRETRAIN, derived=True)  # Each method has defaults of its own.
    own = next((note for note in FIELDS[key].metadata if isinstance(note, Effects)), Effects())
    return replace(own, read_by=own.read_by or SECTIONS[key.partition(".")[0]][0].read_by)


def decides(key: str, stage: str) -> bool:
    """Whether a change to the setting changes what `stage` gives."""
    return stage in effects(key).read_by and not effects(key).resumable


def derived_settings(config: Config) -> dict[str, Any]:
    """The values that were not given, and follow from other settings."""
    given = flatten(config, only_given=True)
    return {k: v for k, v in flatten(config).items() if effects(k).derived and k not in given}


def holds_paths(key: str, method: str | None = None) -> bool:
    """Whether the setting is a path, or a list of them."""
    return "'format': 'path'" in str(_json_schema(field_of(key, method)))


def is_list(key: str, method: str | None = None) -> bool:
    schema = _json_schema(field_of(key, method))
    kinds = {choice.get("type") for choice in schema.get("anyOf", [schema])}
    return kinds - {"null"} == {"array"}


@cache
def _json_schema(field: FieldInfo) -> dict[str, Any]:
    return TypeAdapter(field.rebuild_annotation()).json_schema()


def bound_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the settings, by dotted key, that may not change when a run resumes."""
    return {key: value for key, value in settings.items() if not effects(key).resumable}


def flatten(config: Config, *, only_given: bool = False) -> dict[str, Any]:
    """Every setting by its dotted key, as JSON would hold it."""
    return {
        f"{section}.{name}": values[name]
        for section, values in config.model_dump(mode="json", exclude_unset=only_given).items()
        for name in sorted(values, key=lambda name: name != "name")
    }
