"""The table that ends a benchmark run, as Markdown that can be pasted into the docs."""

import io
import platform
from importlib import metadata
from typing import NamedTuple

import psutil
import pytest
import torch
from cpuinfo import get_cpu_info
from rich import box
from rich.console import Console
from rich.table import Table

PACKAGES = [
    "dcfast",
    "torch",
    "torchvision",
    "triton",
    "deepspeed",
    "lightly",
    "kornia",
    "nvidia-dali-cuda120",
    "nvidia-dali-cuda130",
    "ffcv",
]


class Row(NamedTuple):
    subject: str
    implementation: str
    peer: bool
    seconds: float  # the median round
    spread: float  # the rounds' interquartile range
    items: int
    unit: str
    peak_bytes: int | None
    note: str

    @property
    def throughput(self):
        return self.items / self.seconds


ROWS = pytest.StashKey[list[Row]]()


def environment():
    cpu = get_cpu_info().get("brand_raw", platform.machine())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in PACKAGES}
    versions = [f"{name} {package.version}" for name, package in found.items() if package]
    return {
        "hardware": f"{cpu}, {psutil.cpu_count()} cores, "
        f"torch on {torch.get_num_threads()} thread(s); {gpu}",
        "versions": ", ".join([f"Python {platform.python_version()}", *versions]),
    }


def render(rows):
    table = Table("subject", "implementation", box=box.MARKDOWN)
    for heading in ("median ms", "IQR ms", "throughput", "peak MiB"):
        table.add_column(heading, justify="right")
    table.add_column("speed against each peer")
    table.add_column("note")
    for subject in dict.fromkeys(row.subject for row in rows):
        alike = [row for row in rows if row.subject == subject]
        for row in alike:
            peers = [] if row.peer else [other for other in alike if other.peer]
            table.add_row(
                subject,
                row.implementation,
                f"{row.seconds * 1e3:,.3f}",
                f"{row.spread * 1e3:,.3f}",
                f"{row.throughput:,.0f} {row.unit}/s",
                "" if row.peak_bytes is None else f"{row.peak_bytes / 2**20:,.1f}",
                ", ".join(
                    f"{row.throughput / p.throughput:.2f}× {p.implementation}" for p in peers
                ),
                row.note,
            )
    text = io.StringIO()
    Console(file=text, width=400, markup=False).print(table)
    lines = [line.rstrip() for line in text.getvalue().splitlines() if line.strip()]
    return "\n".join([*lines, "", *(f"{key}: {value}" for key, value in environment().items()), ""])
