"""Options that several commands share."""

from typing import Annotated

import typer

# Flags that typer does not know are left in `context.args`, where they are read as settings.
TAKES_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}

Recipe = Annotated[
    str,
    typer.Option("--cfg", metavar="RECIPE", help="A TOML file, or the name of a bundled recipe."),
]
