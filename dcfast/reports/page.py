"""`dcfast report`: one HTML file, with no scripts and nothing to fetch."""

import base64
import logging
import os
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import jinja2
import torch

from dcfast.artifacts.files import write_bytes
from dcfast.config.keys import FIELDS, flatten
from dcfast.reports.plots import COLOURS, draw_curves
from dcfast.reports.run_report import RunReport, add_pictures, read_run
from dcfast.runs.folder import prepare_output
from dcfast.runtime.world import World

log = logging.getLogger(__name__)


def write_report(
    runs: Sequence[Path], out: Path, *, root: Path | None, device: torch.device, force: bool
) -> None:
    folders = {run.resolve(): run for run in runs}
    reports = [read_run(run) for run in folders.values()]
    prepare_output(out, force=force)
    for report in reports:
        add_pictures(report, root, World(device=device))

    shared = os.path.commonpath([folder.parent for folder in folders])
    names = [str(folder.relative_to(shared)) for folder in folders]
    measures = dict.fromkeys(name for report in reports for name in report.curves)
    page = _template().render(
        runs=list(zip(names, cycle(COLOURS), reports)),
        curves={m: draw_curves([report.curves.get(m, []) for report in reports]) for m in measures},
        differences=differing_settings(reports),
        flatten=flatten,
    )
    # A file name need not be valid UTF-8.
    write_bytes(out, page.encode(errors="replace"))
    log.info("Wrote %s.", out)


def differing_settings(reports: Sequence[RunReport]) -> dict[str, list[Any]]:
    settings = [flatten(report.config) for report in reports]
    # A method's own keys are absent from the settings of another.
    keys = [key for key in FIELDS if key != "run.dir"]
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
