"""A study's picture: each row's score, and its gain over its baseline."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dcfast.reports.plots import COLOURS, as_png
from dcfast.study.design import Cell
from dcfast.study.outcomes import Outcome, estimate, paired_gaps, values_of

ROW_INCHES, MOST_INCHES = 0.3, 100
LONGEST_LABEL = 60


def draw_study(
    cells: Sequence[Cell],
    results: Mapping[str, Mapping[int, Outcome]],
    score: str,
    where: str,
    notes: Mapping[str, str],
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
