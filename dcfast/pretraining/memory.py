"""Refusing a run that cannot fit in memory, before any long work.

The networks run once on torch's meta device, which gives every tensor's size and holds none. Only
what a step is certain to hold at one time is counted, so a run that would fit is never refused.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dcfast.config.parts import Feeding, Networks, Stepping, TargetStage
from dcfast.engine.optimizers import SLOTS
from dcfast.engine.speed import resolve_precision
from dcfast.engine.task import Task
from dcfast.errors import UserError
from dcfast.methods import METHODS
from dcfast.models.recompute import recompute_blocks
from dcfast.models.sizes import as_flag
from dcfast.models.spec import BUILT_IN
from dcfast.pretraining.task import PretrainTask
from dcfast.runtime.world import World
from dcfast.targets.statistics import FIXED_KINDS
from dcfast.targets.task import VaeTask
from dcfast_kernels import ColoringTarget
from dcfast_kernels.augment import sides
from dcfast_loaders import memory_limit

log = logging.getLogger(__name__)

META = torch.device("meta")
FLOAT_BYTES = 4
PRETRAINING = "Pre-training"


@dataclass(frozen=True)
class StageMemory:
    """The bytes that one rank needs at the least."""

    weights: int
    """With the optimiser's state."""
    gradients: int
    activations: int
    """The views, and what the forward pass keeps for the backward one."""
    checkpoint: int
    """On the host while saving: a copy of the whole state, and the file's bytes."""
    correlation: int = 0
    """Once the networks are trained: E, and the sums that it is made from."""

    def peak(self, device: torch.device) -> int:
        # Gradients grow as activations are freed, so the two are not added.
        saving = self.checkpoint if device.type == "cpu" else 0
        return max(self.weights + max(self.gradients, self.activations, saving), self.correlation)


def check_memory(
    networks: Networks, stage: TargetStage, world: World, *, builds_target: bool, pretrains: bool
) -> None:
    """`stage` gives the views and the loop's settings, which pre-training shares with it."""
    limit, backbone = memory_limit(world.device), networks.spec.backbone
    stages: dict[str, Callable[[], StageMemory]] = {}
    if pretrains:
        stages[PRETRAINING] = partial(
            pretraining_memory, networks, stage.feeding, stage.stepping, world
        )
    if builds_target:
        stages["The target stage"] = partial(target_memory, stage, world)
    for name, measure in stages.items():
        try:
            needed = measure()
        except RuntimeError as error:
            # Others' models and methods may read their tensors' values, which that device lacks.
            if backbone in BUILT_IN and networks.method.name in METHODS.built_in:
                raise
            reason = str(error).strip().partition("\n")[0]
            log.info("The memory that %s needs is not known: %s", backbone, reason)
            return
        if (peak := needed.peak(world.device)) > limit:
            holder = "this GPU has" if world.device.type == "cuda" else "a process here may use"
            advice = _advice(networks, needed, peak, pretrains=name == PRETRAINING)
            raise UserError(
                f"{name} needs at least {peak / 1e9:,.1f} GB of memory, and {holder} "
                f"{limit / 1e9:,.1f} GB. {advice}"
            )


def pretraining_memory(
    networks: Networks, feeding: Feeding, stepping: Stepping, world: World
) -> StageMemory:
    # Only the loss reads E, and no teacher has run yet. Small stand-ins keep this a lower bound.
    target = ColoringTarget(torch.eye(2)) if networks.coloring.weight else None
    with META:
        task = PretrainTask(
            networks, target, World(device=META), teacher_features=lambda: torch.empty(1, 2)
        )
    inputs = [*_views(feeding, feeding.view_count, world), *task.method.rows.values()]
    return _measure(task, inputs, len(SLOTS[stepping.optimizer.name]), stepping, world)


def target_memory(stage: TargetStage, world: World) -> StageMemory:
    width = stage.coloring.width
    correlation = 2 * FLOAT_BYTES * width**2
    if stage.target.kind in FIXED_KINDS:
        return StageMemory(0, 0, 0, 0, correlation)
    with META:
        task = VaeTask(stage, World())
    views = _views(stage.feeding, stage.coloring.view_count, world)
    noise = torch.empty(len(views[0]), len(views), width, device=META)
    training = _measure(task, [noise, *views], len(SLOTS["adamw"]), stage.stepping, world)
    return replace(training, correlation=correlation)


def _views(feeding: Feeding, count: int, world: World) -> list[Tensor]:
    """One rank's share of a micro-batch. BatchNorm refuses a single row."""
    rows = max(2, (feeding.train.micro_batch_size or feeding.train.batch_size) // world.size)
    sizes = [spec.size for spec in feeding.view_specs(count)]
    channels = feeding.spec.channels
    return [torch.empty(rows, channels, *sides(size), device=META) for size in sizes]


def _measure(
    task: Task, inputs: list[Tensor], slots: int, stepping: Stepping, world: World
) -> StageMemory:
    if stepping.train.activation_checkpointing:
        recompute_blocks(task)
    saved = list(inputs)
    with (
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)),
        _FusedAttention(),
    ):
        task(*inputs)
    state = list(task.state_dict(keep_vars=True).values())
    activations = _bytes(saved + state) - _bytes(state)
    if (stepping.train.micro_batch_size or stepping.train.batch_size) < 2 * world.size:
        activations //= 2
    if resolve_precision(stepping.train.precision, world.device) == "bf16":
        activations //= 2
    if stepping.engine.compile or (stepping.engine.compile is None and world.device.type == "cuda"):
        # The compiler may recompute norms and activations, which are two of three saved maps.
        activations //= 3
    trained = _bytes(tensor for tensor in state if tensor.requires_grad)

    def share(size: int, from_stage: int) -> int:
        return size // world.size if stepping.engine.zero_stage >= from_stage else size

    return StageMemory(
        weights=_bytes(state) - trained + share(trained, 3) + share(slots * trained, 1),
        gradients=share(trained, 2),
        activations=activations,
        checkpoint=2 * (_bytes(state) + slots * trained),
    )


def _bytes(tensors: Iterable[Tensor]) -> int:
    """Views of one tensor are counted once."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({id(storage): storage.nbytes() for storage in storages}.values())


class _FusedAttention(TorchFunctionMode):
    """On the meta device attention keeps its token × token matrix, as real kernels do not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and len(args) >= 3:
            # This has attention's shape, and keeps only its inputs.
            query, key, value = (tensor.square() for tensor in args[:3])
            return query.sum(-1, keepdim=True) + key.sum() + value.sum(-2, keepdim=True)
        return func(*args, **(kwargs or {}))


def _advice(networks: Networks, needed: StageMemory, peak: int, *, pretrains: bool) -> str:
    if needed.weights + needed.activations == peak and needed.activations > needed.weights:
        rows = networks.train.micro_batch_size or networks.train.batch_size
        return (
            f"Most is the activations of {rows} images at data.image_size "
            f"{as_flag(networks.spec.image_size)}. Lower that or train.batch_size, set "
            "train.micro_batch_size, or turn on train.activation_checkpointing."
        )
    if needed.correlation == peak:
        return f"Most is E itself. Lower coloring.width ({networks.coloring.width})."
    sections = {"method": networks.method} if pretrains else {}
    listed = ", ".join(
        f"{section}.{name} ({value})"
        for section, settings in (sections | {"coloring": networks.coloring}).items()
        for name, value in settings
        if value and name.endswith(("width", "prototypes"))
    )
    return (
        f"Most is the networks' weights and the optimiser's state. Lower {listed}, "
        "or choose a smaller model.backbone."
    )
