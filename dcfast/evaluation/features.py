"""An encoder's features for unaugmented images. Each rank holds its own share, and only once."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dcfast.artifacts.files import load_tensors, save_tensors
from dcfast.errors import DamagedFile, UserError
from dcfast.evaluation.context import Evaluation
from dcfast.models.collapse import collapse_signs, collapse_warning
from dcfast.models.frozen import frozen, in_streams
from dcfast.models.sizes import area
from dcfast.models.spec import EncoderSpec
from dcfast.runtime.console import track
from dcfast.runtime.world import World
from dcfast_loaders import Split, plain_batches

log = logging.getLogger(__name__)

# 64 images of 224×224, which any card that can train has room for.
PIXELS_PER_BATCH = 64 * 224 * 224
# A CPU is a fifth faster on a batch whose activations stay near its caches.
PIXELS_PER_THREAD = 8 * 224 * 224
MAX_BATCH = 256
# Fewer would not win back the time that it takes to prepare the weights.
FEWEST_PIXELS_TO_FREEZE = 16 * 224 * 224
# Whatever copies features copies this many rows at a time: 4 MB for a ResNet-50.
BLOCK_ROWS = 512

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class Features:
    values: Tensor
    """One row for each readable image."""
    indices: Tensor
    """Each row's position in its split, ascending and on the CPU."""

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: slice) -> "Features":
        return Features(self.values[rows], self.indices[rows])

    def columns(self, kept: slice) -> "Features":
        return Features(self.values[:, kept], self.indices)

    def labels(self, split: Split) -> Tensor:
        return torch.as_tensor(split.labels)[self.indices]

    def total(self, world: World) -> int:
        """The number of rows on all ranks."""
        return int(world.all_reduce_sum(torch.tensor(len(self), device=world.device)))

    def blocks(self) -> Iterator["Features"]:
        return (self[start : start + BLOCK_ROWS] for start in range(0, len(self), BLOCK_ROWS))

    def gathered_blocks(self, world: World, rows: int) -> Iterator["Features"]:
        """Every rank's rows on the device, in the split's order. Every rank must read them all."""
        (end,) = world.all_reduce_max(int(self.indices[-1]) + 1 if len(self) else 0)
        for start in range(0, end, rows):
            bounds = torch.searchsorted(self.indices, torch.tensor([start, start + rows]))
            own = self[slice(*bounds.tolist())]
            indices, order = world.all_gather_rows(own.indices).sort()
            if len(indices):
                values = world.all_gather_rows(own.values.to(world.device))
                yield Features(values[order.to(world.device)], indices)


def rank_share(images: int, world: World, period: int | None = None) -> Positions:
    """This rank's positions: `rank::size` of the whole split, or of each `period` images in it."""
    positions = np.arange(images)
    return positions[positions % (period or world.size) % world.size == world.rank]


@torch.no_grad()
def feature_width(network: nn.Module, spec: EncoderSpec, world: World) -> int:
    blank = torch.zeros(1, *spec.image_shape, device=world.device)
    return network.to(world.device).eval()(blank).shape[1]


@torch.no_grad()
def feature_batches(
    network: nn.Module,
    spec: EncoderSpec,
    split: Split,
    positions: Positions,
    device: torch.device,
    *,
    workers: int | None = None,
    bar: bool = True,
    keep_images: bool = False,
) -> Generator[Features, None, None]:
    """The readable images at these positions, in order, with their features on the CPU."""
    network = prepared(network, spec, len(positions), device)
    title = "features" if bar else ""
    batches = image_batches(
        spec, split, positions, device, workers=workers, bar=title, keep=keep_images
    )
    for indices, values in outputs_of(network, batches, device):
        yield Features(values.cpu(), indices)


def outputs_of(
    network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], device: torch.device
) -> Generator[tuple[Tensor, Tensor], None, None]:
    """The same positions, with a prepared network's outputs in place of their images."""
    if device.type == "cpu":
        return in_streams(network, batches)
    return ((indices, network(images)) for indices, images in batches)


def prepared(network: nn.Module, spec: EncoderSpec, images: int, device: torch.device) -> nn.Module:
    """The network as it is run on so many images. Preparing that again costs nothing."""
    network.to(device).eval()
    is_worth_it = images * area(spec.image_size) >= FEWEST_PIXELS_TO_FREEZE
    return frozen(network) if device.type == "cpu" and is_worth_it else network


def image_batches(
    spec: EncoderSpec,
    split: Split,
    positions: Positions,
    device: torch.device,
    *,
    workers: int | None,
    bar: str,
    keep: bool = False,
) -> Iterator[tuple[Tensor, Tensor]]:
    """The positions that can be read, with their images. `bar` titles a progress bar, if any."""
    if not len(positions):
        return iter(())
    pixels = PIXELS_PER_BATCH
    if device.type == "cpu":
        pixels = min(pixels, PIXELS_PER_THREAD * torch.get_num_threads())
    batch_size = max(1, min(MAX_BATCH, pixels // area(spec.image_size)))
    batches = plain_batches(
        split.subset(positions).with_format(spec.format),
        **vars(spec.preprocessing),
        batch_size=batch_size,
        device=device,
        workers=workers,
        keep=keep,
    )
    if bar:
        batches = track(batches, bar, -(-len(positions) // batch_size))
    return ((torch.from_numpy(positions)[batch.indices], batch.views[0]) for batch in batches)


class FeatureBuffer:
    """Room for a share's rows, taken at the start. Joining batches would hold each row twice."""

    def __init__(
        self, positions: Positions, width: int, dtype: torch.dtype = torch.float32
    ) -> None:
        self._positions = torch.from_numpy(positions)
        self._values = torch.empty(len(positions), width, dtype=dtype)
        self._filled = torch.zeros(len(positions), dtype=torch.bool)

    def add(self, rows: Features) -> None:
        """Rows of other ranks' images are passed over."""
        slots = torch.searchsorted(self._positions, rows.indices)
        own = slots < len(self._positions)
        own[own.clone()] = self._positions[slots[own]] == rows.indices[own]
        self._values[slots[own]] = rows.values[own].to(self._values.dtype)
        self._filled[slots[own]] = True

    def missing(self) -> Positions:
        return self._positions[~self._filled].numpy()

    def finish(self) -> Features:
        """Close the gaps that unreadable images left, in place."""
        slots = self._filled.nonzero()[:, 0]
        values = self._values[: len(slots)]
        if len(slots) < len(self._positions):
            for block, sources in zip(
                values.split(BLOCK_ROWS), slots.split(BLOCK_ROWS), strict=True
            ):
                block.copy_(self._values[sources])
        return Features(values, self._positions[slots])


def extract_features(
    network: nn.Module,
    spec: EncoderSpec,
    split: Split,
    world: World,
    *,
    workers: int | None = None,
    bar: bool = True,
    keep_images: bool = False,
) -> Features:
    """This rank's share of the split. `keep_images` suits small images that are read again."""
    share = rank_share(len(split), world)
    buffer = FeatureBuffer(share, feature_width(network, spec, world))
    for batch in feature_batches(
        network, spec, split, share, world.device, workers=workers, bar=bar, keep_images=keep_images
    ):
        buffer.add(batch)
    return buffer.finish()


def frozen_features(
    evaluation: Evaluation,
    train: Split,
    test: Split,
    *,
    period: int | None = None,
    again: bool = False,
) -> tuple[Features, Features]:
    """This rank's share of both splits, stored as it goes so that a stopped evaluation resumes.

    `period` is `rank_share`'s, for the training split. `again`: this process has just stored them.
    """
    world, spec, images = evaluation.world, evaluation.spec, len(train) + len(test)
    network = prepared(evaluation.encoder.network, spec, images // world.size, world.device)
    resumed = partial(_resumed, evaluation, network, feature_width(network, spec, world), again)
    learnt = resumed(train, rank_share(len(train), world, period), "training")
    scored = resumed(test, rank_share(len(test), world), "test")
    if world.is_main and len(learnt) and not again:
        signs = collapse_signs(learnt.values)
        if warning := collapse_warning(signs, learnt.values.shape):
            log.warning(warning)
    return learnt, scored


def reload_in_half_precision(
    evaluation: Evaluation, indices: Tensor, width: int, standardise: Callable[[Tensor], Tensor]
) -> Features:
    """These training rows again from their files, standardised and in float16.

    Converting them in memory would hold both forms at once. Standardised values suit float16:
    they keep three digits, and none can pass the square root of the number of rows.
    """
    buffer = FeatureBuffer(indices.numpy(), width, torch.float16)
    for part in _stored_parts(evaluation.work, "training"):
        values = standardise(part.values.to(evaluation.world.device))
        buffer.add(Features(values.cpu(), part.indices))
    if len(buffer.missing()):
        raise UserError(f"Features have gone from {evaluation.work}. Run the same command again.")
    return buffer.finish()


def _resumed(
    evaluation: Evaluation,
    network: nn.Module,
    width: int,
    again: bool,
    split: Split,
    share: Positions,
    role: str,
) -> Features:
    """A rank takes its rows from whatever files it can see, so any number of ranks can resume."""
    spec, world, buffer = evaluation.spec, evaluation.world, FeatureBuffer(share, width)
    evaluation.work.mkdir(parents=True, exist_ok=True)
    for part in _stored_parts(evaluation.work, role):
        buffer.add(part)
    missing = buffer.missing()
    done = len(share) - len(missing)
    whose = f"{role} images" if world.size == 1 else f"{role} images on this rank"
    if done and not again:
        log.info("Resuming with the features of %d %s.", done, whose)

    workers = evaluation.config.data.workers
    batches = feature_batches(network, spec, split, missing, world.device, workers=workers)
    with closing(batches):
        for part in _joined(batches):
            if not part.values.isfinite().all():
                raise UserError(f"{evaluation.encoder.name} gives features that are not finite.")
            path = evaluation.work / f"{role}-{int(part.indices[0])}.safetensors"
            save_tensors(path, "features", vars(part), {})
            buffer.add(part)

    features = buffer.finish()
    if not features.total(world):
        raise UserError(f"None of the {role} images in {split.path} can be read.")
    return features


def _stored_parts(folder: Path, role: str) -> Iterator[Features]:
    for path in sorted(folder.glob(f"{role}-*.safetensors")):
        try:
            yield Features(**load_tensors(path, "features")[0])
        except DamagedFile as error:
            log.warning("%s It is computed again.", error)


def _joined(batches: Iterable[Features]) -> Iterator[Features]:
    """The same rows, in parts that are worth a file each."""
    held: list[Features] = []

    def part() -> Features:
        values, indices = torch.cat([b.values for b in held]), torch.cat([b.indices for b in held])
        held.clear()
        return Features(values, indices)

    for batch in batches:
        held.append(batch)
        if sum(map(len, held)) >= BLOCK_ROWS:
            yield part()
    if held:
        yield part()
