"""The linear probe: one layer on frozen features, at many learning rates in one pass."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dcfast.engine.plan import BASE_BATCH_SIZE
from dcfast.engine.settings import OptimizerSettings
from dcfast.engine.task import Task, Tensors
from dcfast.evaluation.accuracy import Predictions, classification_scores
from dcfast.evaluation.context import Evaluation
from dcfast.evaluation.features import (
    BLOCK_ROWS,
    Features,
    frozen_features,
    reload_in_half_precision,
)
from dcfast.evaluation.labelled import Labelled, share_of_each_class
from dcfast.export.classifier_file import PlainHead, linear_layer
from dcfast.models.adapter import Adapted, BothFeatures
from dcfast.models.onednn import scores_by_class
from dcfast.runtime.world import World
from dcfast_loaders import Split, epoch_order, free_memory, to_device

log = logging.getLogger(__name__)

SWEPT_LEARNING_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)
HELD_OUT_SHARE = 0.1
# On fewer images most learning rates tie, and chance picks among the rest.
FEWEST_HELD_OUT = 20
DEFAULT_LEARNING_RATE = 1e-2
# A small data set's epochs are too few steps for any learning rate to converge.
FEWEST_STEPS = 500
PAPER_LEARNING_RATE, PAPER_LAST_LEARNING_RATE = 1e-3, 1e-6
LOG_LINES = 10
# Classifiers run a few at a time, so that their scores stay in a CPU's cache.
CPU_SCORES = 2**20
# The rest of a GPU's free memory is left to the classifiers and their optimiser.
DEVICE_MEMORY_SHARE = 0.5


class Standardise(nn.Module):
    """Gives each column zero mean and unit variance over every rank's `rows`.

    A probe on top is still linear.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, rows: Tensor, world: World) -> None:
        super().__init__()
        # In float64, the sum of squares keeps the variance however large the mean is.
        sums = torch.zeros(3, rows.shape[1], dtype=torch.float64, device=world.device)
        for block in rows.split(BLOCK_ROWS // 2):
            block = block.to(world.device, torch.float64)
            sums[0] += len(block)
            sums[1] += block.sum(0)
            sums[2] += block.square().sum(0)
        count, total, squares = world.all_reduce_sum(sums)
        mean = total / count
        std = (squares / count - mean.square()).clamp(min=0).sqrt().float()
        self.register_buffer("mean", mean.float())
        # A column that hardly varied here must not dominate where it does.
        self.register_buffer("std", std.clamp(min=max(0.01 * float(std.mean()), 1e-12)))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean).div_(self.std)


class Probes(Task):
    """A classifier for each learning rate, and in a sweep a twin that skips the held-out rows.

    They take standardised features. The twins choose the learning rate, and the classifier that
    is scored has still learnt from every row.
    """

    gains: Tensor

    def __init__(
        self, width: int, classes: int, learning_rates: tuple[float, ...], world: World
    ) -> None:
        super().__init__()
        self._world = world
        self._shape = (2 if len(learning_rates) > 1 else 1, len(learning_rates), classes)
        self.weight = nn.Parameter(torch.zeros(*self._shape, width))
        self.bias = nn.Parameter(torch.zeros(self._shape))
        # Adam ignores a gradient's size, so a gain on the output multiplies the learning rate.
        self.register_buffer("gains", torch.tensor(learning_rates)[:, None] / learning_rates[0])

    def inputs(self, batch: list[Tensor], step: int) -> list[Tensor]:
        return batch

    def forward(self, features: Tensor, labels: Tensor, weights: Tensor) -> Tensors:
        """`weights` holds each row's weight in the classifiers' loss, and then in the twins'."""
        features, classes = features.float(), self._shape[2]
        together = math.prod(self._shape[:2])
        if features.is_cpu:
            together = max(1, CPU_SCORES // max(1, len(features) * classes))
        parts = (
            self.weight.flatten(0, 1),
            self.bias.flatten(0, 1),
            self.gains.repeat(self._shape[0], 1),
        )
        groups = []
        for weight, bias, gains in zip(*(part.split(together) for part in parts), strict=True):
            # With the rows last, a softmax over a few classes still fills the vector registers.
            flat = scores_by_class(weight.flatten(0, 1), features)
            scores = (flat.unflatten(0, bias.shape) + bias[..., None]) * gains[..., None]
            groups.append(F.cross_entropy(scores, labels.expand(len(bias), -1), reduction="none"))
        errors = torch.cat(groups).unflatten(0, self._shape[:2]).mean(1).T
        return {"error": (errors * weights[:, : self._shape[0]]).sum(1)}

    def losses(self, outputs: Tensors) -> Tensors:
        return {"loss": self._world.mean_of_rows(outputs["error"]) / self._shape[0]}

    @torch.no_grad()
    def scores(self, features: Tensor, classifier: int, *, twin: bool = False) -> Tensor:
        rows = features.to(self._world.device).float()
        chosen = int(twin), classifier
        scores = F.linear(rows, self.weight[chosen], self.bias[chosen])
        return (scores * self.gains[classifier]).cpu()

    @torch.no_grad()
    def folded(self, classifier: int, standardise: Standardise) -> nn.Linear:
        """One layer that gives this classifier's scores from features as the encoder gives them."""
        gain = self.gains[classifier].double()
        weight = (gain * self.weight[0, classifier] / standardise.std).float()
        # From the rounded weight, so that a large mean cancels against the same numbers.
        bias = gain * self.bias[0, classifier] - weight.double() @ standardise.mean.double()
        return linear_layer(weight, bias.float())


class FeatureBatches:
    """Batches that are the same on any number of ranks, though each rank holds only its share.

    The split is laid out in a table with a column for each place in the batch, and an epoch
    shuffles each column. A rank holds the images of columns `rank::size`, so no feature is sent
    anywhere and shapes never change. A cell without an image has no weight in the loss.
    """

    def __init__(
        self,
        share: Features,
        split: Split,
        held_out: Tensor,
        batch_size: int,
        seed: int,
        world: World,
    ) -> None:
        self.steps_per_epoch = -(-len(split) // batch_size)
        self._batch_size, self._seed, self._world = batch_size, seed, world
        cells = self.steps_per_epoch * batch_size
        self._values = (
            share.values if len(share) else share.values.new_zeros(1, share.values.shape[1])
        )
        self._rows = torch.zeros(cells, dtype=torch.int64)
        self._rows[share.indices] = torch.arange(len(share))
        self._labels = torch.zeros(cells, dtype=torch.int64)
        self._labels[share.indices] = share.labels(split)
        self._weights = torch.zeros(cells, 2)
        counted = torch.stack([torch.ones(len(share)), (~held_out[share.indices]).float()], 1)
        self._weights[share.indices] = counted * cells / len(split)

    def epoch(self, epoch: int, start_step: int = 0) -> Iterator[list[Tensor]]:
        world, size = self._world, self._batch_size
        draws = epoch_order(len(self._rows), self._seed, epoch).reshape(-1, size)
        table = torch.from_numpy(draws.argsort(0) * size + np.arange(size))
        cells = table[start_step:, world.rank :: world.size].contiguous()
        rows = to_device(self._rows[cells], self._values.device)
        labels = to_device(self._labels[cells], world.device)
        weights = to_device(self._weights[cells], world.device)
        for step in range(len(cells)):
            features = to_device(self._values.index_select(0, rows[step]), world.device)
            yield [features, labels[step], weights[step]]


def evaluate_linear(evaluation: Evaluation, data: Labelled) -> dict[str, Any]:
    """An adapted encoder gets a second probe on its backbone, for timm and torchvision."""
    encoder = evaluation.encoder
    if not isinstance(encoder.network, Adapted):
        result, head = _probe(evaluation, data, slice(None))
        return result | {"classifier": evaluation.classifier(head, data.classes)}
    network = BothFeatures(encoder.network)
    both = replace(evaluation, encoder=replace(encoder, network=network))
    result, head = _probe(both, data, network.adapted_columns)
    log.info("The same probe follows, on the backbone's own features.")
    alone, plain_head = _probe(
        replace(both, task="backbone", loggers=()), data, network.own_columns, again=True
    )
    classifier = replace(
        evaluation.classifier(head, data.classes),
        without_adapter=PlainHead(plain_head, alone["top1"], result["top1"]),
    )
    return result | {"top1_without_adapter": alone["top1"], "classifier": classifier}


def _probe(
    evaluation: Evaluation, data: Labelled, columns: slice, *, again: bool = False
) -> tuple[dict[str, Any], nn.Linear]:
    config, world = evaluation.config, evaluation.world
    batch_size, paper = config.train.batch_size, config.eval.protocol == "paper"
    train, test = frozen_features(evaluation, data.train, data.test, period=batch_size, again=again)
    train, test = train.columns(columns), test.columns(columns)
    standardise = Standardise(train.values, world)
    indices, width = train.indices, train.values.shape[1]
    # Half the size leaves room for sixteen classifiers and their optimiser.
    del train
    train = reload_in_half_precision(
        evaluation, indices, width, lambda rows: standardise(rows[:, columns])
    )
    if fits_on_device(train.values, world.device):
        train = Features(train.values.to(world.device), train.indices)

    held_out = _held_out(data.train, config.run.seed)
    learning_rates: tuple[float, ...]
    if paper:
        learning_rates, how = (PAPER_LEARNING_RATE,), "falling from 1e-3 to 1e-6"
    elif held_out.sum() < FEWEST_HELD_OUT:
        learning_rates = (DEFAULT_LEARNING_RATE,)
        how = f"{DEFAULT_LEARNING_RATE:g}, since there are too few labels to choose one"
    else:
        learning_rates, how = SWEPT_LEARNING_RATES, "chosen on held-out training images"

    batches = FeatureBatches(train, data.train, held_out, batch_size, config.run.seed, world)
    steps = evaluation.total_steps(batches)
    if not paper and not config.eval.steps:
        steps = max(steps, FEWEST_STEPS)
    adam = OptimizerSettings(
        name="adamw",
        lr=learning_rates[0] * BASE_BATCH_SIZE / batch_size,
        batch_power=1.0,
        weight_decay=0.0,
        loss_scale=1.0,
    )
    weights = evaluation.train(
        Probes(width, len(data.classes), learning_rates, world),
        batches,
        total_steps=steps,
        optimizer=adam,
        decay_to=PAPER_LAST_LEARNING_RATE / PAPER_LEARNING_RATE if paper else 0.0,
        log_every=max(config.run.log_every, steps // LOG_LINES),
        static_shapes=True,
    )
    # The loop may shard or wrap what it trains, so a plain copy is scored.
    probes = Probes(width, len(data.classes), learning_rates, world)
    probes.load_state_dict(weights, assign=True)
    probes.to(world.device)

    best = 0
    trials: dict[str, Any] = {}
    if len(learning_rates) > 1:
        best, trials = _choose(probes, train, data.train, held_out, world)
    # The layer that is stored is the one that is scored.
    head = probes.folded(best, standardise)
    scores = (
        (head(rows.values.to(world.device)), rows.labels(data.test)) for rows in test.blocks()
    )
    name = "the paper's" if paper else "fast"
    length = f"{steps} steps ({steps / batches.steps_per_epoch:.4g} epochs)"
    result = {
        "protocol": f"linear probe, {name}: {length}, the learning rate {how}",
        "rate": learning_rates[best],
        **trials,
        **classification_scores(Predictions.from_scores(scores, world), data.classes),
    }
    return result, head


def fits_on_device(values: Tensor, device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    torch.cuda.empty_cache()
    return values.nbytes <= DEVICE_MEMORY_SHARE * free_memory(device)


def _held_out(split: Split, seed: int) -> Tensor:
    """A class's only image is never held out, since no twin could then learn that class."""
    labels = np.asarray(split.labels)
    chosen = share_of_each_class(labels, HELD_OUT_SHARE, seed)
    held_out = torch.zeros(len(labels), dtype=torch.bool)
    held_out[chosen[np.bincount(labels)[labels[chosen]] > 1]] = True
    return held_out


def _choose(
    probes: Probes, share: Features, split: Split, held_out: Tensor, world: World
) -> tuple[int, dict[str, Any]]:
    totals = torch.zeros(len(SWEPT_LEARNING_RATES), 3, dtype=torch.float64)
    for block in share.blocks():
        kept = held_out[block.indices]
        rows, labels = block.values[kept.to(block.values.device)], block.labels(split)[kept]
        for classifier, total in enumerate(totals):
            scores = probes.scores(rows, classifier, twin=True)
            total[0] += len(labels)
            total[1] += (scores.argmax(1) == labels).sum()
            total[2] += F.cross_entropy(scores, labels, reduction="sum")
    sums = world.all_reduce_sum(totals.to(world.device)).tolist()
    trials = [
        {"rate": learning_rate, "top1": 100 * right / images, "loss": loss / images}
        for learning_rate, (images, right, loss) in zip(SWEPT_LEARNING_RATES, sums, strict=True)
    ]
    best, images = min(trials, key=lambda trial: (-trial["top1"], trial["loss"])), int(sums[0][0])
    log.info("The best learning rate on %d held-out training images is %g.", images, best["rate"])
    return trials.index(best), {"held_out_images": images, "held_out": trials}
