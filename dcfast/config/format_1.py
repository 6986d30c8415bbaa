"""What a run folder of format 1 means by the settings that its `config.toml` lacks."""

from typing import Any

IMPLIED_SETTINGS: dict[str, Any] = {
    "optimizer.batch_power": 1.0,
    "optimizer.decay_embeddings": True,
    "target.inputs": "plain",
    "target.min_steps": 0,
    "target.require_signal": "never",
}
