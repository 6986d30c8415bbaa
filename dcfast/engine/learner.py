"""A task with its optimiser and back end: takes one step, and gives up or takes back its state."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from dcfast.artifacts.checkpoints import Checkpoint
from dcfast.engine.backend import Backend, TorchBackend
from dcfast.engine.batchnorm import synchronise_batchnorm
from dcfast.engine.gradients import BufferSnapshot, GradientPass
from dcfast.engine.optimizers import SLOTS, apply_lars, build_optimizer, is_matrix
from dcfast.engine.plan import Plan
from dcfast.engine.precision import Autocast, resolve_precision
from dcfast.engine.schedule import learning_rate
from dcfast.engine.task import Task, Tensors
from dcfast.models.recompute import recompute_blocks
from dcfast.runtime.world import World


@dataclass(frozen=True)
class StepResult:
    terms: dict[str, float]
    outputs: Tensors
    rate: float
    fault: str | None
    """What was not finite, if the step was skipped."""


class Learner:
    def __init__(self, task: Task, plan: Plan, world: World, start: Checkpoint | None) -> None:
        self._task, self._plan, self._world = task, plan, world
        self.step = start.step if start else 0
        self._updates = start.updates if start else 0
        if start:
            task.load_state_dict(under("model/", start.tensors))
        synchronise_batchnorm(task, world)
        if plan.train.activation_checkpointing:
            recompute_blocks(task)
        task.to(world.device).train()

        self.precision = resolve_precision(plan.train.precision, world.device)
        network = Autocast(task, world.device, self.precision)
        self._optimizer = build_optimizer(task, plan.optimizer)
        self.backend: Backend
        if dist.is_initialized():
            from dcfast.engine.zero import DeepSpeedBackend  # Importing DeepSpeed takes seconds.

            self.backend = DeepSpeedBackend(network, self._optimizer, world, plan.zero_stage)
        else:
            self.backend = TorchBackend(network, self._optimizer)
        self._shards = {shard.name.removeprefix("inner."): shard for shard in self.backend.shards}
        self._fill_optimizer(start)
        self._gradient_pass = GradientPass(task, self.backend, plan, world)
        self._statistics = BufferSnapshot(task)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.backend.close()

    def learn(self, batch: Any) -> StepResult:
        """Take the next step, unless something in it is not finite."""
        self._statistics.take()
        terms, outputs = self._gradient_pass(batch, self.step)
        rate = learning_rate(self._plan, self.step)
        weights = [shard.within(shard.holder) for shard in self._shards.values()]
        gradients = [shard.gradient() for shard in self._shards.values()]
        norms = self._norms(weights, gradients)
        values = dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True))
        fault = self._find_fault(values, norms)
        if fault:
            self._skip()
        else:
            if self._plan.optimizer.name == "lars":
                adapted = [n for n, s in enumerate(self._shards.values()) if is_matrix(s.shape)]
                apply_lars(
                    [weights[n] for n in adapted],
                    [gradients[n] for n in adapted],
                    norms[:, adapted],
                    rate,
                    self._plan.optimizer,
                )
            for group in self._optimizer.param_groups:
                group["lr"] = rate
            del gradients  # ZeRO frees them as it steps.
            self.backend.step()
            self._updates += 1
        self.step += 1
        return StepResult(values, outputs, rate, fault)

    def weights(self, prefix: str = "") -> Tensors:
        """A CPU copy of the whole weights and buffers under `prefix`. Every rank must call it."""
        tensors = {}
        for name, tensor in self._task.state_dict().items():
            if name.startswith(prefix):
                if shard := self._shards.get(name):
                    tensor = shard.assemble(shard.within(shard.holder), self._world)
                tensors[name.removeprefix(prefix)] = tensor.to("cpu", copy=True)
        return tensors

    def checkpoint(self) -> Checkpoint:
        """All that the next steps depend on. Every rank must call it."""
        tensors = {f"model/{name}": tensor for name, tensor in self.weights().items()}
        for slot in SLOTS[self._plan.optimizer.name]:
            for name, shard in self._shards.items():
                part = shard.within(self._optimizer.state[shard.holder][slot])
                tensors[f"{slot}/{name}"] = shard.assemble(part, self._world).to("cpu", copy=True)
        return Checkpoint(self.step, self._updates, tensors)

    def _fill_optimizer(self, start: Checkpoint | None) -> None:
        """torch would make this state at the first step, which is too late to load it."""
        for name, shard in self._shards.items():
            state = self._optimizer.state[shard.holder]
            state["step"] = torch.tensor(float(self._updates), device=self._world.device)
            for slot in SLOTS[self._plan.optimizer.name]:
                if slot not in state:
                    state[slot] = torch.zeros_like(shard.holder)
                if start:
                    shard.within(state[slot]).copy_(shard.share_of(start.tensors[f"{slot}/{name}"]))

    def _norms(self, weights: list[Tensor], gradients: list[Tensor]) -> Tensor:
        """The norms of the whole weights and the whole gradients, as two rows, in one reduction."""
        squares = torch.stack(torch._foreach_norm(weights + gradients)).square().view(2, -1)
        return (self._world.sum(squares) if self.backend.zero_stage else squares).sqrt().cpu()

    def _find_fault(self, terms: dict[str, float], norms: Tensor) -> str | None:
        """Terms and norms are the same on every rank, so all reach the same verdict."""
        faults = [name for name, value in terms.items() if not math.isfinite(value)]
        if faults:
            return f"the {' and '.join(name for name in faults if name != 'loss') or 'total'} loss"
        if not norms.square().sum().isfinite():
            return f"the gradient of {list(self._shards)[norms[1].argmax()]}"
        return None

    def _skip(self) -> None:
        self._statistics.restore()
        # Only a step clears ZeRO's gradients, so one is taken that the optimiser sees none for.
        with self._optimizer.register_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad()):
            self.backend.step()


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
