from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Format(StrEnum):
    torchvision = "torchvision"
    timm = "timm"
    onnx = "onnx"
    detectron2 = "detectron2"


def export(
    run: Annotated[Path, typer.Argument(help="A run folder, or an encoder file.")],
    form: Annotated[Format, typer.Option("--format", help="The library that will load it.")],
    out: Annotated[Path, typer.Option(help="The file: .safetensors, .onnx or .pkl.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write an encoder for torchvision, timm, ONNX Runtime or detectron2."""
    from dcfast.export.formats import export_encoder

    export_encoder(run, form.value, out, force=force)
