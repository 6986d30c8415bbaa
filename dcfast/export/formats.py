"""The formats, and which encoders each can hold."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dcfast.artifacts.files import save_tensors
from dcfast.errors import UserError
from dcfast.export.detectron2_file import config_path, save_detectron2
from dcfast.export.onnx_file import save_onnx
from dcfast.models.resnet import LAYOUTS
from dcfast.models.spec import EncoderSpec
from dcfast.runs.encoder_file import StoredEncoder, encoder_record, open_encoder
from dcfast.runs.folder import prepare_output

log = logging.getLogger(__name__)


class ExportWriter(NamedTuple):
    save: Callable[[Path, StoredEncoder, Mapping[str, Any]], None]
    suffix: str
    only_resnets: bool


def _save_safetensors(path: Path, encoder: StoredEncoder, record: Mapping[str, Any]) -> None:
    """torchvision and timm name a ResNet's tensors alike, and as dcfast does."""
    save_tensors(path, "encoder", encoder.network.state_dict(), record)


FORMATS = {
    "torchvision": ExportWriter(_save_safetensors, ".safetensors", only_resnets=True),
    "timm": ExportWriter(_save_safetensors, ".safetensors", only_resnets=True),
    "onnx": ExportWriter(save_onnx, ".onnx", only_resnets=False),
    "detectron2": ExportWriter(save_detectron2, ".pkl", only_resnets=True),
}


def export_encoder(run: Path, name: str, out: Path, *, force: bool) -> None:
    encoder, form = open_encoder(run), FORMATS[name]
    spec = encoder.spec
    from_timm = name == "timm" and hasattr(encoder.network, "pretrained_cfg")
    if form.only_resnets and not from_timm:
        _require_standard_resnet(spec, name)
    prepare_output(out, force=force, inputs=[run])
    if name == "detectron2":
        if config_path(out) == out:
            raise UserError(f"{out} is where the configuration would go. End the name in .pkl.")
        prepare_output(config_path(out), force=force, inputs=[run])
    if out.suffix != form.suffix:
        log.warning("Loaders go by a file's name, and will expect it to end in %s.", form.suffix)
    record = {"format": name, **encoder_record(spec, encoder.step, encoder.total_steps)}
    if from_timm:
        from dcfast.models.timm_backbone import timm_arguments

        arguments = timm_arguments(spec.timm_name, spec.image_size, small_stem=spec.small_stem)
        record["timm"] = {"model_name": spec.timm_name, **arguments}
        log.info("It fits timm.create_model(**%s).", record["timm"])
    form.save(out, encoder, record)
    log.info(
        "Wrote %s. It was trained on RGB at %d pixels, in 0–1, less %s and divided by %s.",
        *(out, spec.image_size, spec.mean, spec.std),
    )


def _require_standard_resnet(spec: EncoderSpec, name: str) -> None:
    if spec.backbone not in LAYOUTS:
        raise UserError(
            f"{name} has no model that can hold the '{spec.backbone}' backbone. "
            "Use --format onnx, which holds any."
        )
    if spec.small_stem:
        raise UserError(
            f"This {spec.backbone} has the 3×3 stem for small images, which {name}'s cannot hold. "
            "Use --format onnx, or pre-train with --model.stem standard."
        )
