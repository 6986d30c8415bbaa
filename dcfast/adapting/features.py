"""An adapted encoder's features, without running any image again that solving for it has run."""

import numpy as np
import torch

from dcfast.config.parts import Feeding
from dcfast.evaluation.features import FeatureBuffer, Features, feature_batches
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

    def of(self, split: Split, *, remember: bool = False) -> Features:
        """What `network` gives, for this rank's part of the split. Every rank must call it."""
        world, feeding, is_same = self._world, self._feeding, split.store is self._store
        places = np.full(len(split.store.names), -1)
        places[split.rows] = np.arange(len(split))
        known = self._known if is_same else []
        parts = [Features(values, torch.from_numpy(places[rows])) for rows, values in known]
        held = torch.cat([torch.empty(0, dtype=torch.int64), *(part.indices for part in parts)])
        held = held[held >= 0]
        unknown = np.setdiff1d(np.arange(len(split)), world.all_gather_rows(held))
        missing = unknown[world.rank :: world.size]
        buffer = FeatureBuffer(np.union1d(held, missing), self.network.width)
        for part in parts:
            buffer.add(part)
        for part in feature_batches(
            self.network, feeding.spec, split, missing, world.device, workers=feeding.workers
        ):
            buffer.add(part)
            if remember:
                known.append((split.rows[part.indices.numpy()], part.values))
        self.network.cpu()
        return buffer.finish()
