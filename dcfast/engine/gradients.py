"""The gradient of one batch, whether or not the batch fits in memory."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dcfast.engine.backend import Backend
from dcfast.engine.plan import Plan
from dcfast.engine.task import Task, Tensors
from dcfast.runtime.seeds import derive_seed
from dcfast.runtime.world import World


class BufferSnapshot:
    """A copy of a network's buffers, such as BatchNorm's running statistics, to go back to."""

    def __init__(self, network: nn.Module) -> None:
        self._buffers = list(network.buffers())
        self._copies = [torch.empty_like(buffer) for buffer in self._buffers]

    def take(self) -> None:
        _copy(self._copies, self._buffers)

    def restore(self) -> None:
        _copy(self._buffers, self._copies)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


class GradientPass:
    def __init__(self, task: Task, backend: Backend, plan: Plan, world: World) -> None:
        self._task, self._backend, self._plan, self._world = task, backend, plan, world
        self._parts = micro_batch_slices(plan.train.batch_size, plan.train.micro_batch_size, world)
        repeats_forward = len(self._parts) > 1 or plan.train.activation_checkpointing
        # A repeated forward pass would count its samples in the running statistics again.
        self._statistics = BufferSnapshot(task if repeats_forward else nn.Identity())

    def __call__(self, batch: Any, step: int) -> tuple[Tensors, Tensors]:
        """Leave the gradients with the back end, and return the loss terms and the outputs."""
        inputs = self._task.inputs(batch, step)
        whole = len(self._parts) == 1
        outputs = self._forward(inputs, step, 0) if whole else self._survey(inputs, step)
        self._statistics.take()
        terms = self._task.losses(outputs)
        loss = terms["loss"] * self._plan.optimizer.loss_scale
        if whole:
            self._backend.backward(loss, last=True)
        else:
            loss.backward()
            self._replay(inputs, step, outputs)
        self._statistics.restore()
        return _detached(terms), _detached(outputs)

    def _forward(self, inputs: list[Any], step: int, part: int) -> Tensors:
        # Whatever the networks draw at random is then the same in a replay, and after a resume.
        torch.manual_seed(derive_seed(self._plan.seed, step, part, self._world.rank))
        return self._backend.forward(*(entries[self._parts[part]] for entries in inputs))

    def _survey(self, inputs: list[Any], step: int) -> Tensors:
        """The whole batch's outputs, with none of the activations behind them kept."""
        with torch.no_grad():
            parts = [self._forward(inputs, step, part) for part in range(len(self._parts))]
        return {
            name: torch.cat([outputs[name] for outputs in parts]).requires_grad_()
            for name in parts[0]
        }

    def _replay(self, inputs: list[Any], step: int, surveyed: Tensors) -> None:
        """Run each micro-batch again, and push its rows of the outputs' gradients through it."""
        for part, rows in enumerate(self._parts):
            outputs = self._forward(inputs, step, part)
            pushed = [
                (outputs[name] * output.grad[rows]).sum(dtype=torch.float32)
                for name, output in surveyed.items()
                if output.grad is not None
            ]
            self._backend.backward(torch.stack(pushed).sum(), last=part == len(self._parts) - 1)


def micro_batch_slices(batch_size: int, micro_batch_size: int, world: World) -> list[slice]:
    """This rank's rows of each micro-batch, which holds the same samples on any rank count."""
    edges = range(0, batch_size + 1, micro_batch_size or batch_size)
    rows_before = [len(range(world.rank, edge, world.size)) for edge in edges]
    return [slice(start, end) for start, end in pairwise(rows_before)]


def _detached(tensors: Tensors) -> Tensors:
    return {name: tensor.detach() for name, tensor in tensors.items()}
