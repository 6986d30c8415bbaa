"""The methods by name: built in, registered by the program, or installed as entry points.

A name is only ever looked up. So a recipe or a run folder can cause no import of its own choosing.
"""

import inspect
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points
from types import NoneType, SimpleNamespace
from typing import Any, TypeVar, get_args, get_type_hints

from dcfast.errors import UserError
from dcfast.methods.method import Method, MethodSettings

ENTRY_POINT_GROUP = "dcfast.methods"

AnyMethod = TypeVar("AnyMethod", bound=type[Method])


class UnknownMethod(UserError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # A KeyError would put it in quotes.


class Registry(Mapping[str, type[Method]]):
    """An entry point is imported only when it, an unknown name or the whole list is wanted."""

    def __init__(self, built_in: Sequence[type[Method]]) -> None:
        self.built_in = {_name_of(method): settings_class(method) for method in built_in}
        """The settings of dcfast's own methods."""
        self.faults: dict[str, str] = {}
        """Why each entry point that was tried could not be loaded."""
        self._methods = dict(zip(self.built_in, built_in, strict=True))
        self._tried: set[tuple[str, str]] = set()
        self._is_loading = False

    def register(self, method: type[Method]) -> None:
        name = _name_of(method)
        if name in self.built_in:
            raise UserError(
                f"{method.__name__} is named '{name}', as a built-in method is. "
                "Give its settings a `name` of their own."
            )
        # What the program registered wins over whatever happens to be installed.
        if not (self._is_loading and name in self._methods):
            self._methods[name] = method

    def settings(self, name: str) -> type[MethodSettings]:
        return settings_class(self[name])

    def __getitem__(self, name: str) -> type[Method]:
        if name not in self._methods:
            self._load_entry_points(name)
        if name not in self._methods:
            self._load_entry_points()
        if name in self._methods:
            return self._methods[name]
        if name in self.faults:
            raise UnknownMethod(f"The method '{name}' is installed, but {self.faults[name]}")
        broken = "".join(
            f" '{other}' is installed, but {why}" for other, why in self.faults.items()
        )
        raise UnknownMethod(
            f"method.name cannot be {name!r}. Choose among {', '.join(self._methods)}, or else "
            f"install the package that has that method, or register it in your program.{broken}"
        )

    def __iter__(self) -> Iterator[str]:
        self._load_entry_points()
        return iter(list(self._methods))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _load_entry_points(self, name: str | None = None) -> None:
        points = entry_points(group=ENTRY_POINT_GROUP)
        for point in points:
            if name in (None, point.name) and (point.name, point.value) not in self._tried:
                self._tried.add((point.name, point.value))
                rivals = sorted({rival.value for rival in points.select(name=point.name)})
                if len(rivals) > 1:
                    self.faults[point.name] = f"so is another: {' and '.join(rivals)}. Remove one."
                else:
                    self._load(point)

    def _load(self, point: EntryPoint) -> None:
        was_loading, self._is_loading = self._is_loading, True
        try:
            loaded = point.load()
            if not inspect.ismodule(loaded):  # A module registers its own methods.
                self.register(loaded)
        except (Exception, SystemExit) as error:  # Another package's fault stops only its own use.
            reason = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
            self.faults[point.name] = f"{point.value} does not load ({reason})."
        finally:
            self._is_loading = was_loading


def settings_class(method: Any) -> type[MethodSettings]:
    """The class that a method's `settings` is annotated with."""
    if not (inspect.isclass(method) and issubclass(method, Method)):
        raise UserError(f"A method is a subclass of dcfast.Method, and {method!r} is not.")
    owner = next(kind for kind in method.__mro__ if "settings" in inspect.get_annotations(kind))
    # Only this annotation is resolved, since another may name a type that is never imported.
    hint = SimpleNamespace(__annotations__={"settings": inspect.get_annotations(owner)["settings"]})
    try:
        found = get_type_hints(hint, getattr(sys.modules.get(owner.__module__), "__dict__", {}))
    except NameError as error:
        raise UserError(
            f"The settings of {method.__name__} are not found ({error}). "
            "Define them before it, at the top level of its module."
        ) from None
    settings = found["settings"]
    if owner is Method or not (inspect.isclass(settings) and issubclass(settings, MethodSettings)):
        raise UserError(
            f"{method.__name__} needs a line `settings: MySettings`, which names a subclass of "
            "dcfast.MethodSettings."
        )
    return settings


def _name_of(method: type[Method]) -> str:
    """The name that selects a method, once it is known that a run could use it."""
    settings = settings_class(method)
    name = settings.model_fields["name"].default
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]+", name)):
        raise UserError(
            f'{settings.__name__} needs a line such as `name: str = "mine"`, with a name of '
            "letters, digits, _ and -."
        )
    if missing := sorted(method.__abstractmethods__):
        raise UserError(f"{method.__name__} must define `{missing[0]}`.")
    try:
        nests = "'type': 'object'" in str({**settings.model_json_schema(), "type": None})
    except RuntimeError:  # pydantic has no JSON for one of the types.
        nests = True
    if nests:
        raise UserError(
            f"{settings.__name__} has a setting that no flag could give. "
            "Use numbers, text, booleans, paths and tuples of those."
        )
    for key in sorted(settings.model_fields.keys() - MethodSettings.model_fields.keys()):
        field = settings.model_fields[key]
        _require_storable(f"{settings.__name__}.{key}", field.default, field.annotation)
    return name


def _require_storable(setting: str, default: object, annotation: object) -> None:
    """JSON has no infinity. TOML has no None, so a setting that is None is left out of it."""
    if isinstance(default, float) and not math.isfinite(default):
        raise UserError(f"{setting} is {default}, which a run cannot store. Use None for no limit.")
    if default is not None and NoneType in get_args(annotation):
        raise UserError(f"{setting} may be None, so None must be its default.")
