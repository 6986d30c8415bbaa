"""The commands that look at images or prepare them."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dcfast.cli.options import Force, OptionalRecipe, settings_of
from dcfast.errors import UserError
from dcfast.runtime.console import console, progress_bar, track
from dcfast.runtime.imports import importing
from dcfast.runtime.signals import Interrupted, StopRequest

if TYPE_CHECKING:
    from dcfast_loaders import Dataset, PixelFormat, Split

MOST_HEADERS = 20_000
SHOWN = 20

Root = Annotated[Path, typer.Argument(help="The images, in any layout that data.root takes.")]
Classes = Annotated[
    str | None, typer.Option(help="A file that lists the classes to keep, or a bundled list.")
]
LabelColumn = Annotated[
    str | None,
    typer.Option(
        "--label-column",
        "--data.label_column",
        help="The column of labels, where a table of the images leaves that open.",
    ),
]
Unlabelled = Annotated[
    list[Path] | None,
    typer.Option(
        help="A further folder or list that joins pre-training alone. It may be repeated."
    ),
]


def data(
    root: Root,
    classes: Classes = None,
    unlabelled: Unlabelled = None,
    label_column: LabelColumn = None,
    bands: Annotated[
        str | None,
        typer.Option(
            "--bands", "--data.bands", help="The bands to use, counted from 0, such as 3,2,1."
        ),
    ] = None,
) -> None:
    """Show how images are understood: splits, classes, sizes, pixels, and what is left out."""
    with importing():
        from dcfast_loaders import check_overlap, measure_format

    try:
        chosen = [int(band) for band in bands.strip("[]").split(",")] if bands else None
    except ValueError:
        raise UserError(f"--bands takes whole numbers, such as 3,2,1, not {bands!r}.") from None
    dataset = open_and_log(root, classes, unlabelled, label_column)
    splits = {"train": dataset.train, "val": dataset.val}
    _show_classes(dataset)
    for name, split in splits.items():
        if split:
            _show_images(name, split)
    format = measure_format(dataset.train, bands=chosen)
    _show_format(format)
    check_overlap(dataset)
    if dataset.val:
        dataset.val.with_format(format).check_fit()


def open_and_log(
    root: Path, classes: str | None, unlabelled: list[Path] | None, label_column: str | None
) -> "Dataset":
    with importing():
        from dcfast.config.recipes import find_class_list
        from dcfast.data import log_summary
        from dcfast_loaders import open_dataset

    class_list = Path(find_class_list(classes)) if classes else None
    dataset = open_dataset(
        root, classes=class_list, unlabelled=unlabelled or (), label_column=label_column
    )
    log_summary(dataset, [root, *(unlabelled or ())])
    return dataset


def _show_classes(dataset: "Dataset") -> None:
    train, val = (
        Counter(split.labels.tolist() if split and split.labels is not None else ())
        for split in (dataset.train, dataset.val)
    )
    for number, name in enumerate(dataset.classes[:SHOWN]):
        console.print(f"    {name}: {train[number]:,} train, {val[number]:,} val")
    if rest := [train[number] for number in range(SHOWN, len(dataset.classes))]:
        console.print(f"    {len(rest):,} more, with {min(rest):,} to {max(rest):,} in train")


def _show_images(name: str, split: "Split") -> None:
    from dcfast_loaders import BadImageError, MissingExtraError

    rows = split.rows[:: -(-len(split) // MOST_HEADERS)].tolist()
    sizes, faults, unread, depths = [], [], [], Counter[str]()
    for row in track(rows, f"reading {name}", len(rows)):
        try:
            header = split.store.header(row)
            sizes.append((header.height, header.width))
            depths[str(header)] += 1
        except MissingExtraError as error:
            unread.append(str(error))
        except BadImageError as error:
            faults.append(str(error))
    sample = f" (from {len(rows):,} evenly spaced images)" if len(rows) < len(split) else ""
    if sizes:
        sizes.sort(key=lambda size: size[0] * size[1])
        least, median, most = (f"{w}×{h}" for h, w in (sizes[0], sizes[len(sizes) // 2], sizes[-1]))
        span = f"all {least}" if len(set(sizes)) == 1 else f"{least} to {most}, median {median}"
        console.print(f"  {name} sizes{sample}: {span}")
        kinds = ", ".join(f"{count:,} in {depth}" for depth, count in depths.most_common())
        console.print(f"  {name} depth{sample}: {kinds}")
    if unread:
        console.print(f"  {name} images that need an extra{sample}: {len(unread):,}. {unread[0]}")
    if faults:
        console.print(
            f"  {name} images that are bad, and will be left out{sample}: {len(faults):,}"
        )
        for fault in faults[:SHOWN]:
            console.print(f"    {fault}")


def _show_format(format: "PixelFormat") -> None:
    if format.range is None or len(set(format.range)) == 1:
        console.print(f"  pixels: {format}")
        return
    console.print(f"  pixels: {format.channels} channels, each with its own black and white")
    bands = format.bands or range(format.channels)
    for band, (black, white) in zip(bands, format.range, strict=True):
        console.print(f"    band {band}: {black:.7g} to {white:.7g}")


def pack(
    root: Root,
    out: Annotated[Path, typer.Option(help="A new or empty folder for the packed files.")],
    max_side: Annotated[
        int | None,
        typer.Option(
            help="Shrink longer images to this many pixels, as JPEGs. Twice the size of the views "
            "suits training. Without it, nothing is lost."
        ),
    ] = None,
    classes: Classes = None,
    unlabelled: Unlabelled = None,
    label_column: LabelColumn = None,
) -> None:
    """Pack images into a few large files. The new folder then serves as data.root."""
    with importing():
        import dcfast_loaders

    dataset = open_and_log(root, classes, unlabelled, label_column)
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

        dcfast_loaders.pack(dataset, out, max_side=max_side, advance=advance)
    size = sum(file.stat().st_size for file in out.glob("*.beton"))
    console.print(f"Wrote {size / 1e6:,.1f} MB. Train on it with --data.root {out}")


def preview(
    context: typer.Context,
    cfg: OptionalRecipe = None,
    out: Annotated[Path, typer.Option(help="The .png file to write.")] = Path("preview.png"),
    count: Annotated[int, typer.Option(min=1, max=256, help="How many images to show.")] = 16,
    force: Force = False,
    label_column: LabelColumn = None,
) -> None:
    """Draw the first images of a run above the views that it trains on.

    Any setting can follow as `--section.key VALUE`, such as `--data.root photos`.
    """
    if out.suffix.lower() != ".png":
        raise UserError(f"The sheet is a PNG file, so {out} should end in .png.")

    with importing():
        from dcfast.artifacts.files import write_bytes
        from dcfast.pixels import adopt_format
        from dcfast.pretraining.resolve import Program, choose_settings, resolve_for_preview
        from dcfast.reports.samples import sample_views
        from dcfast.runs.folder import prepare_output
        from dcfast.runtime.world import World

    context.args += ["--data.label_column", label_column] if label_column else []
    program = Program()
    config = choose_settings(cfg, settings_of(context), program, World())
    feeding, data = resolve_for_preview(config, program)
    adopt_format(feeding.spec.format)
    prepare_output(out, force=force)
    write_bytes(out, sample_views(feeding, data, count))
    console.print(f"Wrote {out}.")
