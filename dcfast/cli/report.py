from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(help="One run folder, or several to compare.")],
    out: Annotated[Path, typer.Option(help="The HTML file.")],
    root: Annotated[
        Path | None, typer.Option("--data.root", help="The runs' images, if they have moved.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write one self-contained page of curves, matrices, neighbours and scores."""
    from dcfast.reports.page import write_report
    from dcfast.runtime.launch import join_world

    with join_world() as world:
        if world.is_main:
            write_report(runs, out, root=root, device=world.device, force=force)
