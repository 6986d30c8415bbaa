"""`model.weights`: the encoder that a run starts from, and the settings that it implies."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from dcfast.artifacts.files import digest
from dcfast.config.keys import SET_BY_WEIGHTS
from dcfast.config.schema import DataSettings, ModelSettings
from dcfast.errors import UserError
from dcfast.models.channels import adapt_channels
from dcfast.models.sizes import as_flag, in_pixels
from dcfast.models.spec import EncoderSpec
from dcfast.runs.encoder_file import StoredEncoder, load_encoder_file
from dcfast.runs.folder import RunState
from dcfast.runs.weights import (
    is_on_disk,
    is_plain_state_dict,
    is_same_source,
    open_weights,
    require_finite,
)


@dataclass(frozen=True)
class InitialWeights:
    encoder: StoredEncoder
    source: str
    digest: str

    @classmethod
    def of(cls, encoder: StoredEncoder, source: object) -> Self:
        tensors = dict(sorted(encoder.network.state_dict().items()))
        require_finite(tensors, str(source))
        return cls(encoder, str(source), digest(*(tensor.numpy() for tensor in tensors.values())))

    def tensors_for(self, channels: int) -> dict[str, Tensor]:
        """Adapted to the run's channels. The digest and the run's copy are of the original."""
        stored, name = self.encoder, f"The encoder in model.weights, {self.source},"
        return adapt_channels(stored.network, stored.spec, channels, name).state_dict()

    def implied_settings(self, model: ModelSettings, data: DataSettings) -> dict[str, Any]:
        """The encoder's own backbone, stem and normalisation. One that was given must agree.

        Unless `data.fit` is given, an encoder that squashed or padded its images goes on doing so.
        """
        spec, sections = self.encoder.spec, {"model": model, "data": data}
        stem = "small" if spec.small_stem else "standard"
        values = (spec.backbone, stem, list(spec.mean), list(spec.std))
        implied: dict[str, Any] = dict(zip(SET_BY_WEIGHTS, values, strict=True))
        for key, value in implied.items():
            section, name = key.split(".")
            given = sections[section].model_dump(mode="json", exclude_unset=True).get(name, value)
            # `timm/resnet18` is `resnet18` built by another library.
            if given not in (value, "auto", f"timm/{value}", spec.architecture):
                raise UserError(
                    f"{key} is {given}, but the encoder in model.weights, {self.source}, "
                    f"has {value}. Leave {key} out: the weights imply it."
                )
        if "fit" not in data.model_fields_set and spec.fit != "crop":
            implied["data.fit"] = spec.fit
        return implied

    def require_fit(self, wanted: EncoderSpec) -> None:
        """A transformer's patches and position embeddings follow the size that it was built for."""
        own = self.encoder.spec
        if wanted.image_size == own.image_size:
            return
        with torch.device("meta"):
            resized = wanted.with_format(own.format).build()
        if _shapes(resized) != _shapes(self.encoder.network):
            raise UserError(
                f"data.image_size is {as_flag(wanted.image_size)}, but the {own.architecture} in "
                f"model.weights is built for {in_pixels(own.image_size)}. "
                f"Set --data.image_size {as_flag(own.image_size)}."
            )


def open_initial_weights(
    model: ModelSettings, data: DataSettings, state: RunState
) -> InitialWeights:
    """Those of `model.weights`, or the run's own copy of them if that source has gone."""
    assert model.weights is not None
    source = state.folder.initial_encoder if _has_gone(model.weights, state) else model.weights
    backbone = model.backbone if "backbone" in model.model_fields_set else None
    try:
        encoder = open_weights(source, data.image_size, backbone)
    except UserError as error:
        raise UserError(f"model.weights cannot be used: {error}") from None
    if isinstance(source, Path) and is_plain_state_dict(source):  # Flags may correct it.
        encoder = _as_first_opened(encoder, state)
        given = data.model_dump(include={"mean", "std"}, exclude_unset=True)
        encoder = replace(encoder, spec=encoder.spec.model_copy(update=given))
    return InitialWeights.of(encoder, model.weights)


def _has_gone(source: str | Path, state: RunState) -> bool:
    if state.record is None or not state.folder.initial_encoder.is_file():
        return False
    if not is_same_source(state.record.sources.get("model.weights"), source):
        return False
    if isinstance(source, str):  # A download counts as gone, so that resuming needs no network.
        return state.has_pretrained
    return not is_on_disk(source)


def _as_first_opened(encoder: StoredEncoder, state: RunState) -> StoredEncoder:
    """A run that has begun goes on as it read these weights, whatever now lies beside them."""
    if not (state.has_pretrained and state.folder.initial_encoder.is_file()):
        return encoder
    kept = load_encoder_file(state.folder.initial_encoder)
    own, first = (InitialWeights.of(each, "model.weights").digest for each in (encoder, kept))
    return kept if own == first else encoder


def _shapes(network: torch.nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in network.state_dict().items()}
