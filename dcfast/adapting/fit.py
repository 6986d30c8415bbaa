"""One pass over the images that gathers an adapter's covariances, on any number of ranks."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from dcfast.adapting import views
from dcfast.adapting.choice import choose
from dcfast.adapting.features import AdaptedFeatures
from dcfast.adapting.solve import Choice, Moments, Rows, Solver
from dcfast.config.parts import Feeding
from dcfast.config.schema import AdapterSettings
from dcfast.errors import UserError
from dcfast.evaluation.features import (
    FeatureBuffer,
    Features,
    Positions,
    image_batches,
    outputs_of,
    prepared,
)
from dcfast.models.adapter import Adapted, Adapter, BothFeatures, Pooled, choose_blocks
from dcfast.models.backbone import Backbone
from dcfast.runtime.world import World
from dcfast_kernels import CorrelationAccumulator
from dcfast_loaders import Split

# Only these images get views, and are held by every rank.
SAMPLE = 1500


@dataclass(frozen=True)
class Fitted:
    adapter: Adapter
    choice: Choice
    used_labels: bool
    sample: Features
    """The adapter's input for some of the images, on every rank."""
    features: AdaptedFeatures


@dataclass(frozen=True)
class Fitting:
    settings: AdapterSettings
    feeding: Feeding
    split: Split
    labels: Tensor
    """Those that may take part in the choice, and -1 for every other image."""
    teacher: Tensor
    """The teachers' features of each image. Without a teacher it has no columns."""
    world: World

    @torch.no_grad()
    def fit(self, backbone: Backbone, choice: Choice | None = None) -> Fitted:
        """With no `choice`, it makes one. Every rank must call it, and gets the same."""
        world, backend = self.world, self.feeding.kernels
        blank = torch.zeros(1, *self.feeding.spec.image_shape, device=world.device)
        blocks = choose_blocks(backbone.to(world.device).eval(), blank)
        width = sum(block.width for block in blocks)
        order = np.random.RandomState(self.feeding.seed).permutation(len(self.split))
        order = order[: self.settings.images]
        network = prepared(Pooled(backbone, blocks), self.feeding.spec, len(order), world.device)
        accumulator = CorrelationAccumulator(width + self.teacher.shape[1], backend=backend)

        indices, rows = self._sample(network, width, order[:SAMPLE], choice)
        accumulator.update(torch.cat([rows.pooled, rows.teacher], 1)[world.rank :: world.size])
        sample = Features(rows.pooled.cpu(), indices)
        own = sample[world.rank :: world.size]
        held = FeatureBuffer(np.union1d(own.indices, self._share(order[SAMPLE:])), width)
        held.add(own)
        for others, pooled in outputs_of(network, self._batches(order[SAMPLE:]), world.device):
            accumulator.update(torch.cat([pooled, self._teacher_rows(others)], 1))
            held.add(Features(pooled.cpu(), others))
        backbone.cpu()
        count = int(world.all_reduce_sum(torch.tensor(accumulator.count, device=world.device)))
        mean, joint = accumulator.mean_and_covariance(world.group)
        if not all(each.isfinite().all() for each in (joint, rows.cropped, rows.turned)):
            raise UserError("The encoder's features are not finite, so it can have no adapter.")

        solved = None
        if world.is_main:  # Other ranks could round otherwise, and so choose otherwise.
            used_labels = False
            if choice is None:
                choice, used_labels = choose(
                    rows, self.labels[indices], blocks, self.settings, backend
                )
            moments = Moments.joined(count, mean, joint, rows, backend)
            solved = (
                Solver(moments, blocks, self.settings.rank).adapter(choice),
                choice,
                used_labels,
            )
        solved = world.from_main(solved)
        assert solved is not None
        both = BothFeatures(Adapted(backbone, solved[0]))
        features = AdaptedFeatures(both, self.split, held.finish(), self.feeding, world)
        return Fitted(*solved, sample, features)

    def _sample(
        self, network: nn.Module, width: int, positions: Positions, choice: Choice | None
    ) -> tuple[Tensor, Rows]:
        world, positions = self.world, np.sort(positions)
        warps = []
        if choice is None or choice.shares.invariant:
            turns = self.settings.turns if choice is None else choice.turns
            warps = [views.cropped] if turns == 0 else [views.cropped, views.turned]
        draws = views.draw(len(positions), self.feeding.seed)
        found = [torch.empty(0, dtype=torch.int64)]
        pooled = [torch.empty(0, (1 + len(warps)) * width, device=world.device)]

        def shown() -> Iterator[tuple[Tensor, Tensor]]:
            for indices, images in batches:
                own = draws[positions.searchsorted(indices.numpy())].to(world.device)
                yield indices, images
                yield from ((indices, warp(images, own)) for warp in warps)

        batches = self._batches(positions)
        with closing(outputs_of(network, shown(), world.device)) as outputs:
            for of_batch in zip(*[outputs] * (1 + len(warps)), strict=True):
                pooled.append(torch.cat([values for _, values in of_batch], 1))
                found.append(of_batch[0][0])
        indices, order = world.all_gather_rows(torch.cat(found)).sort()
        if len(indices) < 2:
            raise UserError(f"An adapter needs 2 readable images, which {self.split.path} lacks.")
        values = world.all_gather_rows(torch.cat(pooled))[order]
        whole, cropped, turned = values.tensor_split([width, 2 * width], 1)
        return indices, Rows(whole, self._teacher_rows(indices), cropped, turned)

    def _share(self, positions: Positions) -> Positions:
        return np.sort(positions)[self.world.rank :: self.world.size]

    def _batches(self, positions: Positions) -> Iterator[tuple[Tensor, Tensor]]:
        world, feeding, share = self.world, self.feeding, self._share(positions)
        return image_batches(
            feeding.spec, self.split, share, world.device, workers=feeding.workers, bar="adapter"
        )

    def _teacher_rows(self, indices: Tensor) -> Tensor:
        return self.teacher[indices].to(self.world.device, torch.float32)
