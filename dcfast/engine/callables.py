"""Functions from the user's program: naming them for a run's record, and explaining a failure."""

import dis
import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dcfast.artifacts.files import digest
from dcfast.errors import UserError

# An object may hold itself.
DEEPEST = 8


@contextmanager
def explained(deed: str) -> Iterator[None]:
    """The fault is in the user's own code, so its traceback stays attached as the cause."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise UserError(f"{deed} ({type(error).__name__}: {error}).") from error


def describe_callable(value: Any, depth: int = 0) -> str:
    """Its name and the arguments that it was made with, alike in every process.

    It holds no address and no path. It does not see into the body of a function that has a name.
    """

    def inner(item: Any) -> str:
        return describe_callable(item, depth + 1) if depth < DEEPEST else "..."

    def call(name: str, arguments: Any, keywords: Mapping[str, Any]) -> str:
        named = [f"{key}={inner(keywords[key])}" for key in sorted(keywords)]
        return f"{name}({', '.join([*map(inner, arguments), *named])})"

    if isinstance(value, os.PathLike) or (isinstance(value, str) and "/" in value):
        return "a path"
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.ndarray | np.generic | Tensor):
        values = value.tolist()
        return f"values {digest(repr(values))}" if value.ndim else repr(values)
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return repr(value)
    if isinstance(value, list | tuple):
        return call("", value, {})
    if isinstance(value, set | frozenset):
        return f"({', '.join(sorted(map(inner, value)))})"
    if isinstance(value, Mapping):
        return call("", (), {inner(key): item for key, item in value.items()})
    if isinstance(value, partial):
        return call(inner(value.func), value.args, value.keywords)
    if inspect.ismethod(value):
        return f"{inner(value.__self__)}.{value.__name__}"
    if inspect.isfunction(value):
        given = _defined_with(value)
        return call(_name_of(value), (), given) if given else _name_of(value)
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    layers = list(value) if isinstance(value, nn.Sequential | nn.ModuleList) else []
    return call(type(value).__name__, layers, _made_with(value))


def _name_of(function: FunctionType) -> str:
    if function.__name__ != "<lambda>":
        return function.__name__
    code = function.__code__  # Only what it mentions tells one lambda from another.
    numbers = [repr(number) for number in code.co_consts if isinstance(number, int | float)]
    return f"lambda({', '.join([*code.co_names, *numbers])})"


def _defined_with(function: FunctionType) -> dict[str, Any]:
    """Its defaults and what it closes over, less whatever it may change as it works."""
    parameters = inspect.signature(function).parameters.values()
    given = {each.name: each.default for each in parameters if each.default is not each.empty}
    given |= inspect.getclosurevars(function).nonlocals
    steps = dis.get_instructions(function)
    assigned = {step.argval for step in steps if step.opname == "STORE_DEREF"}
    return {
        name: value
        for name, value in given.items()
        if name not in assigned and not isinstance(value, list | dict | set)
    }


def _made_with(instance: Any) -> dict[str, Any]:
    """The attributes that are named as its class's arguments are. Others may change as it works."""
    try:
        names = inspect.signature(type(instance)).parameters
    except ValueError:  # A class written in C may not say.
        return {}
    kept = [spelling for name in names for spelling in (name, f"_{name}")]
    return {name: getattr(instance, name) for name in kept if hasattr(instance, name)}
