"""`model.weights`: the encoder that a run starts from, and the settings that it implies."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dcfast.artifacts.files import digest
from dcfast.config import Config
from dcfast.config.keys import SET_BY_WEIGHTS, flatten
from dcfast.config.loading import changed
from dcfast.errors import UserError
from dcfast.models.channels import adapt_channels
from dcfast.models.sizes import as_flag, in_pixels
from dcfast.models.spec import EncoderSpec
from dcfast.runs.encoder_file import StoredEncoder, save_encoder
from dcfast.runs.folder import RunFolder
from dcfast.runs.weights import is_plain_state_dict, open_weights


@dataclass(frozen=True)
class InitialWeights:
    encoder: StoredEncoder
    digest: str

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.encoder.network.state_dict()

    def tensors_for(self, config: Config) -> dict[str, Tensor]:
        """Adapted to the run's channels. The digest and the run's copy are of the original."""
        stored, channels = self.encoder, config.encoder_spec.channels
        name = f"The encoder in model.weights, {config.model.weights},"
        return adapt_channels(stored.network, stored.spec, channels, name).state_dict()

    def save(self, path: Path) -> None:
        stored = self.encoder
        save_encoder(
            path, self.tensors, stored.spec, step=stored.step, total_steps=stored.total_steps
        )


def open_initial_weights(config: Config) -> InitialWeights | None:
    """Those of `model.weights`, or the run's own copy of them if that source has gone."""
    source, folder = config.model.weights, RunFolder(config.run.dir)
    if source is None:
        return None
    # A timm model counts as gone too, so that resuming needs no network.
    is_there = isinstance(source, Path) and (
        source.is_file() or RunFolder(source).encoder.is_file()
    )
    if not is_there and folder.initial_encoder.is_file() and folder.record.is_file():
        began_with = folder.read_record().get("sources", {}).get("model.weights")
        if began_with == flatten(config)["model.weights"] and (
            folder.has_pretrained() or isinstance(source, Path)
        ):
            source = folder.initial_encoder
    backbone = config.model.backbone if "backbone" in config.model.model_fields_set else None
    try:
        encoder = open_weights(source, config.data.image_size, backbone)
    except UserError as error:
        raise UserError(f"model.weights cannot be used: {error}") from None
    if isinstance(source, Path) and is_plain_state_dict(source):  # It has no normalisation.
        given = config.data.model_dump(include={"mean", "std"}, exclude_unset=True)
        encoder = replace(encoder, spec=encoder.spec.model_copy(update=given))
    tensors = sorted(encoder.network.state_dict().items())
    return InitialWeights(encoder, digest(*(tensor.numpy() for _, tensor in tensors)))


def with_implied_settings(config: Config, weights: InitialWeights) -> Config:
    """The encoder's own backbone, stem and normalisation. One that was given must agree.

    Unless `data.fit` is given, an encoder that squashed or padded its images goes on doing so.
    """
    spec, wanted = weights.encoder.spec, flatten(config)
    stem = "small" if spec.small_stem else "standard"
    values = (spec.backbone, stem, list(spec.mean), list(spec.std))
    implied: dict[str, Any] = dict(zip(SET_BY_WEIGHTS, values, strict=True))
    for key, value in implied.items():
        section, name = key.split(".")
        if name in getattr(config, section).model_fields_set and not _agree(wanted[key], value):
            raise UserError(
                f"{key} is {wanted[key]}, but the encoder in model.weights, "
                f"{config.model.weights}, has {value}. Leave {key} out: the weights imply it."
            )
    if "fit" not in config.data.model_fields_set and spec.fit != "crop":
        implied["data.fit"] = spec.fit
    config = changed(config, implied)
    if config.data.image_size != spec.image_size:
        _require_same_shapes(config.encoder_spec.with_format(spec.format), weights)
    return config


def _agree(given: Any, implied: Any) -> bool:
    """`timm/resnet18` is `resnet18` built by another library."""
    return given in (implied, "auto", f"timm/{implied}")


def _require_same_shapes(spec: EncoderSpec, weights: InitialWeights) -> None:
    """A transformer's patches and position embeddings follow the size that it was built for."""
    with torch.device("meta"):
        wanted = {name: tensor.shape for name, tensor in spec.build().state_dict().items()}
    if wanted != {name: tensor.shape for name, tensor in weights.tensors.items()}:
        size = weights.encoder.spec.image_size
        raise UserError(
            f"data.image_size is {as_flag(spec.image_size)}, but the {spec.backbone} in "
            f"model.weights is built for {in_pixels(size)}. Set --data.image_size {as_flag(size)}."
        )
