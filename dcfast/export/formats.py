"""`dcfast export`: an encoder or a classifier, in the format of another library."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import safetensors

from dcfast.artifacts.files import save_tensors, stamp
from dcfast.errors import UserError
from dcfast.export.classifier_file import Classifier, load_classifier
from dcfast.export.detectron2_file import config_path, save_detectron2
from dcfast.export.onnx_file import Convert, save_onnx
from dcfast.export.stock_models import Source, as_timm, as_torchvision
from dcfast.export.transformers_folder import save_transformers
from dcfast.models.custom import UnknownModule
from dcfast.runs.comparison import MEASURES, rows_by_role
from dcfast.runs.encoder_file import encoder_record
from dcfast.runs.folder import RunFolder, prepare_output
from dcfast.runs.weights import file_of, named_source, open_for_inference

log = logging.getLogger(__name__)

SUFFIXES = {
    "torchvision": ".safetensors",
    "timm": ".safetensors",
    "onnx": ".onnx",
    "detectron2": ".pkl",
}


def export_model(
    path: Path,
    library: str,
    out: Path,
    *,
    force: bool,
    converter: Callable[[Source], Convert] | None = None,
) -> None:
    source = _open(path)
    spec, left_out = source.spec, None
    if source.adapter and library != "onnx":
        source, left_out = _without_adapter(source, path)
    if isinstance(source, Classifier):
        if library == "detectron2":
            raise UserError(f"{path} is a classifier, and detectron2 takes an encoder. Name a run.")
        kind, record = "classifier", source.record
        encoder, head = source.adapted, source.head
    else:
        kind, record = "encoder", encoder_record(spec, source.step, source.total_steps)
        encoder, head = source.adapted, None
    record = {**stamp(kind), "format": library, **record}

    if library != "transformers":
        prepare_output(out, force=force, inputs=[file_of(path)])
    if library == "transformers":
        save_transformers(out, source, record, force=force, given=file_of(path))
    elif library == "onnx":
        save_onnx(
            out, encoder, spec.image_shape, record, head, converter(source) if converter else None
        )
    elif library == "detectron2":
        if not spec.format.is_ordinary:
            raise UserError(
                f"detectron2 reads images as 8-bit RGB, and its configuration cannot say how this "
                f"encoder reads them ({spec.format}). Use --format timm or --format onnx."
            )
        if config_path(out) == out:
            raise UserError(f"{out} is where the configuration would go. End the name in .pkl.")
        prepare_output(config_path(out), force=force, inputs=[file_of(path)])
        save_detectron2(out, as_torchvision(source, library)[0], spec, record)
    else:
        model, arguments = as_timm(source) if library == "timm" else as_torchvision(source, library)
        save_tensors(out, kind, model.state_dict(), record | {library: arguments})
        call = "timm.create_model" if library == "timm" else "torchvision.models.get_model"
        shown = (f"{k}={v!r}" for k, v in arguments.items() if k != "pretrained_cfg_overlay")
        log.info("It fits %s(%s).", call, ", ".join(shown))
    if left_out:
        log.warning(
            "%s has no place for the adapter, which --format onnx keeps. "
            "This is the backbone alone. %s",
            *(library, left_out),
        )
    if out.suffix != SUFFIXES.get(library, out.suffix):
        log.warning("Loaders go by a file's name, and expect it to end in %s.", SUFFIXES[library])
    log.info(
        "Wrote %s. It takes %s, %s, in 0–1, less %s and divided by %s.",
        *(
            out,
            "RGB" if spec.format.is_ordinary else "images",
            spec.fit_in_words,
            _shown(spec.mean),
            _shown(spec.std),
        ),
    )
    if not spec.format.is_ordinary:
        log.info("Read them as its record's pixel_format says: %s.", spec.format)


def _without_adapter(source: Source, path: Path) -> tuple[Source, str]:
    """What other libraries can hold of it, and a sentence on what that scores."""
    if isinstance(source, Classifier):
        assert source.without_adapter is not None
        head, top1, adapted_top1 = source.without_adapter
        scores = f"With a probe of its own it scores {top1:.1f}, against {adapted_top1:.1f}."
        return replace(source, head=head, adapter=None, without_adapter=None), scores
    rows = rows_by_role(RunFolder.of_encoder(path).read_summary().get("comparison") or {})
    # With no step, its backbone is the start.
    alone = rows.get("backbone", {} if source.total_steps else rows.get("start", {}))
    listed = [
        f"{row['start']:.1f} by {MEASURES[name]}, against {row['end']:.1f}"
        for name, row in alone.items()
    ]
    scores = f"It scores {'; and '.join(listed)}." if listed else "`dcfast eval` can score it."
    return replace(source, adapter=None), scores


def _shown(values: tuple[float, ...]) -> str:
    texts = [f"{value:.6g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else f"({', '.join(texts)})"


def _open(path: Path) -> Source:
    if _is_classifier(path):
        return load_classifier(path)
    try:
        return open_for_inference(named_source(path))
    except UnknownModule:
        raise UserError(
            f"The encoder of {path} is your own module, whose code dcfast cannot store. Export it "
            "from Python with torch.onnx.export: `dcfast.pretrain` leaves the weights in it."
        ) from None


def _is_classifier(path: Path) -> bool:
    """False for whatever cannot be read, whose fault the opener of weights then names."""
    with (
        suppress(OSError, ValueError, safetensors.SafetensorError),
        path.open("rb") as opened,
        safetensors.safe_open(f"/dev/fd/{opened.fileno()}", framework="pt") as file,
    ):
        return json.loads((file.metadata() or {}).get("dcfast", "{}")).get("kind") == "classifier"
    return False
