"""The layout of a run folder."""

import json
from pathlib import Path
from typing import Any

from dcfast.artifacts.checkpoints import Checkpoints
from dcfast.artifacts.stamp import DamagedFile, check_stamp
from dcfast.config import Config, build_config, read_toml


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.config = path / "config.toml"
        self.target = path / "target.safetensors"
        self.target_metrics = path / "target_metrics.jsonl"
        self.metrics = path / "metrics.jsonl"
        self.encoder = path / "encoder.safetensors"
        self.summary = path / "summary.json"
        self.trace = path / "trace.json"
        self.checkpoint_folder = path / "checkpoints"
        self.target_checkpoints = Checkpoints(self.checkpoint_folder, "target")
        self.checkpoints = Checkpoints(self.checkpoint_folder, "pretrain")

    def entries(self) -> list[Path]:
        """Everything that a run writes."""
        return [
            self.config,
            self.target,
            self.target_metrics,
            self.metrics,
            self.encoder,
            self.summary,
            self.trace,
            self.checkpoint_folder,
        ]

    def is_finished(self) -> bool:
        return self.summary.exists() and read_json(self.summary).get("finished") is True

    def read_config(self) -> Config:
        return build_config(read_toml(self.config), {})

    def read_record(self) -> dict[str, Any]:
        record = read_json(self.record)
        check_stamp(self.record, record, "run")
        return record


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DamagedFile(f"{path} is damaged ({error}).") from None
