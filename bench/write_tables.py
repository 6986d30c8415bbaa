"""Write the marked tables of docs/results.md, and the README's plot, from bench/figures.json."""

import argparse
import json
import re
import statistics
from pathlib import Path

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
    def against(row):
        if not row["peer"]:
            return ""
        speeds = [row[f"peer_{clock}"] / row[f"dcfast_{clock}"] for clock in ("clock", "cpu")]
        if row["peer"] == "import torch":
            return "{:.2f}× / {:.2f}× the time of `import torch`".format(*(1 / s for s in speeds))
        return "{:.2f}× / {:.2f}× as fast as the plain way".format(*speeds)

    rows = read_figures("commands")
    lines = [
        [
            f"`{row['command']}`",
            row["encoder"] or "",
            f"{row['kind']}: {row['images']:,}" if row["images"] else "",
            f"{row['dcfast_clock']:.1f} / {row['dcfast_cpu']:.1f}",
            against(row),
        ]
        for row in rows
    ]
    return table(["command", "encoder", "input", "seconds", "against its peer"], 3, lines, rows)


def benchmarks(name):
    rows, lines = read_figures(name), []
    for (subject,), alike in grouped(rows, "subject").items():
        peers = [row for row in alike if row["peer"]]
        for row in (row for row in alike if not row["peer"]):
            ratios = [
                f"{row['throughput'] / peer['throughput']:.2f}× {peer['implementation']}"
                for peer in peers
            ]
            speed = f"{row['throughput']:,.0f} {row['unit']}"
            lines.append([subject, ", ".join(ratios), f"{1e3 * row['seconds']:,.3f}", speed])
    return table(["work", "speed against each peer", "milliseconds", "a second"], 2, lines, rows)


def with_tables(page):
    def filled(match):
        make = {"time to accuracy": time_to_accuracy, "commands": commands}.get(match[2])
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
    name = "on a CPU" if "no GPU" in machine["hardware"] else "on a GPU"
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
