"""A run's correlation matrices C, E and W, and their picture."""

from collections.abc import Mapping
from functools import partial
from itertools import islice

import torch
from matplotlib.figure import Figure
from torch import Tensor

from dcfast.config.parts import Feeding, Networks
from dcfast.data import open_data
from dcfast.engine.trainer import under
from dcfast.errors import UserError
from dcfast.loading import training_loader
from dcfast.pretraining.task import PretrainTask
from dcfast.pretraining.teacher import stored_targets
from dcfast.reports.plots import as_png
from dcfast.runs.folder import RunFolder, load_target
from dcfast.runtime.world import World
from dcfast_kernels import CorrelationAccumulator
from dcfast_loaders import Split

# Enough for the noise in an entry, 1/√n, to be too faint to see.
IMAGES = 2048


@torch.no_grad()
def run_correlations(
    folder: RunFolder,
    split: Split | None = None,
    world: World | None = None,
    *,
    untrained: bool = False,
) -> dict[str, Tensor]:
    """C and E are left out for a run without coloring. `split` is the run's own unless given.

    `untrained` takes them from the networks as the run began.
    """
    config, world = folder.read_config(), world or World()
    steps = folder.checkpoints.steps()
    if not steps:
        raise UserError(f"{folder.path} has no checkpoint to take C and W from.")
    target = load_target(folder.target) if config.coloring.weight else None
    features = partial(stored_targets, folder)
    task = PretrainTask(Networks.of(config), target, world, teacher_features=features)
    if not untrained:
        task.load_state_dict(under("model/", folder.checkpoints.load(steps[0]).tensors))
    # An untrained BatchNorm has no statistics yet, so it takes each batch's, as the first step did.
    task.to(world.device).train(untrained)

    whitening, coloring = None, CorrelationAccumulator(config.coloring.width)
    split = split or open_data(config.data, rules=folder.read_state().listing_rules).train
    with training_loader(Feeding.of(config), split, world) as loader:
        count = -(-IMAGES // config.train.batch_size)
        for batch in islice(loader.epoch(config.train.epochs), count):
            outputs = task(*task.inputs(batch, 0))
            embeddings = outputs["embeddings"]
            whitening = whitening or CorrelationAccumulator(embeddings.shape[2])
            whitening.update(*embeddings.unbind(1)[:2])
            if task.coloring:
                coloring.update(*outputs["colored"].unbind(1))
    assert whitening is not None
    colored = {"C": coloring.compute(), "E": target.dense()} if target else {}
    return {name: matrix.cpu() for name, matrix in (colored | {"W": whitening.compute()}).items()}


def entry_correlation(first: Tensor, second: Tensor) -> float:
    """Pearson's correlation between the entries of two matrices."""
    return float(torch.corrcoef(torch.stack([first.flatten(), second.flatten()]).double())[0, 1])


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
