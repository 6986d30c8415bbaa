"""A backbone's name, which is an architecture and perhaps its arguments as a JSON object.

`resnet34 {"output_stride": 16}` is one. The arguments are a part of the name, so that a run's
settings and its encoder's file each say all that is needed to build it again, with no network.
"""

import json
from collections.abc import Mapping
from typing import Any

from dcfast.errors import UserError

TRANSFORMERS = "transformers:"
RESNETS = ("resnet18", "resnet50")


def backbone_name(architecture: str, arguments: Mapping[str, Any]) -> str:
    if not arguments:
        return architecture
    return f"{architecture} {json.dumps(arguments, sort_keys=True)}"


def split_name(name: str) -> tuple[str, dict[str, Any]]:
    architecture, brace, rest = name.partition("{")
    try:
        return architecture.strip(), json.loads(brace + rest) if brace else {}
    except (ValueError, RecursionError):
        raise UserError(
            f"What follows '{architecture.strip()}' must be its arguments as a JSON object, "
            'as in resnet34 {"output_stride": 16}.'
        ) from None
