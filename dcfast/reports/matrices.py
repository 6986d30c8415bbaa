"""Drawing correlation matrices side by side."""

from collections.abc import Mapping

import torch
from matplotlib.figure import Figure
from torch import Tensor

from dcfast.reports.plots import as_png

TITLES = {
    "untrained C": "C before training",
    "C": "C after training",
    "E": "E, the target for C",
    "W": "W, of the method's head",
}
# A corner, since single entries vanish when thousands share a few hundred pixels.
SHOWN = 64
# So that a target of noise still looks blank, and is not stretched into a pattern.
SMALLEST_SCALE = 0.25


def draw_matrices(matrices: Mapping[str, Tensor]) -> bytes:
    """A PNG of each matrix's top-left corner. C shares E's colour scale and order of features."""
    figure = Figure(figsize=(3.3 * len(matrices) + 1.6, 3.9), layout="constrained")
    (row,) = figure.subplots(1, len(matrices), squeeze=False)
    panels = dict(zip(matrices, row, strict=True))
    corners = {name: matrix[:SHOWN, :SHOWN] for name, matrix in matrices.items()}
    groups = [(["W"], 1.0, "")] if "W" in corners else []
    if "E" in corners:
        colored = [name for name in corners if name != "W"]
        rows, columns = _by_strongest_pattern(corners["E"])
        corners |= {name: corners[name][rows][:, columns] for name in colored}
        groups.append((colored, max(SMALLEST_SCALE, float(corners["E"].abs().max())), ", sorted"))
    for names, scale, order in groups:
        for name in names:
            axes, corner = panels[name], corners[name].numpy()
            image = axes.imshow(
                corner, cmap="RdBu_r", vmin=-scale, vmax=scale, interpolation="nearest"
            )
            axes.set(title=TITLES[name], xticks=[], yticks=[])
            axes.set_xlabel(f"the first {len(corner)} of {len(matrices[name])} features{order}")
        figure.colorbar(image, ax=panels[names[-1]], shrink=0.75, label="correlation")
    return as_png(figure)


def _by_strongest_pattern(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Orders of the rows and the columns that put like beside like. A VAE's own means nothing."""
    left, _, right = torch.linalg.svd(matrix)
    return left[:, 0].argsort(), right[0].argsort()
