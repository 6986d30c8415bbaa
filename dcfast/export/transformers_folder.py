"""An encoder that came from transformers, as the folder that its `from_pretrained` reads."""

import logging
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL.Image import Resampling

from dcfast.artifacts.files import write_bytes, write_json
from dcfast.errors import UserError
from dcfast.export.classifier_file import Classifier
from dcfast.export.onnx_file import check_images, is_close
from dcfast.export.stock_models import Source
from dcfast.models.custom import PREFIX
from dcfast.models.names import split_name
from dcfast.models.spec import EncoderSpec
from dcfast.models.transformers_backbone import POOLER, quietly, stock_model
from dcfast.runs.folder import prepare_output
from dcfast.runs.foreign.cards import PROCESSOR_CONFIG
from dcfast.runs.weights import RECORD, architecture_of
from dcfast_kernels.augment import sides

log = logging.getLogger(__name__)


def save_transformers(
    out: Path, source: Source, record: Mapping[str, Any], *, force: bool, given: Path
) -> None:
    """`given` is where `source` was read from."""
    spec = source.spec
    if isinstance(source, Classifier) or not spec.is_transformers:
        raise UserError(
            "transformers holds only an encoder that began as one of its models. Use --format onnx."
        )
    if out.is_file() or out.resolve() in (given.resolve(), given.resolve().parent):
        raise UserError(
            f"transformers reads a folder of its own, which {out} is not. Name another."
        )
    name = spec.backbone.removeprefix(PREFIX)
    model = stock_model(name, spec.channels)
    model.load_state_dict(source.network.state_dict())
    with TemporaryDirectory() as temporary, quietly(), torch.no_grad():
        draft = Path(temporary)
        model.save_pretrained(draft)
        write_json(draft / PROCESSOR_CONFIG, _processor_settings(spec))
        write_json(draft / RECORD, record)
        images = check_images(*spec.image_shape)
        if not is_close(architecture_of(draft, spec.image_size)(images), source.network(images)):
            raise UserError("transformers would compute something else. Use --format onnx.")
        files = sorted(draft.iterdir())
        for file in files:
            prepare_output(out / file.name, force=force, inputs=[given])
        for file in files:
            write_bytes(out / file.name, file.read_bytes())
    option = f", {POOLER}=False" if POOLER in split_name(name)[1] else ""
    log.info("It fits transformers.AutoModel.from_pretrained(%r%s).", str(out), option)
    if spec.fit == "pad" or (spec.fit == "crop" and not isinstance(spec.image_size, int)):
        log.warning(
            "transformers' image processors cannot fit images as this encoder does, so the one "
            "in %s squashes them. Give it images that already have the encoder's proportions.",
            out,
        )


def _processor_settings(spec: EncoderSpec) -> dict[str, Any]:
    """BiT's processor can both squash and crop, and serves any model."""
    height, width = sides(spec.image_size)
    is_cropped = spec.fit == "crop" and height == width
    share = spec.eval_crop if is_cropped else spec.trim
    resized = {"height": round(height / share), "width": round(width / share)}
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": resized["height"]} if is_cropped else resized,
        "resample": Resampling[spec.interpolation.upper()].value,
        "do_center_crop": is_cropped or share < 1,
        "crop_size": {"height": height, "width": width},
        "do_convert_rgb": spec.format.is_ordinary,
        "image_mean": spec.mean,
        "image_std": spec.std,
    }
