from pathlib import Path
from typing import Annotated

import typer


def embed(
    run: Annotated[Path, typer.Argument(help="A run folder, an exported file, or a timm model.")],
    images: Annotated[Path, typer.Argument(help="A folder of images, a list of them, or one.")],
    out: Annotated[Path, typer.Option(help="The .npz file for the arrays `features` and `paths`.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write an encoder's features for any images."""
    from dcfast.evaluation.embedding import embed_images
    from dcfast.runtime.launch import join_world

    with join_world() as world:
        embed_images(run, images, out, world, force=force)
