"""What every section of the settings is made of."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar
from urllib.parse import unquote_to_bytes

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)


def path_as_text(path: str | Path) -> str:
    """TOML and JSON hold only Unicode, so a path with other bytes is written as a file URI."""
    if re.search("[\udc80-\udcff]", str(path)):
        return _absolute(path).as_uri()
    return str(path)


def _absolute(text: object) -> Path:
    """So that a run's saved settings mean the same from any working folder."""
    if isinstance(text, str) and text.startswith("file:///"):
        text = os.fsdecode(unquote_to_bytes(text.removeprefix("file://")))
    if not isinstance(text, str | Path) or text == "" or "\0" in str(text):
        raise ValueError("a path is needed")
    # Path.expanduser raises on ~nobody.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


Location = Annotated[
    Path,
    PlainValidator(_absolute),
    PlainSerializer(path_as_text, when_used="json"),
    WithJsonSchema({"type": "string", "format": "path"}),
]
# TOML has no null, so an empty string takes back a recipe's path.
OptionalLocation = Annotated[Location | None, BeforeValidator(lambda value: value or None)]
Probability = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]


def setting(default: Any, description: str, *, free: bool = False, **limits: Any) -> Any:
    """A documented field. A `free` one may change when a run resumes: it keeps its meaning."""
    return Field(default, description=description, json_schema_extra={"free": free}, **limits)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class NamedSection(Section):
    """A section whose `name` brings defaults of its own."""

    defaults_by_name: ClassVar[dict[str, dict[str, Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _bring_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        name = values.get("name", cls.model_fields["name"].default)
        return cls.defaults_by_name.get(str(name), {}) | values
