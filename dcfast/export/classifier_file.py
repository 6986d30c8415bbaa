"""`eval/TASK.safetensors`: an encoder, a linear layer on it, the class names and preprocessing."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from dcfast.artifacts.files import digest, load_tensors, save_tensors
from dcfast.errors import DamagedFile, UserError
from dcfast.export.onnx_file import OnnxEncoder
from dcfast.models.adapter import (
    Adapter,
    adapter_record,
    adapter_tensors,
    take_adapter,
    with_adapter,
)
from dcfast.models.backbone import Backbone
from dcfast.models.custom import UnknownModule
from dcfast.models.sizes import as_size
from dcfast.models.spec import EncoderSpec
from dcfast_kernels.augment import Size


class PlainHead(NamedTuple):
    """A probe on the backbone's own features, beside one on the adapted features."""

    layer: nn.Linear
    top1: float
    adapted_top1: float


@dataclass(frozen=True)
class Classifier:
    encoder: nn.Module
    head: nn.Linear
    classes: tuple[str, ...]
    spec: EncoderSpec
    """How images are fed to it."""
    built_for: Size
    """The image size that shaped a transformer's weights. It may be fed another."""
    adapter: Adapter | None = None
    without_adapter: PlainHead | None = None

    @property
    def adapted(self) -> nn.Module:
        return with_adapter(self.encoder, self.adapter)

    @property
    def network(self) -> nn.Sequential:
        return nn.Sequential(self.adapted, self.head).eval()

    @property
    def tensors(self) -> dict[str, Tensor]:
        parts = nn.ModuleDict({"encoder": self.encoder, "head": self.head})
        if self.without_adapter:
            parts["plain_head"] = self.without_adapter.layer
        return parts.state_dict() | adapter_tensors(self.adapter)

    @property
    def record(self) -> dict[str, Any]:
        """What whoever runs it needs to know, in any format."""
        return {"spec": self.spec.model_dump(), "classes": list(self.classes)}

    @property
    def built_by(self) -> str:
        """timm's own transformers crop a part-filled patch, where dcfast's pad it."""
        if isinstance(self.encoder, OnnxEncoder):
            return "onnx"
        return "dcfast" if isinstance(self.encoder, Backbone) or self.spec.is_custom else "timm"


def save_classifier(path: Path, classifier: Classifier, identity: str) -> None:
    """`identity` is the `id` of the result that scored it."""
    building: dict[str, Any] = {"built_by": classifier.built_by, "built_for": classifier.built_for}
    building |= adapter_record(classifier.adapter)
    if classifier.without_adapter:
        building["top1_without_and_with_adapter"] = classifier.without_adapter[1:]
    save_tensors(
        path, "classifier", classifier.tensors, {**classifier.record, **building, "id": identity}
    )


def load_classifier(path: Path) -> Classifier:
    advice = (
        "Name the eval/linear.safetensors or eval/finetune.safetensors that `dcfast eval` left."
    )
    if path.is_dir() or path.suffix in (".onnx", ".pkl", ".json"):
        raise UserError(f"{path} is not a dcfast classifier file. {advice}")
    try:
        tensors, record = load_tensors(path, "classifier")
    except DamagedFile as error:
        raise DamagedFile(f"{error} {advice}") from None
    if "format" in record:
        raise UserError(f"{path} was exported for {record['format']}. {advice}")
    spec, built_for = EncoderSpec.model_validate(record["spec"]), as_size(record["built_for"])
    head, adapter, plain = _take_layer(tensors, "head"), take_adapter(tensors, record), None
    if adapter:
        plain = PlainHead(
            _take_layer(tensors, "plain_head"), *record["top1_without_and_with_adapter"]
        )
    weights = {name.removeprefix("encoder."): tensor for name, tensor in tensors.items()}
    try:
        encoder = _build_encoder(spec, record["built_by"], built_for, weights)
    except UnknownModule:
        raise UserError(
            f"{path} is built on your own module, whose code dcfast cannot store. In Python, load "
            "its tensors `encoder.*` into that module and `head.*` into an nn.Linear after it."
        ) from None
    return Classifier(encoder, head, tuple(record["classes"]), spec, built_for, adapter, plain)


def _take_layer(tensors: dict[str, Tensor], name: str) -> nn.Linear:
    return linear_layer(tensors.pop(f"{name}.weight"), tensors.pop(f"{name}.bias"))


def linear_layer(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return layer.requires_grad_(False)


def weights_digest(tensors: Mapping[str, Tensor]) -> str:
    return digest(*(digest(tensors[name].cpu().numpy()) for name in sorted(tensors)))


def stock_timm_arguments(name: str, image_size: Size, channels: int) -> dict[str, Any]:
    """What `timm.create_model` needs, besides the name, for a classifier that timm built."""
    import timm  # It takes a second, which other encoders need not wait for.

    # Only a listed name will do, since timm would also take the address of a model to fetch.
    card = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    if card is None:
        raise UserError(f"The installed timm has no model named {name}. Upgrade timm.")
    size = {"img_size": image_size} if card.fixed_input_size else {}
    return {"num_classes": 0, "in_chans": channels, **size}


def _build_encoder(
    spec: EncoderSpec, built_by: str, built_for: Size, weights: Mapping[str, Tensor]
) -> nn.Module:
    if built_by == "onnx":
        return OnnxEncoder(weights["graph"].numpy().tobytes())
    if built_by == "dcfast":
        return spec.model_copy(update={"image_size": built_for}).restore(weights)
    import timm

    arguments = stock_timm_arguments(spec.timm_name, built_for, spec.channels)
    encoder = timm.create_model(spec.timm_name, pretrained=False, **arguments)
    encoder.load_state_dict(weights)
    return encoder.eval()
