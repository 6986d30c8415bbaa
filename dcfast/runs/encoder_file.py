"""`encoder.safetensors`: the trained weights, with what is needed to rebuild and feed them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dcfast.artifacts.files import load_tensors, save_tensors
from dcfast.errors import UserError
from dcfast.models.adapter import (
    Adapter,
    adapter_record,
    adapter_tensors,
    take_adapter,
    with_adapter,
)
from dcfast.models.backbone import Backbone
from dcfast.models.spec import EncoderSpec
from dcfast.runs.folder import RunFolder


@dataclass(frozen=True)
class StoredEncoder:
    network: Backbone
    spec: EncoderSpec
    step: int = 0
    total_steps: int = 0
    adapter: Adapter | None = None

    @property
    def adapted(self) -> Backbone:
        """What gives its features. Training and other libraries take `network` alone."""
        return with_adapter(self.network, self.adapter)

    def save(self, path: Path) -> None:
        record = encoder_record(self.spec, self.step, self.total_steps)
        tensors = self.network.state_dict() | adapter_tensors(self.adapter)
        save_tensors(path, "encoder", tensors, record | adapter_record(self.adapter))


def encoder_record(spec: EncoderSpec, step: int, total_steps: int) -> dict[str, Any]:
    return {"spec": spec.model_dump(), "step": step, "total_steps": total_steps}


def load_encoder_file(path: Path) -> StoredEncoder:
    weights, record = load_tensors(path, "encoder")
    spec = EncoderSpec.model_validate(record["spec"])
    adapter = take_adapter(weights, record)
    network = spec.restore(weights)
    return StoredEncoder(network, spec, record["step"], record["total_steps"], adapter)


def open_encoder(run: Path) -> StoredEncoder:
    """The encoder of a finished run's folder, or the one in an encoder file, finished or not."""
    if run.is_file():
        return load_encoder_file(run)
    folder = RunFolder(run)
    if not folder.encoder.is_file():
        if folder.is_finished():
            raise UserError(
                f"{run} has finished, but {folder.encoder.name} is missing from it. Put that back, "
                "name it where it is now, or run the training command again to restore it."
            )
        if folder.record.is_file():
            raise UserError(f"{run} has not finished. Run its training command again to resume it.")
        raise UserError(f"{run} is neither a run folder nor an encoder file.")
    encoder = load_encoder_file(folder.encoder)
    if encoder.step < encoder.total_steps:
        raise UserError(
            f"{run} has not finished: its encoder is from step {encoder.step} of "
            f"{encoder.total_steps}. Resume it, or name {folder.encoder} to use that as it is."
        )
    return encoder
