"""The commands that train, and those that help to set a run up."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

import dcfast
from dcfast.cli.options import OptionalRecipe, Recipe, settings_of
from dcfast.errors import UserError
from dcfast.runtime.console import console
from dcfast.runtime.imports import importing


def train(context: typer.Context, cfg: OptionalRecipe = None) -> None:
    """Pre-train an encoder, or resume doing so.

    `dcfast train --data.root photos` chooses the rest for your images. Any setting can follow as
    `--section.key VALUE`.
    `dcfast recipes NAME` shows them all.
    """
    dcfast.pretrain(None, None, recipe=cfg, settings=settings_of(context))


def target(context: typer.Context, cfg: Recipe) -> None:
    """Train the VAEs and save the coloring target E, without pre-training.

    Settings are as for `train`. The target goes to `target.safetensors` in the run folder.
    """
    with importing():
        from dcfast.pretraining.resolve import Program, joined_run
        from dcfast.pretraining.run import make_target

    with joined_run(cfg, settings_of(context), Program()) as (run, world):
        make_target(run, world)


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

    with importing():
        from dcfast.study.design import load_study
        from dcfast.study.runner import run_study

    run_study(load_study(file, settings_of(context)), jobs=jobs, ranks=ranks)


def demo(
    data: Annotated[
        Path | None, typer.Option(help="Your own images. Unset, scikit-learn's digits.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder. Unset, one under `runs/`.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Roughly how many steps to train.")] = 400,
    seed: Annotated[int, typer.Option(help="Fixes the weights, the order and the views.")] = 0,
) -> None:
    """Train a small encoder in a few minutes, score it, and draw C, E and W."""
    with importing():
        from dcfast.demo import run_demo
        from dcfast.runtime.launch import join_world

    with join_world() as world:
        run_demo(data, out, steps, seed, world)


def recipes(
    name: Annotated[
        str | None,
        typer.Argument(help="Print this recipe with every setting, or a study as studies/NAME."),
    ] = None,
) -> None:
    """List the bundled recipes and studies and the methods, or print a recipe to start from."""
    with importing():
        from dcfast.config.loading import build_config, to_recipe
        from dcfast.config.recipes import bundled_recipes, bundled_studies, find_recipe
        from dcfast.methods import METHODS
        from dcfast.runs.folder import read_recipe_or_run

    stem = (name or "").removesuffix(".toml")
    study = bundled_studies().get(stem.removeprefix("studies/"))
    if study and stem not in bundled_recipes():
        typer.echo(study.read_text(encoding="utf-8"), nl=False)
    elif name:
        tables = read_recipe_or_run(find_recipe(name))
        typer.echo(to_recipe(build_config(tables, {})), nl=False)
    else:
        for kind, bundled in [("recipe", bundled_recipes()), ("study", bundled_studies())]:
            table = Table(kind, "what it is", box=None)
            for each, path in bundled.items():
                title = path.read_text(encoding="utf-8").splitlines()[0]
                table.add_row(each, title.removeprefix("# "))
            console.print(table)
        typer.echo(f"\nmethod.name can be {' '.join(METHODS)}")
        for broken, fault in METHODS.faults.items():
            typer.echo(f"The method {broken} is installed, but {fault}")


def doctor() -> None:
    """Show the devices, the versions and which back ends can run, and check their numbers."""
    try:
        from dcfast.doctor import examine
    except Exception as error:  # A torch and a torchvision that do not match fail as they load.
        raise UserError(
            f"dcfast's dependencies do not load ({type(error).__name__}: {error}). "
            "Reinstall torch and torchvision together, in versions that match."
        ) from None

    findings = examine()
    table = Table("", "", "", box=None, show_header=False)
    for finding in findings:
        table.add_row(finding.subject, finding.state, finding.detail)
    console.print(table)
    if any(finding.state == "FAILED" for finding in findings):
        raise typer.Exit(1)
