"""An encoder's features for unaugmented images."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dcfast.models.spec import EncoderSpec
from dcfast.runtime.console import track
from dcfast.runtime.world import World
from dcfast_loaders import Split, plain_batches

# 64 images of 224×224, which any card that can train has room for.
PIXELS_PER_BATCH = 64 * 224 * 224
MAX_BATCH = 256


@dataclass(frozen=True)
class Features:
    values: Tensor
    """One fp32 row for each readable image, on the CPU."""
    indices: Tensor
    """Each row's position in its split."""

    @classmethod
    def joined(cls, parts: Iterable["Features"]) -> "Features":
        values, indices = zip(*((part.values, part.indices) for part in parts), strict=True)
        return cls(torch.cat(values), torch.cat(indices))

    def __getitem__(self, rows: Tensor | slice) -> "Features":
        return Features(self.values[rows], self.indices[rows])

    def labels(self, split: Split) -> Tensor:
        return torch.as_tensor(split.labels)[self.indices]

    def gathered(self, world: World) -> "Features":
        """Every rank's rows, in the split's order."""
        indices, order = world.gather_rows(self.indices).sort()
        return Features(world.gather_rows(self.values)[order], indices)


@torch.no_grad()
def no_features(network: nn.Module, spec: EncoderSpec, world: World) -> Features:
    """No rows, at the network's width, which a rank with an empty share needs too."""
    blank = torch.zeros(1, 3, spec.image_size, spec.image_size, device=world.device)
    values = network.to(world.device).eval()(blank)
    return Features(values[:0].cpu(), torch.empty(0, dtype=torch.int64))


@torch.no_grad()
def feature_batches(
    network: nn.Module,
    spec: EncoderSpec,
    split: Split,
    world: World,
    *,
    workers: int | None = None,
    bar: bool = True,
) -> Iterator[Features]:
    """This rank's share of the split, in order. Each readable image goes to exactly one rank."""
    network.to(world.device).eval()
    batch_size = max(1, min(MAX_BATCH, PIXELS_PER_BATCH // spec.image_size**2))
    batches = plain_batches(
        split,
        size=spec.image_size,
        crop_fraction=spec.eval_crop,
        batch_size=batch_size,
        mean=spec.mean,
        std=spec.std,
        device=world.device,
        rank=world.rank,
        world_size=world.size,
        workers=workers,
    )
    if bar:
        batches = track(batches, "features", -(-len(split) // (batch_size * world.size)))
    for batch in batches:
        yield Features(network(batch.views[0]).cpu(), batch.indices)


def extract_features(
    network: nn.Module,
    spec: EncoderSpec,
    split: Split,
    world: World,
    *,
    workers: int | None = None,
    bar: bool = True,
) -> Features:
    """This rank's share of the split, all at once."""
    batches = feature_batches(network, spec, split, world, workers=workers, bar=bar)
    return Features.joined([no_features(network, spec, world), *batches])
