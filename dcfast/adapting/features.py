"""An adapted encoder's features, without running any image again that solving for it has run."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from dcfast.config.parts import Feeding
from dcfast.evaluation.features import FeatureBuffer, Features, Positions, feature_batches
from dcfast.models.adapter import BothFeatures
from dcfast.runtime.world import World
from dcfast_loaders import Split


class AdaptedFeatures:
    """`pooled` is the adapter's input for some of `split`'s images, each on one rank."""

    def __init__(
        self, network: BothFeatures, split: Split, pooled: Features, feeding: Feeding, world: World
    ) -> None:
        self.network = network
        self._store, self._feeding, self._world = split.store, feeding, world
        with torch.no_grad():
            self._known = [
                (split.rows[block.indices.numpy()], network.of_pooled(block.values))
                for block in pooled.blocks()
            ]

    def of(self, split: Split) -> Features:
        """This rank's part of the split. It is forgotten here, so that it is held only once."""
        known, missing = self._divided(split)
        held = np.concatenate([missing, *(part.indices.numpy() for part in known)])
        buffer = FeatureBuffer(np.sort(held), self.network.width)
        while known:
            buffer.add(known.pop())
        for part in self._computed(split, missing):
            buffer.add(part)
        return buffer.finish()

    def parts(self, split: Split, remembered: NDArray[np.bool_]) -> Iterator[Features]:
        """The same a few rows at a time, in any order. `remembered` marks those that `of` needs."""
        known, missing = self._divided(split)
        for part in chain(known, self._computed(split, missing)):
            indices = part.indices.numpy()
            kept = remembered[indices]
            self._known.append((split.rows[indices[kept]], part.values[torch.from_numpy(kept)]))
            yield part

    def _divided(self, split: Split) -> tuple[list[Features], Positions]:
        """This rank's known rows, taken out, and its share of the rest. All ranks must call it."""
        places, taken, left = np.full(len(split.store.names), -1), [], []
        places[split.rows] = np.arange(len(split))
        while self._known and split.store is self._store:
            rows, values = self._known.pop()
            inside = places[rows] >= 0
            taken.append(Features(values[inside], torch.from_numpy(places[rows[inside]])))
            left.append((rows[~inside], values[~inside]))
        self._known += left
        held = torch.cat([torch.empty(0, dtype=torch.int64), *(part.indices for part in taken)])
        unknown = np.setdiff1d(np.arange(len(split)), self._world.all_gather_rows(held))
        return taken, unknown[self._world.rank :: self._world.size]

    def _computed(self, split: Split, positions: Positions) -> Iterator[Features]:
        spec, workers, device = self._feeding.spec, self._feeding.workers, self._world.device
        yield from feature_batches(self.network, spec, split, positions, device, workers=workers)
        self.network.cpu()
