"""Settings addressed by dotted key, such as `train.epochs`."""

from typing import Any

from pydantic.fields import FieldInfo

from dcfast.config.schema import Config
from dcfast.errors import UserError, nearest

SECTIONS: dict[str, Any] = {name: field.annotation for name, field in Config.model_fields.items()}
FIELDS: dict[str, FieldInfo] = {
    f"{section}.{name}": field
    for section, model in SECTIONS.items()
    for name, field in model.model_fields.items()
}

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


def shapes_target(key: str) -> bool:
    """Whether the setting has a part in the target that a run builds."""
    read = key in _TARGET_KEYS or key.startswith(_TARGET_SECTIONS)
    return read and not is_free(key) and key != "views.local_crop_scale"


def flatten(config: Config) -> dict[str, Any]:
    """Every setting by its dotted key, as JSON would hold it."""
    return {
        f"{section}.{name}": value
        for section, values in config.model_dump(mode="json").items()
        for name, value in values.items()
    }
