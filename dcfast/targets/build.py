"""Building a target: train the VAEs, then correlate their latents over the whole data set."""

import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dcfast.artifacts.files import stamp
from dcfast.artifacts.metrics import add_seconds
from dcfast.config.parts import TargetStage
from dcfast.config.schema import TargetSettings
from dcfast.engine.loggers import Logger
from dcfast.engine.loop import train
from dcfast.engine.plan import BASE_BATCH_SIZE
from dcfast.engine.settings import OptimizerSettings
from dcfast.loading import training_loader
from dcfast.runs.folder import RunFolder
from dcfast.runtime.console import track
from dcfast.runtime.world import World, derive_seed
from dcfast.targets.statistics import describe
from dcfast.targets.task import VaeTask, should_standardize
from dcfast_kernels import ColoringTarget, CorrelationAccumulator
from dcfast_loaders import Loader, Split

WARMUP_SHARE = 0.1


def build_target(
    stage: TargetStage,
    split: Split,
    loader: Loader,
    folder: RunFolder,
    world: World,
    loggers: Sequence[Logger],
) -> ColoringTarget:
    standardize = False
    if stage.target.kind == "identity":
        matrix = torch.eye(stage.coloring.width)
    elif stage.target.kind == "power_law":
        matrix = power_law(stage.coloring.width, stage.seed)
    else:
        standardize = should_standardize(stage, loader, world)
        matrix = _learn_matrix(stage, split, loader, folder, world, standardize, loggers)
    target = ColoringTarget(reshape(matrix, stage.target, stage.seed))
    if stage.target.rank is None:
        target = target.compressed(stage.batch_size)
    elif stage.target.rank:
        target = target.truncated(stage.target.rank)
    target.provenance = {
        **stamp("target"),
        "settings": dict(stage.shaping),
        "standardized": standardize,
        "images": len(split),
        "data_fingerprint": split.fingerprint,
        "statistics": describe(target, len(split), auto=stage.coloring.correlation == "auto"),
    }
    return target


def power_law(width: int, seed: int) -> Tensor:
    """A correlation matrix whose nth eigenvalue is about 1/n of the first."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "power law"))
    basis = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    rows = F.normalize(basis * torch.arange(1, width + 1).rsqrt())
    return rows @ rows.T


def vae_epochs(stage: TargetStage, loader: Loader) -> int:
    return max(stage.target.epochs, -(-stage.target.min_steps // loader.steps_per_epoch))


def _vae_learning_rate(stage: TargetStage, loader: Loader) -> float:
    """Many steps make up for a small batch's lower learning rate, and small data has few."""
    target, batch_size = stage.target, stage.batch_size
    images = target.epochs * loader.steps_per_epoch * batch_size
    is_short = images < target.min_steps * BASE_BATCH_SIZE
    return target.lr * max(1, BASE_BATCH_SIZE / batch_size) if is_short else target.lr


def _learn_matrix(
    stage: TargetStage,
    split: Split,
    loader: Loader,
    folder: RunFolder,
    world: World,
    standardize: bool,
    loggers: Sequence[Logger],
) -> Tensor:
    steps = vae_epochs(stage, loader) * loader.steps_per_epoch
    plan = stage.stepping.plan(
        name="target",
        total_steps=steps,
        warmup_steps=round(WARMUP_SHARE * steps),
        optimizer=OptimizerSettings(
            name="adamw", lr=_vae_learning_rate(stage, loader), weight_decay=0.0, loss_scale=1.0
        ),
        checkpoints=folder.target_checkpoints,
        metrics=folder.target_metrics,
        stop_after_steps=0,
        static_shapes=True,
        loggers=loggers,
    )
    with train(VaeTask(stage, world, standardize=standardize), loader, plan, world) as trainer:
        weights = trainer.weights()
    started = time.monotonic()
    vaes = VaeTask(stage, world, standardize=standardize)
    vaes.load_state_dict(weights)
    matrix = correlate(vaes.to(world.device).eval(), stage, split, loader, world).cpu()
    if world.is_main:
        add_seconds(plan.metrics, time.monotonic() - started)
    return matrix


@torch.no_grad()
def correlate(
    vaes: VaeTask, stage: TargetStage, split: Split, loader: Loader, world: World
) -> Tensor:
    accumulator = CorrelationAccumulator(stage.coloring.width, backend=stage.feeding.kernels)
    rows = -(-(stage.feeding.train.micro_batch_size or stage.batch_size) // world.size)
    for views in _every_sample(stage, split, loader, world):
        for part in zip(*(view.split(rows) for view in views), strict=True):
            accumulator.update(*vaes.latents(list(part)))
    return accumulator.compute(world.group)


def _every_sample(
    stage: TargetStage, split: Split, loader: Loader, world: World
) -> Iterator[list[Tensor]]:
    """This rank's views of an epoch that the VAEs have not seen, the odd samples at its end too."""
    epoch = vae_epochs(stage, loader)
    seen = torch.zeros(len(split), dtype=torch.int32)
    for batch in track(loader.epoch(epoch), "E", loader.steps_per_epoch):
        seen[batch.indices] = 1
        yield batch.views
    order = np.argsort(world.all_reduce_sum(seen.to(world.device)).cpu().numpy() > 0, kind="stable")
    if missing := len(split) % stage.batch_size:
        # Loaders give only full batches, so samples already seen fill this one and are dropped.
        filled = split.subset(order[: stage.batch_size])
        with training_loader(stage.feeding, filled, world, views=stage.coloring.view_count) as last:
            for batch in last.epoch(epoch):
                if (wanted := batch.indices < missing).any():
                    yield [view[wanted] for view in batch.views]


def reshape(matrix: Tensor, settings: TargetSettings, seed: int) -> Tensor:
    """Changes to E that are ours and not the paper's: a control, and two attempts to improve it."""
    if settings.basis == "learnt" and settings.spectrum_power == 1:
        return matrix
    left, spectrum, right = torch.linalg.svd(matrix.cpu().double())
    if settings.basis == "aligned":
        right = left.T
    elif settings.basis == "random":
        generator = torch.Generator().manual_seed(derive_seed(seed, "basis"))
        noise = torch.randn(2, *matrix.shape, generator=generator, dtype=torch.float64)
        left, right = torch.linalg.qr(noise).Q
    if spectrum.any():
        # No correlation matrix has singular values that sum to more than its width.
        raised = spectrum**settings.spectrum_power
        spectrum = raised * spectrum.sum() / raised.sum()
    return (left * spectrum @ right).to(matrix)
