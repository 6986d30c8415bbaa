"""`dcfast report`: one HTML file, with no scripts and nothing to fetch."""

import base64
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import jinja2
import torch

from dcfast.artifacts.files import write_bytes
from dcfast.config.keys import FIELDS
from dcfast.data import log_summary
from dcfast.evaluation.encoders import open_eval_encoder
from dcfast.reports.plots import COLOURS, draw_curves
from dcfast.reports.run_report import RunReport, add_pictures, read_run
from dcfast.reports.same_images import choose_images
from dcfast.runs.folder import prepare_output
from dcfast.runs.weights import is_model_folder
from dcfast.runtime.world import World
from dcfast_kernels.augment import Size

log = logging.getLogger(__name__)

PIXELS = "pixels"


@contextmanager
def _each_summary_once() -> Iterator[None]:
    """Every run and every score opens its images, and they are mostly the same ones."""
    logger, said = logging.getLogger(log_summary.__module__), Counter[str]()

    def is_new(record: logging.LogRecord) -> bool:
        said[record.getMessage()] += 1
        return said[record.getMessage()] == 1

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


@_each_summary_once()
def write_report(
    sources: Sequence[Path],
    out: Path,
    *,
    root: Path | None,
    image_size: Size | None,
    device: torch.device,
    force: bool,
) -> None:
    """`sources` are run folders, and perhaps exported files and the names of timm models."""
    world, given = World(device=device), {source.resolve(): source for source in sources}
    runs = {
        place: read_run(source)
        for place, source in given.items()
        if source.is_dir() and not is_model_folder(source)
    }
    reports = list(runs.values())
    for place in given.keys() - runs.keys():  # So that a misspelt name is found before any work.
        open_eval_encoder(given[place], image_size=image_size)
    prepare_output(out, force=force, inputs=sources)

    shared = os.path.commonpath([place.parent for place in runs] or [Path()])
    labels = {
        place: (str(place.relative_to(shared) if place in runs else source), colour)
        # The runs come first, since their curves take the colours in that order.
        for (place, source), colour in zip(
            sorted(given.items(), key=lambda item: item[0] not in runs), cycle(COLOURS)
        )
    }
    same, compared = None, []
    if len(runs) < len(given) or image_size:
        same = choose_images(reports, root, image_size)
        compared = [
            (*label, same.scores(str(given[place]), runs.get(place), world))
            for place, label in labels.items()
        ]
    for report in reports:
        # The images of a comparison need not be the run's, which its pictures are of.
        own = report.data.root
        add_pictures(report, None if same and own and own.exists() else root, world)

    measures = dict.fromkeys(name for report in reports for name in report.curves)
    page = _template().render(
        names=[name for name, _ in labels.values()],
        runs=[(*labels[place], report) for place, report in runs.items()],
        same=same,
        compared=compared,
        curves={m: draw_curves([report.curves.get(m, []) for report in reports]) for m in measures},
        differences=differing_settings(reports),
        used_settings=used_settings,
    )
    # A file name need not be valid UTF-8.
    write_bytes(out, page.encode(errors="replace"))
    log.info("Wrote %s.", out)


def used_settings(report: RunReport) -> dict[str, Any]:
    """Those that the run read, and the format that its images came to."""
    unused = () if report.settings["coloring.weight"] else ("coloring.", "target.")
    settings = {
        key: value
        for key, value in report.settings.items()
        if key == "coloring.weight" or not key.startswith(unused)
    }
    return settings | {PIXELS: str(report.feeding.spec.format)}


def differing_settings(reports: Sequence[RunReport]) -> dict[str, list[Any]]:
    used = [used_settings(report) for report in reports]
    settings = [report.settings | own for report, own in zip(reports, used, strict=True)]
    # A method's own keys are absent from the settings of another.
    known = dict.fromkeys([*FIELDS, *(key for own in used for key in own)])
    keys = [key for key in known if key != "run.dir" and any(key in u for u in used)]
    table = {key: [each.get(key) for each in settings] for key in keys}
    return {key: row for key, row in table.items() if any(value != row[0] for value in row)}


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dcfast.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: "unset" if value is None else value,
    )
    environment.filters["uri"] = lambda png: (
        f"data:image/png;base64,{base64.b64encode(png).decode()}"
    )
    return environment.get_template("page.html")
