"""A run's matrices C, E and W, as its last checkpoint gives them."""

from itertools import islice

import torch
from torch import Tensor

from dcfast.data import open_data, training_loader
from dcfast.engine.learner import under
from dcfast.errors import UserError
from dcfast.pretraining.task import PretrainTask
from dcfast.runs.folder import RunFolder
from dcfast.runtime.world import World
from dcfast.targets.stage import load_target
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
    task = PretrainTask(config, target, world)
    if not untrained:
        task.load_state_dict(under("model/", folder.checkpoints.load(steps[0]).tensors))
    # An untrained BatchNorm has no statistics yet, so it takes each batch's, as the first step did.
    task.to(world.device).train(untrained)

    whitening = CorrelationAccumulator(config.method.width)
    coloring = CorrelationAccumulator(config.coloring.width)
    split = split or open_data(config).train
    with training_loader(config, split, world, views=config.view_count) as loader:
        for batch in islice(
            loader.epoch(config.train.epochs), -(-IMAGES // config.train.batch_size)
        ):
            outputs = task(*batch.views)
            whitening.update(*outputs["embeddings"].unbind(1)[:2])
            if task.coloring:
                coloring.update(*outputs["colored"].unbind(1))
    colored = {"C": coloring.compute(), "E": target.dense()} if target else {}
    return {name: matrix.cpu() for name, matrix in (colored | {"W": whitening.compute()}).items()}


def entry_correlation(first: Tensor, second: Tensor) -> float:
    """Pearson's correlation between the entries of two matrices."""
    return float(torch.corrcoef(torch.stack([first.flatten(), second.flatten()]).double())[0, 1])
