from typing import Annotated

import typer
from rich.table import Table

from dcfast.config.loading import load_config, to_recipe
from dcfast.config.recipes import bundled_recipes, bundled_studies
from dcfast.runtime.console import console


def recipes(
    name: Annotated[
        str | None, typer.Argument(help="Print this study, or this recipe with every setting.")
    ] = None,
) -> None:
    """List the bundled recipes and studies, or print one to start your own from."""
    if name and (study := bundled_studies().get(name.removesuffix(".toml"))):
        typer.echo(study.read_text(encoding="utf-8"), nl=False)
    elif name:
        typer.echo(to_recipe(load_config(name)), nl=False)
    else:
        for kind, bundled in [("recipe", bundled_recipes()), ("study", bundled_studies())]:
            table = Table(kind, "what it is", box=None)
            for stem, path in bundled.items():
                title = path.read_text(encoding="utf-8").splitlines()[0]
                table.add_row(stem, title.removeprefix("# "))
            console.print(table)
