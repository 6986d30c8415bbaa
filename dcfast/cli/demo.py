from pathlib import Path
from typing import Annotated

import typer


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
    from dcfast.demo.run import run_demo
    from dcfast.runtime.launch import join_world

    with join_world() as world:
        run_demo(data, out, steps, seed, world)
