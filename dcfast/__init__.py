"""Fast self-supervised pre-training of image encoders with Direct Coloring."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dcfast.errors import UserError as UserError
from dcfast.runtime.imports import importing

if TYPE_CHECKING:
    from dcfast.api import embed as embed
    from dcfast.api import evaluate as evaluate
    from dcfast.api import load_encoder as load_encoder
    from dcfast.api import pretrain as pretrain
    from dcfast.engine.task import Update as Update
    from dcfast.methods import register_method as register_method
    from dcfast.methods.ema import EmaTeacher as EmaTeacher
    from dcfast.methods.method import Method as Method
    from dcfast.methods.method import MethodSettings as MethodSettings
    from dcfast.methods.method import TeacherSettings as TeacherSettings
    from dcfast.models.heads import prediction_head as prediction_head
    from dcfast.models.heads import projection_head as projection_head
    from dcfast.settings import setting as setting

_HOMES = {
    "dcfast.api": ("embed", "evaluate", "load_encoder", "pretrain"),
    "dcfast.engine.task": ("Update",),
    "dcfast.methods": ("register_method",),
    "dcfast.methods.ema": ("EmaTeacher",),
    "dcfast.methods.method": ("Method", "MethodSettings", "TeacherSettings"),
    "dcfast.models.heads": ("prediction_head", "projection_head"),
    "dcfast.settings": ("setting",),
}

__all__ = ["UserError", *(name for names in _HOMES.values() for name in names)]


def __getattr__(name: str) -> Any:
    """Most names need torch, which takes seconds to import, so they load at their first use."""
    for home, names in _HOMES.items():
        if name in names:
            with importing():
                return getattr(import_module(home), name)
    raise AttributeError(f"module 'dcfast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
