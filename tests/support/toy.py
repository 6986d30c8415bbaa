"""A task small enough to train by hand beside the engine."""

import torch
from torch import nn

from dcfast.artifacts.checkpoints import Checkpoints
from dcfast.engine.plan import Plan
from dcfast.engine.settings import (
    CheckpointSettings,
    EngineSettings,
    OptimizerSettings,
    TrainSettings,
)
from dcfast.engine.task import Task
from dcfast_kernels import whitening_loss
from dcfast_loaders import Batch


def toy_network():
    """Its two matrices' norms are 100 times apart, and no size divides evenly among ranks."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(7, 11, bias=False), nn.BatchNorm1d(11), nn.Tanh(), nn.Linear(11, 5, bias=False)
    )
    network[3].weight.data *= 100 * network[0].weight.norm() / network[3].weight.norm()
    return network


def toy_views(step, rows):
    first, noise = torch.randn(2, rows, 7, generator=torch.Generator().manual_seed(step))
    return [first, first + noise]


class ToyTask(Task):
    def __init__(self, world):
        super().__init__()
        self.network, self.world = toy_network(), world

    def forward(self, first, second):
        return {"first": self.network(first), "second": self.network(second)}

    def losses(self, outputs):
        loss = whitening_loss(outputs["first"], outputs["second"], group=self.world.group)
        return {"loss": loss, "whitening": loss}


class ToyBatches:
    """`poisoned` steps, counted from 1, have a NaN on the last rank."""

    steps_per_epoch = 1

    def __init__(self, rows, world, poisoned=()):
        self.rows, self.world, self.poisoned = rows, world, poisoned

    def epoch(self, epoch, start_step=0):
        views = [view[self.world.rank :: self.world.size] for view in toy_views(epoch, self.rows)]
        if epoch + 1 in self.poisoned and self.world.rank == self.world.size - 1:
            views[0][0, 0] = torch.nan
        yield Batch(views, torch.arange(len(views[0])), None)


def toy_plan(folder, steps, *, stage=0, train=None, **optimizer):
    folder.mkdir(parents=True, exist_ok=True)
    return Plan(
        name="toy",
        total_steps=steps,
        warmup_steps=0,
        train=TrainSettings(**{"batch_size": 256, **(train or {})}),
        optimizer=OptimizerSettings(loss_scale=1.0, **optimizer),
        checkpoints=Checkpoints(folder, "toy"),
        metrics=folder / "metrics.jsonl",
        saving=CheckpointSettings(),
        seed=0,
        log_every=1,
        engine=EngineSettings(zero_stage=stage),
    )
