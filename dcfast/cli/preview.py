from io import BytesIO
from pathlib import Path
from typing import Annotated

import typer

from dcfast.cli.options import Recipe
from dcfast.config import load_config
from dcfast.errors import UserError
from dcfast.runtime.console import console


def preview(
    context: typer.Context,
    cfg: Recipe,
    out: Annotated[Path, typer.Option(help="The .png file to write.")] = Path("preview.png"),
    count: Annotated[int, typer.Option(min=1, max=256, help="How many images to show.")] = 16,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Draw the first images of a run above the views that it trains on.

    Any setting can follow as `--section.key VALUE`, such as `--data.root photos`.
    """
    config = load_config(cfg, context.args)
    if out.suffix.lower() != ".png":
        raise UserError(f"The sheet is a PNG file, so {out} should end in .png.")

    from dcfast.artifacts.files import write_bytes
    from dcfast.data import list_data, view_specs
    from dcfast.runs.folder import prepare_output
    from dcfast_loaders import draw_sheet

    split = list_data(config).train
    prepare_output(out, force=force)
    sheet = draw_sheet(
        split, view_specs(config, config.view_count), seed=config.run.seed, count=count
    )
    sheet.save(png := BytesIO(), "PNG")
    write_bytes(out, png.getvalue())
    console.print(f"Wrote {out}.")
