"""Fast self-supervised pre-training of image encoders with Direct Coloring."""

from typing import TYPE_CHECKING, Any

from dcfast.errors import UserError

if TYPE_CHECKING:
    from dcfast.api import embed, evaluate, load_encoder, pretrain

__all__ = ["UserError", "embed", "evaluate", "load_encoder", "pretrain"]


def __getattr__(name: str) -> Any:
    """The functions need torch, which takes seconds to import, so they load at their first use."""
    if name not in __all__:
        raise AttributeError(f"module 'dcfast' has no attribute {name!r}")
    from dcfast import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
