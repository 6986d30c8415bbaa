"""The encoder under evaluation: a run's, an exported file's, or one of timm's."""

import logging
import os
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from dcfast.artifacts.files import digest
from dcfast.config.schema import DataSettings
from dcfast.errors import UserError
from dcfast.export.classifier_file import stock_timm_arguments
from dcfast.export.onnx_file import OnnxEncoder, load_onnx
from dcfast.models.channels import adapt_channels
from dcfast.models.sizes import in_pixels, takes_one_size
from dcfast.models.spec import EncoderSpec
from dcfast.runs.encoder_file import open_encoder
from dcfast.runs.folder import RunFolder
from dcfast_kernels.augment import Size, sides
from dcfast_loaders import ORDINARY, PixelFormat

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
    source, path = os.fspath(given), Path(given).expanduser()
    if not path.exists():
        return _from_timm(source, image_size)
    beside = Path(f"{path}.eval")
    if path.is_file() and path.suffix == ".pkl":
        raise UserError(
            f"{path} is a pickle, which dcfast does not open, because one can run any code. "
            "Name the run, or a file exported in another format."
        )
    if path.is_file() and path.suffix == ".onnx":
        graph, spec = load_onnx(path)
        if image_size not in (None, spec.image_size) and not graph.takes_any_size:
            raise UserError(f"{path} takes only images of {in_pixels(spec.image_size)}.")
        return EvalEncoder(source, graph, spec, digest(path.read_bytes()), beside)
    stored = open_encoder(path)
    if image_size not in (None, stored.spec.image_size) and takes_one_size(stored.network):
        raise UserError(
            f"{source} takes only images of {in_pixels(stored.spec.image_size)}, "
            "so data.image_size cannot be changed."
        )
    results, run = (beside, None) if path.is_file() else (path / "eval", RunFolder(path))
    return EvalEncoder(source, stored.network, stored.spec, _digest(stored.network), results, run)


def _from_module(module: nn.Module) -> EvalEncoder:
    spec = getattr(getattr(module, "preprocess", None), "spec", None)
    if spec is None:
        raise UserError(
            "dcfast does not know how to feed this module. Pass one that `dcfast.pretrain` trained "
            "or that `dcfast.load_encoder` returned."
        )
    # A copy, since an evaluation moves its network to the device, and fine-tuning trains it.
    network = module if isinstance(module, OnnxEncoder) else deepcopy(module).cpu().eval()
    name, weights = type(module).__name__, _digest(network)
    return EvalEncoder(name, network, spec, weights, Path("runs", f"{name}-{weights}", "eval"))


def _from_timm(source: str, image_size: Size | None) -> EvalEncoder:
    import timm  # It takes a second, which a run's evaluation need not wait for.

    name = source.removeprefix("timm/")
    if not timm.is_model(name) or not timm.models.get_pretrained_cfg_value(
        name.partition(".")[0], "has_weights"
    ):
        raise UserError(
            f"{source} is neither a run folder, nor an encoder file, "
            "nor the name of a pretrained timm model."
        )
    try:
        card = timm.get_pretrained_cfg(name)
        assert card is not None
        size = image_size if image_size and card.fixed_input_size else card.input_size[-1]
        network = timm.create_model(
            name, pretrained=True, **stock_timm_arguments(name, size, ORDINARY.channels)
        )
    # The hub's client raises errors of many families, from several libraries.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"timm could not load {name}: {reason}") from None
    if image_size:
        try:
            with torch.no_grad():
                network.eval()(torch.zeros(1, ORDINARY.channels, *sides(image_size)))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{name} does not take images of {in_pixels(image_size)}: {error}"
            ) from None
    spec = EncoderSpec.model_validate(
        {
            "backbone": name,
            "small_stem": False,
            "image_size": size,
            # Nothing is known of the images, so all of each is shown. `crop` is timm's own way.
            "fit": "squash",
            "eval_crop": min(1.0, card.crop_pct),
            "mean": card.mean,
            "std": card.std,
            "pixel_format": ORDINARY,
        }
    )
    results = Path("runs", f"timm-{name}", "eval")
    return EvalEncoder(source, network.eval(), spec, _digest(network), results)


def _digest(network: nn.Module) -> str:
    return digest(*(tensor.numpy() for tensor in network.state_dict().values()))
