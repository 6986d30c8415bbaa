"""Drawing correlation matrices side by side."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from torch import Tensor

from dcfast.reports.plots import as_png

TITLES = {
    "C": "C, which coloring pulls to E",
    "E": "E, the target",
    "W": "W, of the method's head",
}
# A corner, since single entries vanish when thousands share a few hundred pixels.
SHOWN = 64


def draw_matrices(matrices: Mapping[str, Tensor]) -> bytes:
    """A PNG of each matrix's top-left corner, on one colour scale."""
    figure = Figure(figsize=(3.6 * len(matrices) + 0.8, 3.9), layout="constrained")
    (row,) = figure.subplots(1, len(matrices), squeeze=False)
    for axes, (name, matrix) in zip(row, matrices.items(), strict=True):
        corner = matrix[:SHOWN, :SHOWN].numpy()
        image = axes.imshow(corner, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
        axes.set(title=TITLES[name], xticks=[], yticks=[])
        axes.set_xlabel(f"the first {len(corner)} of {len(matrix)} features")
    figure.colorbar(image, ax=row, shrink=0.8, label="correlation")
    return as_png(figure)
