"""The encoder under evaluation: whatever weights can be opened, an ONNX graph or a module."""

import logging
import os
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from dcfast.artifacts.files import digest
from dcfast.config.schema import DataSettings
from dcfast.errors import UserError, first_line
from dcfast.export.onnx_file import OnnxEncoder, load_onnx
from dcfast.models.adapter import Adapted, split_adapter
from dcfast.models.backbone import Backbone
from dcfast.models.channels import adapt_channels
from dcfast.models.custom import as_encoder
from dcfast.models.sizes import as_size, in_pixels, takes_one_size
from dcfast.models.spec import EncoderSpec
from dcfast.runs.folder import RunFolder
from dcfast.runs.weights import is_model_folder, named_source, open_for_inference
from dcfast.settings import HUB_PREFIX
from dcfast_kernels.augment import Size, sides
from dcfast_loaders import PixelFormat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalEncoder:
    name: str
    network: nn.Module
    spec: EncoderSpec
    digest: str
    """Changes with the weights."""
    results: Path
    run: RunFolder | None = None

    def reading(self, format: PixelFormat | None) -> "EvalEncoder":
        """The encoder for images in this format. Its digest stays that of the stored weights."""
        spec = self.spec.with_format(format)
        network = adapt_channels(self.network, self.spec, spec.channels, self.name)
        if network is not self.network:
            log.warning(
                "%s takes %d channels, so its first layer is adapted to the %d of these images.",
                *(self.name, self.spec.channels, spec.channels),
            )
        return replace(self, network=network, spec=spec)

    def without_adapter(self) -> "EvalEncoder":
        return replace(self, network=split_adapter(self.network)[0])

    def fitted(self, settings: DataSettings) -> "EvalEncoder":
        """The encoder with `data.fit` in place of its own fit, where that was given."""
        given = settings.model_dump(include={"fit"}, exclude_unset=True)
        return replace(self, spec=self.spec.model_copy(update=given))


def open_eval_encoder(
    given: str | os.PathLike[str] | nn.Module, *, image_size: Size | None = None
) -> EvalEncoder:
    """`image_size` is the size that it will be fed, where that is not its own."""
    if isinstance(given, nn.Module):
        return _from_module(given)
    name, source = os.fspath(given), named_source(given)
    results, run = _place_of_results(source)
    if isinstance(source, Path) and source.is_file() and source.suffix == ".onnx":
        graph, spec = load_onnx(source)
        if image_size not in (None, spec.image_size) and not graph.takes_any_size:
            raise UserError(f"{source} takes only images of {in_pixels(spec.image_size)}.")
        return EvalEncoder(name, graph, spec, digest(source.read_bytes()), results)
    stored = open_for_inference(source, image_size)
    network, spec = stored.adapted, stored.spec
    if image_size not in (None, spec.image_size) and takes_one_size(network):
        raise UserError(
            f"{name} takes only images of {in_pixels(spec.image_size)}, "
            "so data.image_size cannot be changed."
        )
    if image_size:
        _require_size(network, (spec.channels, *sides(image_size)), name)
    return EvalEncoder(name, network, spec, _digest(network, spec), results, run)


def _place_of_results(source: str | Path) -> tuple[Path, RunFolder | None]:
    if isinstance(source, str):
        on_hub = source.removeprefix(HUB_PREFIX)
        name = f"timm-{source}" if on_hub == source else f"hub-{on_hub.replace('/', '-')}"
        return Path("runs", name, "eval"), None
    if is_model_folder(source):
        return source / "eval", None
    return (
        (source / "eval", RunFolder(source)) if source.is_dir() else (Path(f"{source}.eval"), None)
    )


@torch.no_grad()
def _require_size(network: nn.Module, shape: tuple[int, int, int], name: str) -> None:
    try:
        network(torch.zeros(1, *shape))
    except (AssertionError, RuntimeError, ValueError) as error:
        size = in_pixels(as_size(shape[1:]))
        raise UserError(f"{name} does not take images of {size}: {first_line(error)}.") from None


def _from_module(module: nn.Module) -> EvalEncoder:
    spec = getattr(getattr(module, "preprocess", None), "spec", None)
    if spec is None:
        raise UserError(
            "dcfast does not know how to feed this module. Pass one that `dcfast.pretrain` trained "
            "or that `dcfast.load_encoder` returned."
        )
    # A copy, since an evaluation moves its network to the device, and fine-tuning trains it.
    network: nn.Module = module
    if isinstance(module, Backbone | Adapted):
        network = deepcopy(module).cpu().eval()
    elif not isinstance(module, OnnxEncoder):
        network = as_encoder(module, spec.image_shape).eval()
    name, weights = type(module).__name__, _digest(network, spec)
    return EvalEncoder(name, network, spec, weights, Path("runs", f"{name}-{weights}", "eval"))


def _digest(network: nn.Module, spec: EncoderSpec) -> str:
    """Of the weights, and of whatever else decides the features but is not a setting."""
    arguments = [] if spec.is_custom or spec.backbone == spec.architecture else [spec.backbone]
    resizing = spec.model_dump(include={"interpolation", "trim"}).items()
    weights = (tensor.numpy() for tensor in network.state_dict().values())
    return digest(*weights, *arguments, *resizing)
