"""The gradient of one batch, whether or not the batch fits in memory, and its norms."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dcfast.engine.backend import Shard, StepBackend, TorchBackend
from dcfast.engine.batchnorm import StatisticsSnapshot
from dcfast.engine.optimizers import Lars
from dcfast.engine.plan import Plan
from dcfast.engine.profile import region
from dcfast.engine.settings import OptimizerSettings
from dcfast.engine.task import Task, Tensors
from dcfast.errors import UserError
from dcfast.runtime.world import World, derive_seed


class GradientPass:
    """Finds the loss's gradient at the networks' outputs, and pushes that through the networks."""

    def __init__(self, task: Task, backend: StepBackend, plan: Plan, world: World) -> None:
        self._task, self._backend, self._plan, self._world = task, backend, plan, world
        self._parts = micro_batch_slices(plan.train.batch_size, plan.train.micro_batch_size, world)
        repeats_forward = len(self._parts) > 1 or plan.train.activation_checkpointing
        # A repeated forward pass would count its samples in the running statistics again.
        self._statistics = StatisticsSnapshot(task if repeats_forward else nn.Identity())
        self._step = 0
        self._checks_loss = not isinstance(backend, TorchBackend)

    def begin_step(self, step: int) -> None:
        """Apart from the pass itself, because a CUDA graph cannot hold a change of seed."""
        self._step = step
        self._seed(0)

    def __call__(self, inputs: list[Any]) -> tuple[Tensors, Tensors]:
        """Leave the gradients with the back end, and return the loss terms and the outputs."""
        whole = len(self._parts) == 1
        with region("networks"):
            if whole:
                outputs = self._backend.forward(*inputs)
            else:
                outputs = self._forward_without_activations(inputs)
        self._statistics.take()
        with region("losses"):
            ends = {
                name: output.detach().requires_grad_(output.is_floating_point())
                for name, output in outputs.items()
            }
            terms = self._task.losses(ends)
            if self._checks_loss:
                self._checks_loss = False
                _refuse_parameters_in(terms["loss"], self._task)
            (terms["loss"] * self._plan.optimizer.loss_scale).backward()
        gradients = {name: end.grad for name, end in ends.items() if end.grad is not None}
        with region("networks"):
            for part, rows in enumerate(self._parts):
                attached = outputs if whole else self._forward(inputs, part)
                # An output that came from a frozen network has nowhere to send its gradient.
                learnt = [name for name in gradients if attached[name].requires_grad]
                self._backend.backward(
                    [attached[name] for name in learnt],
                    [gradients[name][rows] for name in learnt],
                    last=part == len(self._parts) - 1,
                )
        self._statistics.restore()
        return _detached(terms), _detached(outputs)

    def _seed(self, part: int) -> None:
        """Whatever the networks draw at random is then the same in a replay, and after a resume."""
        seed_torch(self._world, self._plan.seed, self._step, part, self._world.rank)

    def _forward(self, inputs: list[Any], part: int) -> Tensors:
        self._seed(part)
        return self._backend.forward(*(entries[self._parts[part]] for entries in inputs))

    def _forward_without_activations(self, inputs: list[Any]) -> Tensors:
        """The whole batch's outputs, with none of the activations behind them kept."""
        with torch.no_grad():
            parts = [self._forward(inputs, part) for part in range(len(self._parts))]
        return {name: torch.cat([outputs[name] for outputs in parts]) for name in parts[0]}


class GradientNorms:
    """The norms of the whole gradients, from the parts that this rank holds, in one reduction."""

    def __init__(
        self,
        shards: Mapping[str, Shard],
        for_lars: set[str],
        settings: OptimizerSettings,
        backend: StepBackend,
        world: World,
    ) -> None:
        self._world = world if backend.zero_stage else World(device=world.device)
        parts = {name: shard.within(shard.holder) for name, shard in shards.items()}
        held = [name for name, part in parts.items() if part.numel()]
        adapted = [name for name in held if name in for_lars]
        self._held = [shards[name] for name in held]
        self._adapted = [held.index(name) for name in adapted]
        self._weights = [parts[name] for name in adapted]
        self._lars = Lars(self._weights, settings) if adapted else None
        # The reduction holds every gradient's squared norm, and then every weight's.
        place, self._count = {name: n for n, name in enumerate(shards)}, len(shards)
        places = [place[name] for name in held] + [self._count + place[name] for name in adapted]
        self._places = torch.tensor(places, dtype=torch.int64, device=world.device)

    def measure_and_apply_lars(self, learning_rate: Tensor) -> Tensor:
        """Return the gradients' squared norms, and then apply LARS if it is the optimiser."""
        gradients = [shard.gradient() for shard in self._held]
        squares = learning_rate.new_zeros(2 * self._count)
        if gradients:
            norms = torch.stack(torch._foreach_norm(gradients + self._weights))
            squares.index_copy_(0, self._places, norms.square())
        squares = self._world.all_reduce_sum(squares)
        if self._lars:
            of_weights = self._places[len(gradients) :]
            weight_norm, gradient_norm = (
                squares.index_select(0, places).sqrt()
                for places in (of_weights, of_weights - self._count)
            )
            adapted = [gradients[n] for n in self._adapted]
            self._lars.apply(adapted, weight_norm, gradient_norm, learning_rate)
        return squares[: self._count]


def _refuse_parameters_in(loss: Tensor, task: nn.Module) -> None:
    """DeepSpeed gathers weights and averages gradients only around the networks' own pass."""
    names = {parameter: name for name, parameter in task.named_parameters()}
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        leaf: Any = getattr(node, "variable", None)
        if leaf in names:
            raise UserError(
                f"`losses` uses the parameter {names[leaf]}, whose gradient would then be wrong "
                "under DeepSpeed. Use it in `forward`, and return what the loss needs from it."
            )


def seed_torch(world: World, *parts: int | str) -> None:
    seed = derive_seed(*parts)
    # torch.manual_seed would also walk the Python stack for each kind of device that is absent.
    torch.default_generator.manual_seed(seed)
    if world.device.type == "cuda":
        torch.cuda.manual_seed(seed)


def micro_batch_slices(batch_size: int, micro_batch_size: int, world: World) -> list[slice]:
    """This rank's rows of each micro-batch, which holds the same samples on any rank count."""
    edges = range(0, batch_size + 1, micro_batch_size or batch_size)
    rows_before = [len(range(world.rank, edge, world.size)) for edge in edges]
    return [slice(start, end) for start, end in pairwise(rows_before)]


def _detached(tensors: Tensors) -> Tensors:
    return {name: tensor.detach() for name, tensor in tensors.items()}
