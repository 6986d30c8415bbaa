"""Line plots. They hold none of the user's text, which stays in the page, where it is escaped."""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import torch
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from torch import Tensor

from dcfast.runs.comparison import MEASURES, ROLES, rows_by_role

COLOURS = [to_hex(colormaps["tab10"](number)) for number in range(10)]
DPI = 130
# Up to this many points, each is marked. A line alone would hide a curve of one point.
MARKED_POINTS = 30
SPECTRUM_RANGE = 1e-5

Curve = Sequence[tuple[int, float]]


def as_png(figure: Figure) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI)
    return png.getvalue()


def draw_curves(curves: Sequence[Curve]) -> bytes:
    """One measure against the step, with a curve, perhaps empty, for each run."""
    figure = Figure(figsize=(3.6, 2.4), layout="constrained")
    axes = figure.subplots()
    for curve, colour in zip(curves, cycle(COLOURS)):
        if curve:
            marker = "." if len(curve) <= MARKED_POINTS else ""
            axes.plot(*zip(*curve, strict=True), color=colour, marker=marker, linewidth=1.2)
    axes.set_xlabel("step")
    axes.locator_params(axis="x", nbins=5, integer=True)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return as_png(figure)


def draw_comparison(summary: Mapping[str, Any]) -> bytes:
    """A run's closing table as accuracy against time, or nothing if it compared no encoders."""
    rows, costs = rows_by_role(summary.get("comparison") or {}), summary.get("encoders")
    if not (rows and costs):
        return b""
    figure = Figure(figsize=(3.6 * len(rows["start"]) + 3.4, 3.2), layout="constrained")
    (panels,) = figure.subplots(1, len(rows["start"]), squeeze=False)
    for axes, (measure, first) in zip(panels, rows["start"].items(), strict=True):
        cost = costs.get("result", costs["start"])
        label = f"the result, {cost['megabytes']:.0f} MB"
        axes.plot(cost["milliseconds"], first["end"], "k*", markersize=13, label=label)
        for (role, own), colour in zip(rows.items(), cycle(COLOURS)):
            row, cost = own[measure], costs[role]
            # The bar is the paired interval, so it reaches the result's level only in a tie.
            low, high = (row["end"] - gain for gain in reversed(row["interval"]))
            axes.vlines(cost["milliseconds"], low, high, color=colour)
            label = f"{ROLES[role]}, {cost['megabytes']:.0f} MB"
            axes.plot(cost["milliseconds"], row["start"], "o", color=colour, label=label)
        axes.axhline(first["end"], color="black", linewidth=0.6, linestyle=":")
        axes.set(title=MEASURES[measure], xlabel="milliseconds an image", ylabel="top-1 (%)")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return as_png(figure)


def draw_spectra(matrices: Mapping[str, Tensor]) -> bytes:
    figure = Figure(figsize=(4.4, 3.9), layout="constrained")
    axes = figure.subplots()
    styles = {"C": ("#b2182b", "-"), "E": ("#222222", "--"), "W": ("#2166ac", "-")}
    spectra = {name: torch.linalg.svdvals(matrix) for name, matrix in matrices.items()}
    floor = SPECTRUM_RANGE * max(1.0, *(float(values[0]) for values in spectra.values()))
    for name, values in spectra.items():
        colour, dashes = styles[name]
        ranks = range(1, len(values) + 1)
        axes.loglog(ranks, values.clamp(min=floor / 10).numpy(), dashes, color=colour, label=name)
    axes.set_ylim(bottom=floor)
    axes.set(title="Their spectra", xlabel="direction", ylabel="singular value")
    axes.grid(alpha=0.25)
    axes.legend()
    return as_png(figure)
