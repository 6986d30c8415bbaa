"""What the GPU check found, as Markdown that the docs can take."""

import json
from fnmatch import fnmatchcase
from typing import NamedTuple

from closing_table import Row, figures, markdown


class Goal(NamedTuple):
    work: str
    subject: str
    """A pattern for the benchmark's subject."""
    peer: str
    """A pattern for the rows to compare with, whose fastest counts. Empty for a speed."""
    least: float


GOALS = [
    Goal("whitening in a graph, against the peer", "in a graph: whitening *×4096", "lightly", 10),
    Goal("coloring in a graph, against the peer", "in a graph: coloring-dense *", "formula", 8),
    Goal("whitening, against the compiled peer", "whitening 256×4096", "*-compiled", 2),
    Goal("coloring, against the compiled peer", "coloring-dense 256×4096", "*-compiled", 2),
    Goal("a step of r18_cifar10, against lightly's loop", "step of r18_cifar10 *", "lightly*", 5),
    Goal("the same, against the floor", "step of r18_cifar10 *", "floor", 1 / 1.15),
    Goal("Barlow Twins on ViT-S/16, images a second", "step of vit_s16 *", "", 2600),
]


def report(results, work):
    rows = [row for name in results for row in read_rows(work / f"{name}.json")]
    parts = [
        [name, found["status"], found["passed"], found["seconds"], "; ".join(found["skipped"])]
        for name, found in results.items()
    ]
    machines = {}
    for name, found in results.items():
        machines.setdefault(found["machine"], []).append(name)
    sections = [
        *(f"{', '.join(names)}: {machine}" for machine, names in machines.items()),
        markdown(["part", "result", "tests passed", "seconds", "skipped"], parts),
        markdown(["goal on an H100", "at least", "here"], [score(goal, rows) for goal in GOALS]),
        *([figures(rows)] if rows else []),
    ]
    return "\n\n".join(sections) + "\n"


def read_rows(path):
    # pytest-benchmark leaves the file empty if it is stopped before its first figure.
    text = path.read_text() if path.exists() else ""
    noted = [entry["extra_info"] for entry in json.loads(text)["benchmarks"]] if text else []
    return [Row(*map(entry.get, Row._fields)) for entry in noted if "subject" in entry]


def score(goal, rows):
    alike = [row for row in rows if fnmatchcase(row.subject, goal.subject)]
    ours = [row.throughput for row in alike if not row.peer]
    peers = [row.throughput for row in alike if fnmatchcase(row.implementation, goal.peer)]
    shown = "{:.2f}×".format if goal.peer else "{:,.0f}".format
    if not ours or (goal.peer and not peers):
        return [goal.work, shown(goal.least), "not measured"]
    return [goal.work, shown(goal.least), shown(ours[0] / max(peers, default=1))]
