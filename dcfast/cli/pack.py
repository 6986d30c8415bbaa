from pathlib import Path
from typing import Annotated

import typer

from dcfast.cli.data import Classes, Root, Unlabelled, open_and_log
from dcfast.runtime.console import console, progress_bar
from dcfast.runtime.signals import Interrupted, StopRequest


def pack(
    root: Root,
    out: Annotated[Path, typer.Option(help="A new or empty folder for the packed files.")],
    classes: Classes = None,
    unlabelled: Unlabelled = None,
) -> None:
    """Pack images, without loss, for the ffcv loader. The new folder then serves as data.root."""
    import dcfast_loaders

    dataset = open_and_log(root, classes, unlabelled)
    dcfast_loaders.check_overlap(dataset)
    total, done = len(dataset.train) + len(dataset.val or ()), 0
    with StopRequest() as stop, progress_bar() as bar:
        task = bar.add_task("packing", total=total, detail="")

        def advance() -> None:
            nonlocal done
            if stop.signal_number:
                console.print("Stopped. Nothing was kept.")
                raise Interrupted(stop.signal_number)
            done += 1
            bar.advance(task)
            # A log file gets no bar, so it gets a line for each tenth.
            if bar.disable and 10 * done // total > 10 * (done - 1) // total:
                console.print(f"Packed {done:,} of {total:,} images.")

        dcfast_loaders.pack(dataset, out, advance=advance)
    size = sum(file.stat().st_size for file in out.glob("*.beton"))
    console.print(f"Wrote {size / 1e6:,.1f} MB. Train on it with --data.root {out}")
