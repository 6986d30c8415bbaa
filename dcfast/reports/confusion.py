"""A confusion matrix as the report shows it: a table for a few classes, and a picture for many."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dcfast.reports.plots import as_png

MOST_CLASSES_IN_A_TABLE = 25
LISTED = 15
PLOT_POINTS = 330


class ConfusionEntry(NamedTuple):
    label: str
    predicted: str
    images: int
    share: float
    """Of the label's images."""


@dataclass(frozen=True)
class Confusion:
    counts: Mapping[str, Mapping[str, int]]
    """By label, and then by predicted class. Every class has a row, and zeros are left out."""
    recall: Mapping[str, float]

    @property
    def is_table(self) -> bool:
        return len(self.counts) <= MOST_CLASSES_IN_A_TABLE

    @cached_property
    def images(self) -> dict[str, int]:
        return {label: sum(row.values()) for label, row in self.counts.items()}

    @cached_property
    def entries(self) -> list[ConfusionEntry]:
        return [
            ConfusionEntry(label, predicted, images, images / self.images[label])
            for label, row in self.counts.items()
            for predicted, images in row.items()
        ]

    @property
    def commonest_mistakes(self) -> list[ConfusionEntry]:
        wrong = (entry for entry in self.entries if entry.label != entry.predicted)
        return sorted(wrong, key=lambda entry: -entry.images)[:LISTED]

    @property
    def lowest_recall(self) -> list[str]:
        return sorted(self.recall, key=self.recall.__getitem__)[:LISTED]

    def draw(self) -> bytes:
        """A square for each entry, since scaling an image down would lose the single ones."""
        numbers = {name: number for number, name in enumerate(self.counts, 1)}
        entries = sorted(self.entries, key=lambda entry: entry.share)
        figure = Figure(figsize=(6.2, 5.2), layout="constrained")
        axes = figure.subplots()
        squares = axes.scatter(
            [numbers[entry.predicted] for entry in entries],
            [numbers[entry.label] for entry in entries],
            c=[entry.share for entry in entries],
            s=max(1.5, PLOT_POINTS / len(numbers)) ** 2,
            marker="s",
            linewidths=0,
            cmap="Blues",
            norm=PowerNorm(0.5, 0, 1),
        )
        ends = 0.5, len(numbers) + 0.5
        axes.set(xlim=ends, ylim=ends[::-1], aspect="equal")
        axes.set(xlabel="predicted class, by number", ylabel="true class, by number")
        figure.colorbar(squares, label="share of the true class", format=PercentFormatter(1))
        return as_png(figure)
