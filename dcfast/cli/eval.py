from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from dcfast.cli.options import TAKES_SETTINGS
from dcfast.config.loading import parse_flags
from dcfast.errors import UserError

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

app = typer.Typer(help="Score an encoder.", no_args_is_help=True)


def _command(task: str) -> Callable[..., None]:
    def command(
        context: typer.Context,
        run: Annotated[
            str, typer.Argument(help="A run folder, an exported file, or a timm model's name.")
        ],
        out: Annotated[
            Path | None, typer.Option(help="The folder for results. Unset, `RUN/eval`.")
        ] = None,
    ) -> None:
        if run.startswith("--"):
            raise UserError(f"Name the run before its settings: dcfast eval {task} RUN {run} ...")
        flags = parse_flags(context.args)

        from dcfast.evaluation.evaluate import evaluate
        from dcfast.runtime.launch import join_world

        meeting = flags.get("engine.rendezvous")
        with join_world(
            rendezvous=Path(meeting) if meeting else None,
            zero_stage=flags.get("engine.zero_stage", 0),
        ) as world:
            evaluate(task, run, flags, world, out=out)

    return command


for name, summary in SUMMARIES.items():
    app.command(name, help=f"{summary}\n\n{SETTINGS}", context_settings=TAKES_SETTINGS)(
        _command(name)
    )
