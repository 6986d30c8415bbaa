"""The commands that use an encoder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import dcfast
from dcfast.cli.options import TAKES_SETTINGS, Force, settings_of
from dcfast.errors import UserError
from dcfast.runtime.imports import importing

if TYPE_CHECKING:
    from dcfast.config.schema import DataSettings

SUMMARIES = {
    "knn": "Classify by nearest neighbours among frozen features.",
    "linear": "Train one linear layer on frozen features. `--eval.protocol paper` is the paper's.",
    "finetune": "Train the whole encoder under a linear classifier.",
    "detect": "Fine-tune Faster R-CNN on PASCAL VOC.",
    "segment": "Fine-tune Mask R-CNN on COCO.",
}
SETTINGS = (
    "Settings follow RUN as `--section.key VALUE`. `--data.root` names the images, and is the "
    "run's own unless given. `--eval.steps` shortens training, and `--eval.label_fraction` "
    "classifies with a share of the labels."
)

Bands = Annotated[
    str, typer.Option("--data.bands", help="The bands to use, such as 3,2,1. Unset, the encoder's.")
]
Range = Annotated[
    str, typer.Option("--data.range", help="Black and white, such as 0,4095. Unset, the encoder's.")
]

eval_app = typer.Typer(help="Score an encoder.", no_args_is_help=True)


def _command(task: str) -> Callable[..., None]:
    def command(
        context: typer.Context,
        run: Annotated[
            str, typer.Argument(help="A run folder, or any weights by their path or name.")
        ],
        out: Annotated[
            Path | None, typer.Option(help="The folder for results. Unset, `RUN/eval`.")
        ] = None,
    ) -> None:
        if run.startswith("--"):
            raise UserError(f"Name the run before its settings: dcfast eval {task} RUN {run} ...")
        dcfast.evaluate(task, run, settings=settings_of(context), out=out)

    return command


for name, summary in SUMMARIES.items():
    eval_app.command(name, help=f"{summary}\n\n{SETTINGS}", context_settings=TAKES_SETTINGS)(
        _command(name)
    )


def embed(
    run: Annotated[Path, typer.Argument(help="A run folder, or any weights.")],
    images: Annotated[Path, typer.Argument(help="A folder of images, a list of them, or one.")],
    out: Annotated[Path, typer.Option(help="The .npz file for the arrays `features` and `paths`.")],
    bands: Bands = "",
    span: Range = "",
    fit: Annotated[
        str, typer.Option("--data.fit", help="squash, pad or crop. Unset, the encoder's.")
    ] = "",
    force: Force = False,
) -> None:
    """Write an encoder's features for any images."""
    with importing():
        from dcfast.evaluation.embedding import embed_images
        from dcfast.runtime.launch import join_world

    with join_world() as world:
        embed_images(run, images, out, _reading(bands, span, fit), world, force=force)


def predict(
    classifier: Annotated[
        Path, typer.Argument(help="The .safetensors file that `eval linear` or `finetune` left.")
    ],
    images: Annotated[Path, typer.Argument(help="A folder of images, a list of them, or one.")],
    out: Annotated[Path, typer.Option(help="The CSV file, of path, label and confidence.")],
    bands: Bands = "",
    span: Range = "",
    force: Force = False,
) -> None:
    """Label any images with a classifier."""
    with importing():
        from dcfast.evaluation.predict import predict_images
        from dcfast.runtime.launch import join_world

    with join_world() as world:
        predict_images(classifier, images, out, _reading(bands, span), world, force=force)


def _reading(bands: str, span: str, fit: str = "") -> "DataSettings":
    with importing():
        from dcfast.config.loading import typed_settings
        from dcfast.evaluation.settings import reading_settings

    texts = {"data.bands": bands, "data.range": span, "data.fit": fit}
    return reading_settings(typed_settings({key: text for key, text in texts.items() if text}))


ExportFormat = Literal["torchvision", "timm", "transformers", "onnx", "detectron2"]


def export(
    run: Annotated[Path, typer.Argument(help="A run folder, any weights, or a classifier.")],
    form: Annotated[ExportFormat, typer.Option("--format", help="The library that will load it.")],
    out: Annotated[Path, typer.Option(help="The file, or for transformers a folder.")],
    int8: Annotated[
        bool, typer.Option("--int8", help="For onnx: 8-bit weights, if they keep the score.")
    ] = False,
    root: Annotated[
        Path | None,
        typer.Option("--data.root", help="Labelled images for --int8. Unset, the run's own."),
    ] = None,
    force: Force = False,
) -> None:
    """Write an encoder or a classifier in the format of another library."""
    if int8 and form != "onnx":
        raise UserError("--int8 needs --format onnx.")
    if root and not int8:
        raise UserError("--data.root has no effect without --int8.")
    with importing():
        from dcfast.evaluation.quantising import CheckedInt8
        from dcfast.export.formats import export_model

    converter = partial(CheckedInt8, path=run, root=root) if int8 else None
    export_model(run, form, out, force=force, converter=converter)


def report(
    runs: Annotated[
        list[Path], typer.Argument(help="Run folders, and any weights to compare them with.")
    ],
    out: Annotated[Path, typer.Option(help="The HTML file.")],
    root: Annotated[
        Path | None,
        typer.Option("--data.root", help="The images to compare on, or the runs' own if moved."),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            "--data.image_size",
            help="Compare at this side, or height,width. Unset, each at its own size.",
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Write one self-contained page of curves, matrices, neighbours and scores."""
    with importing():
        from dcfast.config.loading import typed_settings
        from dcfast.evaluation.settings import asked_size
        from dcfast.reports.page import write_report
        from dcfast.runtime.launch import join_world

    asked = asked_size(typed_settings({"data.image_size": size}))
    with join_world() as world:
        if world.is_main:
            write_report(runs, out, root=root, image_size=asked, device=world.device, force=force)
