"""A task with its optimiser and back end: takes one step, and gives up or takes back its state."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from dcfast.artifacts.checkpoints import Checkpoint
from dcfast.engine.backend import Shard, StepBackend, TorchBackend
from dcfast.engine.batchnorm import StatisticsSnapshot, batch_norms, synchronise_batchnorm
from dcfast.engine.capture import GraphedStep
from dcfast.engine.given_optimizer import GivenOptimizer
from dcfast.engine.gradients import GradientNorms, GradientPass, seed_torch
from dcfast.engine.optimizers import FusedOptimizer, decayed_names
from dcfast.engine.plan import Plan, learning_rate
from dcfast.engine.profile import region
from dcfast.engine.reporter import StepResult
from dcfast.engine.speed import Autocast, CompiledPass, choose_speed, compile_networks
from dcfast.engine.task import Task, Tensors, Update
from dcfast.engine.transform import transformed
from dcfast.models.custom import CustomBackbone
from dcfast.models.recompute import recompute_blocks
from dcfast.runtime.launch import uses_deepspeed
from dcfast.runtime.world import World


class Trainer:
    """A step never waits on the host, so in one process a CUDA graph can hold all of it."""

    def __init__(self, task: Task, plan: Plan, world: World, start: Checkpoint | None) -> None:
        self.task, self._plan, self._world = task, plan, world
        self.step = start.step if start else 0
        self.outputs: Tensors = {}
        """The networks' outputs in the latest step."""
        self._updates = torch.tensor(start.updates if start else 0, device=world.device)
        if start:
            task.load_state_dict(under("model/", start.tensors))
        fast_paths = task.allows_fast_paths()
        synchronise_batchnorm(task, world, task.stacked_views() if fast_paths else {})
        if plan.train.activation_checkpointing:
            recompute_blocks(task)
        task.to(world.device).train()

        sharded = uses_deepspeed(world, plan.zero_stage)
        # cuDNN would otherwise reorder the filters at each call. DeepSpeed needs them contiguous,
        # and so may a user's optimiser.
        if world.device.type == "cuda" and not sharded and plan.make_optimizer is None:
            for module in task.modules():
                if isinstance(module, nn.Conv2d):
                    module.to(memory_format=torch.channels_last)

        self.speed = choose_speed(plan, world, fast_paths=fast_paths)
        if self.speed.compiled:
            compile_networks(task)
        network = Autocast(task, world.device, self.speed.precision)
        decayed = decayed_names(task, plan.optimizer)
        self.optimizer: FusedOptimizer | GivenOptimizer
        if plan.make_optimizer is None:
            self.optimizer = FusedOptimizer(task, decayed, plan.optimizer, world)
        else:
            self.optimizer = GivenOptimizer(task, decayed, plan, world)
        # Stage 3 takes apart even the weights that are not trained, which have no shard.
        self._frozen: dict[Tensor, Tensor] = {
            weight: weight.detach().clone()
            for weight in task.parameters()
            if sharded and plan.zero_stage == 3 and not weight.requires_grad
        }
        inner = self.optimizer.inner
        self.backend: StepBackend
        if sharded:
            from dcfast.engine import zero  # Importing DeepSpeed takes seconds.

            if plan.zero_stage in (1, 2):
                self.backend = zero.ScatteringBackend(
                    network, inner, world, plan.zero_stage, overlaps=_can_overlap(task, plan)
                )
            else:
                self.backend = zero.DeepSpeedBackend(network, inner, world, plan.zero_stage)
        else:
            self.backend = TorchBackend(network, inner)
        self._shards = {shard.name.removeprefix("inner."): shard for shard in self.backend.shards}
        self._shard_of: dict[Tensor, Shard] = {
            task.get_parameter(name): shard for name, shard in self._shards.items()
        }
        self.optimizer.load(self._shards, start)
        is_lars = plan.optimizer.name == "lars" and plan.make_optimizer is None
        adapted = decayed if is_lars else set()
        self._norms = GradientNorms(self._shards, adapted, plan.optimizer, self.backend, world)
        self._gradient_pass = GradientPass(task, self.backend, plan, world)
        self._statistics = StatisticsSnapshot(task)
        self._term_names: list[str] = []
        self._advance: Callable[[list[Any]], tuple[Tensor, Tensors]] = self._compute
        self._find_gradients: Callable[[list[Any]], tuple[Tensors, Tensors]] = self._gradient_pass
        if self.speed.compiled:
            self._find_gradients = CompiledPass(
                self._gradient_pass, self._undo_pass, required=bool(plan.engine.compile)
            )
        if self.speed.graphed:
            self._advance = GraphedStep(self._compute, inner, required=bool(plan.engine.cuda_graph))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._advance, self.outputs = self._compute, {}
        self.backend.close()

    def train_step(self, batch: Any) -> StepResult:
        """Take the next step. If something in it is not finite, it changes nothing."""
        lr = self.optimizer.set_rate(learning_rate(self._plan, self.step))
        seed_torch(self._world, self._plan.seed, self.step, "schedule")
        self.task.begin_step(self.step / self._plan.total_steps)
        batch = transformed(batch, self._plan, self.step, self._world)
        inputs = self.task.inputs(batch, self.step)
        self._gradient_pass.begin_step(self.step)
        readings, self.outputs = self._advance(inputs)
        self.step += 1
        # A graph writes its next readings over these.
        return StepResult(self.step, lr, readings.clone(), self._term_names, list(self._shards))

    def weights(self, prefix: str = "") -> Tensors:
        """A CPU copy of the whole weights and buffers under `prefix`. Every rank must call it."""
        return {
            name: self._whole(tensor).to("cpu", copy=True)
            for name, tensor in under(prefix, self.task.state_dict(keep_vars=True)).items()
        }

    def checkpoint(self) -> Checkpoint:
        """All that the next steps depend on. Every rank must call it."""
        tensors = {f"model/{name}": tensor for name, tensor in self.weights().items()}
        return Checkpoint(self.step, int(self._updates), tensors | self.optimizer.state())

    def _compute(self, inputs: list[Any]) -> tuple[Tensor, Tensors]:
        self._statistics.take()
        terms, outputs = self._find_gradients(inputs)
        self._term_names = list(terms)
        with region("optimiser"):
            squares = self._norms.measure_and_apply_lars(self.optimizer.rate)
            readings = torch.cat([torch.stack(list(terms.values())), squares])
            taken = readings.isfinite().all()
            self.optimizer.step(self.backend, taken)
            self._updates += taken
            self._statistics.restore_unless(taken)
            self.task.end_step(Update(outputs, taken, self._whole))
        return readings, outputs

    def _undo_pass(self) -> None:
        self._statistics.restore()
        self.task.zero_grad()
        self._gradient_pass.begin_step(self.step)

    def _whole(self, tensor: Tensor) -> Tensor:
        """Only stage 3 takes the weights themselves apart."""
        if self.backend.zero_stage == 3 and (shard := self._shard_of.get(tensor)):
            return shard.assemble(shard.within(shard.holder), self._world)
        return self._frozen.get(tensor, tensor).detach()


def _can_overlap(task: Task, plan: Plan) -> bool:
    """Whether gradients sent during the backward pass keep one order with the norms' collectives.

    A detector, or a user's module, may take another branch on each rank.
    """
    is_custom = any(isinstance(module, CustomBackbone) for module in task.modules())
    return (plan.static_shapes and not is_custom) or not any(n.training for n in batch_norms(task))


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
