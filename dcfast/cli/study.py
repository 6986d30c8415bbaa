from typing import Annotated

import typer

from dcfast.config.loading import parse_flags
from dcfast.errors import UserError
from dcfast.study.design import load_study


def study(
    context: typer.Context,
    file: Annotated[str, typer.Argument(help="A study file, or the name of a bundled study.")],
    jobs: Annotated[int, typer.Option(min=1, max=256, help="Runs at once, on a GPU each.")] = 1,
    ranks: Annotated[int, typer.Option(min=1, help="DeepSpeed ranks for each run.")] = 1,
) -> None:
    """Run a grid of settings over seeds, and compare the runs in a table and a plot.

    Settings can follow FILE as `--section.key VALUE`, and apply to every run. `--run.dir` is the
    study's folder. The same command resumes.
    """
    if file.startswith("--"):
        raise UserError(f"Name the study before its settings: dcfast study FILE {file} ...")
    design = load_study(file, parse_flags(context.args))

    from dcfast.study.runner import run_study

    run_study(design, jobs=jobs, ranks=ranks)
