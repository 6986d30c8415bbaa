from typing import Annotated

import typer
from rich.table import Table

from dcfast.config import load_config, to_toml
from dcfast.config.recipes import bundled_recipes
from dcfast.runtime.console import console


def recipes(
    name: Annotated[
        str | None, typer.Argument(help="Print this recipe with every setting.")
    ] = None,
) -> None:
    """List the bundled recipes, or print one to start your own from."""
    if name:
        typer.echo(to_toml(load_config(name)), nl=False)
        return
    table = Table("recipe", "what it is", box=None)
    for stem, path in bundled_recipes().items():
        table.add_row(stem, path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# "))
    console.print(table)
