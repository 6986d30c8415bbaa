"""Settings addressed by dotted key, such as `train.epochs`."""

from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from dcfast.config.schema import Config
from dcfast.errors import UserError, nearest

SECTIONS: dict[str, Any] = {name: field.annotation for name, field in Config.model_fields.items()}
FIELDS: dict[str, FieldInfo] = {
    f"{section}.{name}": field
    for section, model in SECTIONS.items()
    for name, field in model.model_fields.items()
}

SET_BY_WEIGHTS = ("model.backbone", "model.stem", "data.mean", "data.std")
"""What `model.weights` implies."""

_TARGET_SECTIONS = ("data.", "views.", "model.", "target.")
_TARGET_KEYS = {
    "run.seed",
    "train.batch_size",
    "train.micro_batch_size",
    "coloring.tap",
    "coloring.width",
    "coloring.correlation",
}


def require_known(key: str) -> None:
    if key not in FIELDS:
        name = key.rpartition(".")[2]
        # The right name in the wrong section is a likelier slip than a near spelling.
        likely = [known for known in FIELDS if known.endswith(f".{name}")] or [nearest(key, FIELDS)]
        guesses = " or ".join(f"'{known}'" for known in likely)
        raise UserError(f"There is no setting '{key}'. Did you mean {guesses}?")


def is_free(key: str) -> bool:
    """Whether the setting may change when a run resumes."""
    return FIELDS[key].json_schema_extra == {"free": True}


def holds_paths(key: str) -> bool:
    """Whether the setting is a path, or a list of them."""
    return "'format': 'path'" in str(_json_schema(key))


def is_list(key: str) -> bool:
    return _json_schema(key).get("type") == "array"


@cache
def _json_schema(key: str) -> dict[str, Any]:
    return TypeAdapter(FIELDS[key].rebuild_annotation()).json_schema()


def shapes_target(key: str) -> bool:
    """Whether the setting has a part in the target that a run builds."""
    read = key in _TARGET_KEYS or key.startswith(_TARGET_SECTIONS)
    return read and not is_free(key) and key != "views.local_crop_scale"


def bound_settings(config: Config) -> dict[str, Any]:
    """The settings that may not change when a run resumes."""
    return {key: value for key, value in flatten(config).items() if not is_free(key)}


def flatten(config: Config) -> dict[str, Any]:
    """Every setting by its dotted key, as JSON would hold it."""
    return {
        f"{section}.{name}": value
        for section, values in config.model_dump(mode="json").items()
        for name, value in values.items()
    }
