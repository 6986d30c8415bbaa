"""A study's tables, and their plot."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dcfast.artifacts.files import write_bytes
from dcfast.evaluation.results import pretraining_note
from dcfast.reports.plots import COLOURS, as_png
from dcfast.study.design import Cell, Study
from dcfast.study.outcomes import Estimate, Outcome, estimate, paired_gaps, values_of

Results = Mapping[str, Mapping[int, Outcome]]

SEEN = "share_seen_in_pretraining"
HEADINGS = {"knn": "kNN", "untrained": "kNN untrained", "rank": "effective rank"}
# Runs that start from weights also have these.
FEW_LABELS = {"few_labels": "5 labels a class", "few_labels_untrained": "the same at the start"}
LEGEND = (
    "Accuracies are top-1 percentages, as the mean ± the standard deviation over seeds. A gain is "
    "the mean difference, seed by seed, from the nearest row above that has none, ± its 95% "
    "interval. Minutes include the target stage and the adapter, and not the teachers' pass."
)


def write_tables(study: Study, results: Results) -> str:
    """Write every file, and return the Markdown."""
    scores = ["knn", *study.evaluations]
    rows = [_row(cell, results, scores) for cell in study.cells]
    seen = {row["row"]: pretraining_note(row[SEEN]) for row in rows if row["seeds"]}
    # The headings say where pre-training images were scored or, if the rows differ, their names do.
    where = next(iter(seen.values())) if len(set(seen.values())) == 1 else ""
    notes = {} if where else {label: f" (scored{note})" for label, note in seen.items() if note}
    markdown = _markdown(rows, scores, where, notes)
    each_run = [
        {"row": label, "seed": seed, **outcome}
        for label, runs in results.items()
        for seed, outcome in runs.items()
    ]
    write_bytes(study.folder / "table.md", markdown.encode())
    write_bytes(study.folder / "table.csv", _csv([_flat(row) for row in rows]))
    write_bytes(study.folder / "runs.csv", _csv(each_run))
    plot = draw_study(study.cells, results, scores[-1], where, notes)
    write_bytes(study.folder / "plot.png", plot)
    return markdown


def _row(cell: Cell, results: Results, scores: Sequence[str]) -> dict[str, Any]:
    runs, baseline = results[cell.label], results.get(cell.against or "", {})
    row: dict[str, Any] = {"row": cell.label, "against": cell.against, "seeds": len(runs)}
    row[SEEN] = max(values_of(runs, SEEN).values(), default=None)
    for figure in (*scores, "untrained", *FEW_LABELS, "rank", "minutes"):
        row[figure] = estimate(list(values_of(runs, figure).values()))
        if figure in scores:
            row[f"{figure}_gain"] = estimate(paired_gaps(runs, baseline, figure))
    return row


def _markdown(
    rows: Sequence[Mapping[str, Any]], scores: Sequence[str], where: str, notes: Mapping[str, str]
) -> str:
    few = {name: title for name, title in FEW_LABELS.items() if any(row[name] for row in rows)}
    plain = ("untrained", *few, "rank", "minutes")
    headings = ["", "seeds"]
    for score in scores:
        headings += [HEADINGS.get(score, score) + where, "gain"]
    headings += [title + where for title in (HEADINGS["untrained"], *few.values())]
    lines = [[*headings, HEADINGS["rank"], "minutes"]]
    lines.append(["---", *["--:"] * (len(lines[0]) - 1)])
    for row in rows:
        label = re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", " ".join(row["row"].split()))
        cells = [label + notes.get(row["row"], ""), str(row["seeds"])]
        for score in scores:
            level, gain = row[score], row[f"{score}_gain"]
            cells.append(_shown(f"{level.mean:.2f}", level.deviation) if level else "")
            cells.append(_shown(f"{gain.mean:+.2f}", gain.margin) if gain else "")
        lines.append([*cells, *(f"{row[name].mean:.1f}" if row[name] else "" for name in plain)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{LEGEND}\n"


def _shown(mean: str, spread: float | None) -> str:
    return mean if spread is None else f"{mean} ± {spread:.2f}"


def _flat(row: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, Estimate):
            flat |= {name: value.mean, f"{name}_sd": value.deviation, f"{name}_ci95": value.margin}
        elif value is not None:
            flat[name] = value
    return flat


def _csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4)
    # A spreadsheet would run a label that starts as a formula does.
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


ROW_INCHES, MOST_INCHES = 0.3, 100
LONGEST_LABEL = 60


def draw_study(
    cells: Sequence[Cell], results: Results, score: str, where: str, notes: Mapping[str, str]
) -> bytes:
    """`where` follows the score's name, and `notes` follow the labels of their rows."""
    height = min(1.2 + ROW_INCHES * len(cells), MOST_INCHES)
    figure = Figure(figsize=(10, height), layout="constrained")
    levels, gains = figure.subplots(1, 2, sharey=True)
    for row, cell in enumerate(cells):
        runs, baseline = results[cell.label], results.get(cell.against or "", {})
        _draw_row(levels, row, list(values_of(runs, score).values()), "deviation")
        _draw_row(gains, row, paired_gaps(runs, baseline, score), "margin")
    labels = [cell.label[:LONGEST_LABEL] + notes.get(cell.label, "") for cell in cells]
    levels.set_yticks(range(len(cells)), labels, parse_math=False)
    levels.set_xlabel(f"{score} top-1{where} (%):\neach seed, and mean ± sd")
    levels.set_ylim(len(cells) - 0.5, -0.5)
    gains.set_xlabel("gain over the baseline, with its 95% interval")
    gains.axvline(0, color="black", linewidth=0.8)
    for axes in (levels, gains):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return as_png(figure)


def _draw_row(axes: Axes, row: int, values: Sequence[float], spread: str) -> None:
    if found := estimate(values):
        axes.plot(values, [row] * len(values), ".", color="0.6")
        axes.errorbar(found.mean, row, xerr=getattr(found, spread), fmt="o", color=COLOURS[0])
