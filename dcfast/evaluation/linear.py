"""The linear probe: one layer on frozen features, at many learning rates in one pass."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dcfast.config.schema import OptimizerSettings
from dcfast.engine.schedule import BASE_BATCH_SIZE
from dcfast.engine.task import Task, Tensors
from dcfast.evaluation.labelled import Labelled, accuracy, share_of_each_class
from dcfast.evaluation.session import Session
from dcfast.evaluation.stored_features import frozen_features
from dcfast.runtime.world import World
from dcfast_loaders.order import epoch_order

log = logging.getLogger(__name__)

SWEPT_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)
CHOOSING_SHARE = 0.1
# A small data set's epochs are too few steps for any rate to converge.
FEWEST_STEPS = 500
PAPER_RATE, PAPER_LAST_RATE = 1e-3, 1e-6
LOG_LINES = 10


class Standardise(nn.Module):
    """Gives each column of `rows` zero mean and unit variance. A probe on top is still linear."""

    mean: Tensor
    std: Tensor

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        std, mean = torch.std_mean(rows, 0, correction=0)
        self.register_buffer("mean", mean)
        # A column that hardly varied here must not dominate where it does.
        self.register_buffer("std", std.clamp(min=max(0.01 * float(std.mean()), 1e-12)))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.std


class Probes(Task):
    """A classifier for each rate, and in a sweep a twin of each that skips the held-out rows.

    The twins choose the rate, and the classifier that is scored has still learnt from every row.
    """

    gains: Tensor

    def __init__(self, rows: Tensor, classes: int, rates: tuple[float, ...], world: World) -> None:
        super().__init__()
        self._world, self._shape = world, (2 if len(rates) > 1 else 1, len(rates), classes)
        self.standardise = Standardise(rows)
        self.weight = nn.Parameter(torch.zeros(*self._shape, rows.shape[1]))
        self.bias = nn.Parameter(torch.zeros(self._shape))
        # Adam ignores a gradient's size, so a gain on a classifier's output multiplies its rate.
        self.register_buffer("gains", torch.tensor(rates)[:, None] / rates[0])

    def inputs(self, batch: list[Tensor], step: int) -> list[Tensor]:
        return [rows.to(self._world.device) for rows in batch]

    def forward(self, features: Tensor, labels: Tensor, held_out: Tensor) -> Tensors:
        flat = F.linear(self.standardise(features), self.weight.flatten(0, 2), self.bias.flatten())
        scores = flat.unflatten(1, self._shape) * self.gains
        wanted = labels.view(-1, 1, 1, 1).expand(-1, *self._shape[:2], 1)
        errors = (scores.logsumexp(3) - scores.gather(3, wanted)[..., 0]).mean(2)
        return {"error": errors[:, 0] + errors[:, 1:].sum(1) * ~held_out}

    def losses(self, outputs: Tensors) -> Tensors:
        return {"loss": self._world.mean_of_rows(outputs["error"]) / self._shape[0]}

    @torch.no_grad()
    def scores(self, features: Tensor, rate: int, *, twin: bool = False) -> Tensor:
        rows = self.standardise(features.to(self._world.device))
        scores = F.linear(rows, self.weight[int(twin), rate], self.bias[int(twin), rate])
        return (scores * self.gains[rate]).cpu()


@dataclass(frozen=True)
class RowBatches:
    columns: list[Tensor]
    batch_size: int
    seed: int
    world: World

    @property
    def steps_per_epoch(self) -> int:
        # Unreadable images can leave fewer rows than a batch.
        return max(1, len(self.columns[0]) // self.batch_size)

    def epoch(self, epoch: int, start_step: int = 0) -> Iterator[list[Tensor]]:
        order = torch.from_numpy(epoch_order(len(self.columns[0]), self.seed, epoch))
        for rows in order.split(self.batch_size)[start_step : self.steps_per_epoch]:
            yield [column[rows[self.world.rank :: self.world.size]] for column in self.columns]


def evaluate_linear(session: Session, data: Labelled) -> dict[str, Any]:
    config, world = session.config, session.world
    train, test = frozen_features(session, data.train, data.test)
    labels = train.labels(data.train)
    paper = config.eval.protocol == "paper"
    rates = (PAPER_RATE,) if paper else SWEPT_RATES
    held_out = torch.zeros(len(labels), dtype=torch.bool)
    held_out[share_of_each_class(labels.numpy(), CHOOSING_SHARE, config.run.seed)] = True

    probes = Probes(train.values, len(data.classes), rates, world)
    batch_size = config.train.batch_size
    batches = RowBatches([train.values, labels, held_out], batch_size, config.run.seed, world)
    steps = session.total_steps(batches)
    if not paper and not config.eval.steps:
        steps = max(steps, FEWEST_STEPS)
    adam = OptimizerSettings(
        name="adamw", lr=rates[0] * BASE_BATCH_SIZE / batch_size, weight_decay=0.0, loss_scale=1.0
    )
    # The loop may shard or wrap what it trains, so a plain copy is scored.
    weights = session.train(
        Probes(train.values, len(data.classes), rates, world),
        batches,
        total_steps=steps,
        optimizer=adam,
        decay_to=PAPER_LAST_RATE / PAPER_RATE if paper else 0.0,
        log_every=max(config.run.log_every, steps // LOG_LINES),
    )
    probes.to(world.device).load_state_dict(weights)

    length = f"{steps} steps ({steps / batches.steps_per_epoch:.4g} epochs)"
    details: dict[str, Any]
    if paper:
        best, details = 0, {}
        protocol = f"linear probe, the paper's: {length}, the rate falling from 1e-3 to 1e-6"
    else:
        best, details = _choose(probes, train.values[held_out], labels[held_out])
        protocol = f"linear probe, fast: {length}, the rate chosen on held-out training images"
    scored = accuracy(probes.scores(test.values, best), test.labels(data.test))
    return {"protocol": protocol, **scored, "rate": rates[best], **details}


def _choose(probes: Probes, features: Tensor, labels: Tensor) -> tuple[int, dict[str, Any]]:
    trials = []
    for index, rate in enumerate(SWEPT_RATES):
        scores = probes.scores(features, index, twin=True)
        top1, loss = accuracy(scores, labels)["top1"], float(F.cross_entropy(scores, labels))
        trials.append({"rate": rate, "top1": top1, "loss": loss})
    best = min(trials, key=lambda trial: (-trial["top1"], trial["loss"]))
    log.info("The best rate on %d held-out training images is %g.", len(labels), best["rate"])
    return trials.index(best), {"held_out_images": len(labels), "held_out": trials}
