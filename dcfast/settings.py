"""What every section of the settings is made of. Each section lies beside what it configures."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self
from urllib.parse import unquote_to_bytes

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
)

from dcfast.errors import nearest

MODULE_PREFIX = "module:"
HUB_PREFIX = "hf-hub:"
HUB_NAME = r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(@[\w.-]+)?"
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar", ".onnx", ".pkl")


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


def weights_source(text: object) -> str | Path:
    """What a name of weights means, in every command.

    A timm model, a model on the hub and a module from Python stay text, each in one spelling.
    Whatever else is a path, even if it has gone.
    """
    path = _absolute(text)
    if not isinstance(text, str):
        return path
    if text.startswith(MODULE_PREFIX):
        return text
    if os.path.exists(path):  # noqa: PTH110  Path.exists raises on a name that is too long.
        return path
    if text.startswith("local-dir:"):  # timm's spelling of a model's folder.
        return _absolute(text.removeprefix("local-dir:"))
    name = re.sub("^hf[-_]hub:", "", text)
    is_on_hub = name != text
    if timm_name := _timm_name(name.removeprefix("timm/"), must_be_listed=not is_on_hub):
        return timm_name
    # `runs/first` and `models/a.pth` look like a model on the hub too, when they have gone.
    is_like_path = path.parent.name == "runs" or path.suffix in WEIGHT_SUFFIXES
    if is_on_hub or (re.fullmatch(HUB_NAME, name) and not (is_like_path or path.parent.exists())):
        return HUB_PREFIX + name
    return path


def _timm_name(name: str, *, must_be_listed: bool) -> str | None:
    if "/" in name:
        return None
    import timm  # It takes a second, which most runs need not wait for.

    architecture, _, tag = name.partition(".")
    if not (timm.is_model(name) and timm.is_model_pretrained(architecture)):
        return None
    if not tag or timm.is_model_pretrained(name):
        return name
    if not must_be_listed or f".{tag.partition('#')[0].rpartition('.')[2]}" in WEIGHT_SUFFIXES:
        return None
    tags = timm.list_pretrained(f"{architecture}.*")
    raise ValueError(f"timm has no such weights. Did you mean '{nearest(name, tags)}'")


Location = Annotated[
    Path,
    PlainValidator(_absolute),
    PlainSerializer(path_as_text, when_used="json"),
    WithJsonSchema({"type": "string", "format": "path"}),
]
WeightsSource = Annotated[
    str | Path,
    PlainValidator(weights_source),
    PlainSerializer(path_as_text, when_used="json"),
    WithJsonSchema({"type": "string", "format": "path"}),
]
# TOML has no null, so an empty string takes back a recipe's path.
OptionalLocation = Annotated[Location | None, BeforeValidator(lambda value: value or None)]
OptionalWeights = Annotated[WeightsSource | None, BeforeValidator(lambda value: value or None)]
Probability = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]


# The stages that can read a setting.
PRETRAIN = frozenset({"pretrain"})
RUN = PRETRAIN | {"target"}
CLASSIFIERS = frozenset({"knn", "linear", "finetune"})
DETECTORS = frozenset({"detect", "segment"})
EVALUATIONS = CLASSIFIERS | DETECTORS
TRAINED_EVALUATIONS = EVALUATIONS - {"knn"}
UNFROZEN_EVALUATIONS = DETECTORS | {"finetune"}


@dataclass(frozen=True)
class Effects:
    """What a setting affects. Resuming, sharing a target and checking flags all follow this."""

    read_by: frozenset[str] = frozenset()
    """Where empty, the stages that read its section."""
    resumable: bool = False
    """It leaves what is trained as it is, and so may change when a run resumes."""
    derived: bool = False
    """Unless it is given, it follows from other settings."""


def setting(
    default: Any,
    description: str,
    read_by: frozenset[str] = frozenset(),
    *,
    resumable: bool = False,
    derived: bool = False,
    **limits: Any,
) -> Any:
    field = Field(default, description=description, **limits)
    field.metadata.append(Effects(read_by, resumable, derived))
    return field


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    read_by: ClassVar[frozenset[str]] = PRETRAIN

    def with_derived(self, **values: Any) -> Self:
        """Fill in those that were not given, which still count as not given afterwards."""
        copy = self.model_copy()
        vars(copy).update({k: v for k, v in values.items() if k not in self.model_fields_set})
        return copy
