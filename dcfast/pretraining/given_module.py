"""A module from a program: whether it has learnt anything, and how it expects its images.

One that has is treated as `model.weights` are. The run's copy of it stands in that setting.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dcfast.config.loading import Tables
from dcfast.models.custom import using_module
from dcfast.models.sizes import USUAL_SIZE, as_size, takes_one_size
from dcfast.models.spec import EncoderSpec
from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runs.folder import RunState
from dcfast.runs.weights import statistics_of
from dcfast_kernels.augment import Size
from dcfast_loaders import ORDINARY, PixelFormat

log = logging.getLogger(__name__)

# Random weights give 1, within a tenth from this size on. Trained layers give 1.5 to 10.
LEAST_STRUCTURE, SMALLEST_SIDE = 1.3, 16
MOST_MATRICES, LARGEST_SIDE = 12, 512
# A new head, or a frozen stem, leaves most of the other layers as they were.
SHARE_OF_LAYERS = 0.25


def implied_flags(module: nn.Module, state: RunState, flags: Mapping[str, Any]) -> dict[str, Any]:
    """A run that has saved keeps its verdict, since a new instance may stand in to resume it."""
    if state.has_weights and (record := state.record):
        copy, source = state.folder.initial_encoder, record.sources.get("model.weights")
        if Path(source or "").name != copy.name:
            return {}
        kept = ("data.mean", "data.std", "data.image_size", "data.fit", "model.stem")
        return {"model.weights": str(copy)} | {key: record.settings[key] for key in kept}
    if flags.get("model.weights"):
        return {}
    if "model.weights" in flags or not (_own_spec(module) or has_learnt(module)):
        log.info("The module is taken to be untrained.")
        return {}
    log.info(
        "The module has been trained, so it is protected as model.weights would be. "
        "To train it as a new one, set model.weights to ''."
    )
    start = {"model.weights": str(state.folder.initial_encoder), "model.stem": "standard"}
    return start | _expected_input(module)


def forget_other_module(tables: Tables, state: RunState) -> None:
    """A run's `config.toml` names the copy of its own module, which must not replace this one."""
    weights = tables.get("model", {}).get("weights")
    if isinstance(weights, str) and Path(weights).name == state.folder.initial_encoder.name:
        del tables["model"]["weights"]


def is_start(weights: str | Path | None, state: RunState) -> bool:
    """Whether `model.weights` names the copy of the module that is still to be made."""
    return weights == state.folder.initial_encoder and not state.has_weights


def as_teacher(module: nn.Module, size: Size | None, student: EncoderSpec) -> StoredEncoder:
    """A copy of it. Unless it says otherwise, it is fed as its student is, at 224 pixels."""
    own, expected = _own_spec(module), _expected_input(module)
    usual = own.image_size if own else as_size(expected.get("data.image_size", USUAL_SIZE))
    statistics = {
        name: tuple(expected.get(f"data.{name}", getattr(student, name)))
        for name in ("mean", "std")
    }
    with using_module(module) as backbone:
        changes = {"backbone": backbone, "image_size": size or usual, **statistics}
        spec = (own or student).model_copy(update=changes)
        return StoredEncoder(spec.build().eval(), spec)


@torch.no_grad()
def has_learnt(module: nn.Module) -> bool:
    """Judged by the weights. BatchNorm's statistics move in any forward pass, so they do not count.

    A norm's scales start equal, and a layer's weights start independent of each other.
    """
    parts = [part for part in module.modules() if not any(map(is_lazy, part.parameters()))]
    norms = (part for part in parts if "norm" in type(part).__name__.lower())
    scales = (getattr(norm, "weight", None) for norm in norms)
    if any(isinstance(scale, Tensor) and (scale != scale.flatten()[0]).any() for scale in scales):
        return True
    layers = (part for part in parts if isinstance(part, nn.Conv2d | nn.Linear))
    matrices = [layer.weight.flatten(1) for layer in layers]
    matrices = [matrix for matrix in matrices if min(matrix.shape) >= SMALLEST_SIDE]
    sample = matrices[:: len(matrices) // MOST_MATRICES + 1]
    structured = sum(_structure(matrix) > LEAST_STRUCTURE for matrix in sample)
    return structured > 0 and structured >= SHARE_OF_LAYERS * len(sample)


def _structure(matrix: Tensor) -> float:
    """Its largest singular value, beside that of the same entries in a random order."""
    matrix = matrix[:LARGEST_SIDE, :LARGEST_SIDE].to("cpu", torch.float32).nan_to_num()
    order = torch.randperm(matrix.numel(), generator=torch.Generator().manual_seed(0))
    shuffled = matrix.flatten()[order].view_as(matrix)
    own, by_chance = torch.linalg.matrix_norm(torch.stack([matrix, shuffled]), 2)
    return float(own / by_chance) if by_chance else 0.0


def _own_spec(module: nn.Module | None) -> EncoderSpec | None:
    """That of a module which dcfast has trained or loaded."""
    return getattr(getattr(module, "preprocess", None), "spec", None)


def known_format(module: nn.Module | None) -> PixelFormat:
    spec = _own_spec(module)
    return spec.format if spec else ORDINARY


def _expected_input(module: nn.Module) -> dict[str, Any]:
    """What dcfast, timm or transformers has noted on it."""
    if spec := _own_spec(module):
        fit = {} if spec.fit == "crop" else {"data.fit": spec.fit}
        return {"data.mean": list(spec.mean), "data.std": list(spec.std), **fit}
    card = getattr(module, "pretrained_cfg", {})
    expected = {f"data.{name}": list(values) for name, values in statistics_of(module).items()}
    patches = getattr(module, "patch_embed", None)
    if takes_one_size(module):
        expected["data.image_size"] = list(getattr(patches, "img_size", card["input_size"][1:]))
    return expected


def own_size(module: nn.Module) -> Size:
    """The size that it was trained at, as far as that is known."""
    spec, card = _own_spec(module), getattr(module, "pretrained_cfg", {})
    return spec.image_size if spec else card.get("input_size", [USUAL_SIZE])[-1]
