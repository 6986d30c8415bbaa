"""Write the marked tables of docs/results.md, and the README's plot, from bench/figures.json."""

import argparse
import json
import re
import statistics
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from figures import read_figures, record

DOCS = Path(__file__).parents[1] / "docs"
MARKED = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
CURVES = {
    "small_fast": "dcfast, small_fast",
    "lightly_barlow": "lightly's Barlow Twins, same encoder",
    "lightly_fastsiam": "lightly's FastSiam, same encoder",
    "small_cpu": "dcfast, small_cpu",
}
PLOTTED_DATA = "cifar10-subset"
CLOCKS = "clock", "cpu"
# Each column's arm of the study, and its role in that arm's comparison.
OWN_IMAGES = {
    "the start at 224 pixels": ("default", "own_size"),
    "the teacher at 224 pixels": ("default", "teacher"),
    "the result": ("default", "result"),
    "with `--train.epochs 0`": ("default", "closed_form"),
    "that, with labels hidden": ("no-steps-and-no-labels", "result"),
    "the result's backbone alone": ("default", "backbone"),
}


def grouped(rows, *keys):
    groups = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups


def table(headings, words, lines, rows):
    """The first `words` columns are text. The machines of `rows` follow the table."""
    rule = "|" + "---|" * words + "--:|" * (len(headings) - words)
    head, *body = (f"| {' | '.join(map(str, line))} |" for line in [headings, *lines])
    machines = dict.fromkeys(
        f"{re.sub(r', torch on [^;]*', '', row['hardware'])}. {row['versions']}." for row in rows
    )
    return "\n".join([head, rule, *body, "", *machines, ""])


def time_to_accuracy():
    def cell(runs, name, digits):
        values = [run[name] for run in runs]
        spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 and digits else ""
        return f"{statistics.fmean(values):,.{digits}f}{spread}"

    rows = read_figures("time to accuracy")
    lines = [
        [data, f"`{arm}`", epochs, len(runs), cell(runs, "seconds", 0)]
        + [cell(runs, score, 1) for score in ("knn", "linear")]
        for (data, arm, epochs), runs in sorted(grouped(rows, "data", "arm", "epochs").items())
    ]
    headings = ["images", "arm", "epochs", "seeds", "CPU seconds", "kNN", "linear probe"]
    return table(headings, 2, lines, rows)


def commands():
    def against(own, name, peer):
        speeds = [peer[clock] / own[clock] for clock in CLOCKS]
        if name == "`import torch`":
            return "{:.2f}× / {:.2f}× the time of {}".format(*(1 / s for s in speeds), name)
        scores = f" (top-1 {own['top1']:.1f} against {peer['top1']:.1f})" if "top1" in peer else ""
        return "{:.2f}× / {:.2f}× as fast as {}{}".format(*speeds, name, scores)

    def cell(row, tenth):
        own = row["dcfast"]
        seconds = " / ".join(f"{own[clock]:.1f}" for clock in CLOCKS) + " s"
        if tenth and row["count"]:
            growth = " / ".join(f"{own[c] / tenth['dcfast'][c]:.1f}×" for c in CLOCKS)
            seconds += f", or {growth} a tenth's"
        return "<br>".join([seconds, *(against(own, *peer) for peer in row["peers"].items())])

    rows, lines = read_figures("commands"), []
    processors = sorted({row["instructions"] for row in rows}, reverse=True)
    for (command, encoder, kind), alike in grouped(rows, "command", "encoder", "kind").items():
        found = {(row["instructions"], row["count"]): row for row in alike}
        for count in sorted({row["count"] for row in alike}):
            cells = [
                cell(row, found.get((name, count / 10)))
                if (row := found.get((name, count)))
                else ""
                for name in processors
            ]
            given = f"{kind}: {count:,}" if count else ""
            lines.append([f"`{command}`", encoder or "", given, *cells])
    headings = ["command", "encoder", "input", *(f"with {name}" for name in processors)]
    return table(headings, len(headings), lines, rows)


def own_images():
    def means(arm, role):
        return {
            data: np.mean([run[role] for run in runs], 0)
            for (data,), runs in grouped([r for r in rows if r["arm"] == arm], "data").items()
        }

    rows = read_figures("default run's scores")
    columns = {title: means(*source) for title, source in OWN_IMAGES.items()}
    first = {data: runs[0] for (data,), runs in grouped(rows, "data").items()}
    lines = [
        [data, run["images"], run["pixels"]]
        + ["{:.1f} / {:.1f}".format(*scores[data]) for scores in columns.values()]
        for data, run in first.items()
    ]
    errors = (sum(100 - pair for pair in scores.values()) for scores in columns.values())
    lines.append(
        ["the error rates, summed", "", "", *("{:.0f} / {:.0f}".format(*e) for e in errors)]
    )
    return table(["images", "scored", "pixels", *columns], 1, lines, rows)


def own_times():
    """Of each set's first run, since the others find the teacher's features in the cache."""
    rows = [row for row in read_figures("default run's scores") if row["arm"] == "default"]
    lines = []
    for (data,), runs in grouped(rows, "data").items():
        run = min(runs, key=lambda run: run["seed"])
        stages = run["seconds"]
        waits = sum(stages.values()), stages["teachers"] + stages["first_adapter"]
        each = (run["milliseconds"][role] for role in ("own_size", "teacher", "result"))
        lines.append([data, *(f"{s / 60:.1f}" for s in waits), *(f"{ms:.0f}" for ms in each)])
    headings = ["images", "minutes before scoring", "to the first adapter"]
    costs = ["milliseconds an image: the start", "the teacher", "the result"]
    return table([*headings, *costs], 1, lines, rows)


def benchmarks(name):
    """`name` is a table's, and then after each `; ` the start of some subjects to show."""
    name, *starts = name.split("; ")
    rows = [row for row in read_figures(name) if row["subject"].startswith((*starts,) or "")]
    lines = []
    for (subject,), alike in grouped(rows, "subject").items():
        peers = [row for row in alike if row["peer"]]
        for row in (row for row in alike if not row["peer"]):
            ratios = [
                f"{row['throughput'] / peer['throughput']:.2f}× {peer['implementation']}"
                + (f" ({remarks})" if (remarks := _remarks(peer, but=row["note"])) else "")
                for peer in peers
            ]
            way = "" if row["implementation"] == "dcfast" else f": {row['implementation']}"
            speed = f"{row['throughput']:,.0f} {row['unit']}"
            cells = [subject + way, "<br>".join(ratios), _remarks(row)]
            lines.append([*cells, f"{1e3 * row['seconds']:,.2f}", speed])
    headings = ["work", "speed against each peer", "memory, and notes", "milliseconds", "a second"]
    return table(headings, 3, lines, rows)


def _remarks(row, but=""):
    memory = row["peak_bytes"] and f"{row['peak_bytes'] / 2**20:,.0f} MiB"
    return "; ".join(filter(None, [memory, row["note"] != but and row["note"]]))


def with_tables(page):
    makers = {
        "time to accuracy": time_to_accuracy,
        "commands": commands,
        "own images": own_images,
        "own times": own_times,
    }

    def filled(match):
        make = makers.get(match[2])
        return match[1] + (make() if make else benchmarks(match[2])) + match[3]

    return MARKED.sub(filled, page)


def draw_time_to_accuracy(path):
    rows = [row for row in read_figures("time to accuracy") if row["data"] == PLOTTED_DATA]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    scores = {"knn": "kNN accuracy, %", "linear": "linear probe's accuracy, %"}
    for axes, (score, title) in zip(figure.subplots(1, 2), scores.items(), strict=True):
        for arm, label in CURVES.items():
            by_length = sorted(
                grouped([row for row in rows if row["arm"] == arm], "epochs").items()
            )
            x, y = (
                [statistics.fmean(run[name] for run in runs) for _, runs in by_length]
                for name in ("seconds", score)
            )
            axes.plot(x, y, "o-", label=label)
        axes.set(xscale="log", xlabel="seconds of one CPU core", ylabel=title, ylim=(50, 75))
        axes.set_xticks([10, 30, 100, 300], labels=["10", "30", "100", "300"])
        axes.grid(alpha=0.3)
    axes.legend(loc="lower left", fontsize="small")
    figure.savefig(path, dpi=100)


def add_benchmarks(path):
    """The rows that `pytest bench --benchmark-json=PATH` wrote."""
    found = json.loads(path.read_text(encoding="utf-8"))
    machine = found["machine_info"]["dcfast"]
    processor, gpu = re.fullmatch(r".*(with .*?), .*; (.*)", machine["hardware"]).groups()
    name = processor if gpu == "no GPU" else "on a GPU"
    for row in (entry["extra_info"] for entry in found["benchmarks"]):
        if "subject" in row:
            record(name, {key: row[key] for key in ("subject", "implementation")}, row | machine)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", nargs="*", type=Path, help="pytest-benchmark's files, to add first")
    for path in parser.parse_args().json:
        add_benchmarks(path)
    page = DOCS / "results.md"
    page.write_text(with_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw_time_to_accuracy(DOCS / "time-to-accuracy.png")


if __name__ == "__main__":
    main()
