"""What files of formats 1 and 2 mean by the fit that they lack."""

from collections.abc import Mapping
from typing import Any

IMPLIED_FIT = "crop"
# The setting, and the field of an encoder's spec.
FIT_KEYS = ("data.fit", "fit")


def without_implied(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries as format 2 wrote them, so that a digest of them is the one that it stored."""
    return {
        key: value for key, value in entries.items() if key not in FIT_KEYS or value != IMPLIED_FIT
    }
