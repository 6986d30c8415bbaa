"""The settings of a run: their schema, and how they are read from recipes and flags."""

from dcfast.config.loading import build_config, changed, load_config, read_toml, to_toml
from dcfast.config.schema import Config

__all__ = ["Config", "build_config", "changed", "load_config", "read_toml", "to_toml"]
