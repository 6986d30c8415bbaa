"""What a run folder of format 1 means by the settings that its `config.toml` lacks."""

from collections.abc import Mapping
from typing import Any

IMPLIED_SETTINGS: dict[str, Any] = {
    "coloring.scale_weight": False,
    "method.auto_views": 1,
    "optimizer.batch_power": 1.0,
    "optimizer.decay_embeddings": True,
    "target.inputs": "plain",
    "target.min_steps": 0,
    "target.rank": 0,
    "target.require_signal": "never",
}


def implied_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those that apply to a run with the `stored` settings, by dotted key."""
    # Only Barlow Twins has this key, and only its auto-correlation variant reads it.
    unread = () if stored.get("method.correlation") == "auto" else ("method.auto_views",)
    return {key: value for key, value in IMPLIED_SETTINGS.items() if key not in unread}
