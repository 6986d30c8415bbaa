"""Options that several commands share."""

from typing import Annotated, Any

import typer

from dcfast.runtime.imports import importing

# Flags that typer does not know are left in `context.args`, where they are read as settings.
TAKES_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}

Recipe = Annotated[
    str,
    typer.Option("--cfg", metavar="RECIPE", help="A TOML file, or the name of a bundled recipe."),
]
OptionalRecipe = Annotated[
    str | None,
    typer.Option(
        "--cfg",
        metavar="RECIPE",
        help="A TOML file, or the name of a bundled recipe. Unset, one that suits your images.",
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]


def settings_of(context: typer.Context) -> dict[str, Any]:
    with importing():
        from dcfast.config.loading import parse_flags

    return parse_flags(context.args)
