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


def instructions():
    return torch.backends.cpu.get_cpu_capability().replace("AVX512", "AVX-512")


def environment():
    cpu = get_cpu_info().get("brand_raw", platform.machine())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in PACKAGES}
    versions = [f"{name} {package.version}" for name, package in found.items() if package]
    return {
        "hardware": f"{cpu} with {instructions()}, {psutil.cpu_count()} cores, "
        f"torch on {torch.get_num_threads()} thread(s); {gpu}",
        "versions": ", ".join([f"Python {platform.python_version()}", *versions]),
    }


def markdown(headings, lines, numbers=()):
    """A table, in which the columns of `numbers` are set to the right."""
    table = Table(box=box.MARKDOWN)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in numbers else "left")
    for line in lines:
        table.add_row(*map(str, line))
    text = io.StringIO()
    Console(file=text, width=1000, markup=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines() if line.strip())


def figures(rows):
    lines = []
    for subject in dict.fromkeys(row.subject for row in rows):
        alike = [row for row in rows if row.subject == subject]
        for row in alike:
            peers = [] if row.peer else [other for other in alike if other.peer]
            ratios = (f"{row.throughput / p.throughput:.2f}× {p.implementation}" for p in peers)
            lines.append(
                [
                    subject,
                    row.implementation,
                    f"{row.seconds * 1e3:,.3f}",
                    f"{row.spread * 1e3:,.3f}",
                    f"{row.throughput:,.0f} {row.unit}/s",
                    "" if row.peak_bytes is None else f"{row.peak_bytes / 2**20:,.1f}",
                    ", ".join(ratios),
                    row.note,
                ]
            )
    numbers = ["median ms", "IQR ms", "throughput", "peak MiB"]
    headings = ["subject", "implementation", *numbers, "speed against each peer", "note"]
    return markdown(headings, lines, numbers)


def render(rows):
    machine = (f"{key}: {value}" for key, value in environment().items())
    return "\n".join([figures(rows), "", *machine, ""])
