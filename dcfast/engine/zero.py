"""The DeepSpeed back end. All that dcfast knows of DeepSpeed's internals is in this file."""

import logging
import os
import warnings
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import groups
from torch import Tensor, nn

from dcfast.engine.backend import Shard, SlicedShard, whole_shards
from dcfast.engine.reducer import FlatGroup, GradientReducer
from dcfast.engine.task import Tensors
from dcfast.runtime.world import World

# DeepSpeed's default buckets take 2 GB each. These hold a 4096×4096 layer, and take 80 MB.
BUCKET_VALUES = 20_000_000
# Stage 3 keeps tensors up to this size whole: gathering them costs more time than it saves memory.
PERSISTENT_VALUES = 100_000


class DeepSpeedBackend:
    def __init__(
        self, network: nn.Module, optimizer: torch.optim.Optimizer, world: World, stage: int
    ) -> None:
        # dcfast uses none of DeepSpeed's compiled operators. Probing for them starts nine
        # subprocesses, and a CPU would then spend a minute compiling an all-reduce that gloo has.
        vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False
        deepspeed.utils.logger.setLevel(logging.ERROR)
        # These are about calls that DeepSpeed makes, which our users can do nothing about.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        os.environ.setdefault("LOCAL_RANK", "0")
        # DeepSpeed would make a second group. Under NCCL, a collective that is in flight on one
        # while a norm starts its own on the other can deadlock.
        groups._WORLD_GROUP = dist.group.WORLD
        self._engine, zero, _, _ = deepspeed.initialize(
            model=network, optimizer=optimizer, config=_settings(network, stage)
        )
        self.world_size: int = self._engine.world_size
        self.zero_stage = int(self._engine.zero_optimization_stage())
        self._network, self._zero = network, zero
        self.shards: list[Shard] = whole_shards(network)
        if stage == 3:
            self.shards = [_parameter_slice(zero, s.name, s.holder, world) for s in self.shards]

    def forward(self, *inputs: Any) -> Tensors:
        return self._engine(*inputs)

    def backward(self, outputs: list[Tensor], gradients: list[Tensor], *, last: bool) -> None:
        # The engine takes only a scalar, and this one's gradient at the outputs is `gradients`.
        pairs = zip(outputs, gradients, strict=True)
        loss = torch.stack([(output * slope).sum(dtype=torch.float32) for output, slope in pairs])
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss.sum())
        if not last:
            self._engine.step()  # Off the boundary this only counts the micro-batch.

    def step(self) -> None:
        self._engine.step()

    def close(self) -> None:
        # ZeRO's hooks form cycles through autograd, which the garbage collector cannot see.
        self._engine.destroy()


class ScatteringBackend(DeepSpeedBackend):
    """Stages 1 and 2. DeepSpeed slices, steps and gathers the weights, and we reduce gradients."""

    def __init__(
        self,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        world: World,
        stage: int,
        *,
        overlaps: bool,
    ) -> None:
        super().__init__(network, optimizer, world, stage)
        zero = self._zero
        for hook in zero._grad_acc_hooks:
            hook.remove()
        layouts = zero.round_robin_bit16_groups, zero.round_robin_bit16_offsets, zero.partition_size
        groups = [FlatGroup(p, offsets, int(n)) for p, offsets, n in zip(*layouts, strict=True)]
        order = [shard.holder for shard in self.shards]
        self._reducer = GradientReducer(groups, order, overlaps=overlaps)
        self.shards = [self._slice_of(shard.name, shard.holder) for shard in self.shards]

    def forward(self, *inputs: Any) -> Tensors:
        return self._network(*inputs)

    def backward(self, outputs: list[Tensor], gradients: list[Tensor], *, last: bool) -> None:
        shares = [gradient / self.world_size for gradient in gradients]
        self._reducer.backward(outputs, shares, sends=last or self.zero_stage == 2)

    def step(self) -> None:
        for group, flat in enumerate(self._reducer.slices):
            self._zero.averaged_gradients[group] = SimpleNamespace(flat_partition=flat)
        self._zero.step()
        self._reducer.end_step()

    def close(self) -> None:
        self._reducer.close()
        super().close()

    def _slice_of(self, name: str, parameter: Any) -> SlicedShard:
        """A group's tensors are joined and the result is cut, so a rank may hold none of one."""
        group = start = start_in_parameter = count = 0
        if (mapping := parameter._hp_mapping) is not None:
            group, start = mapping.param_group_index, mapping.hp_fragment_address.start
            start_in_parameter = mapping.lp_fragment_address.start
            count = mapping.lp_fragment_address.numel
        holder = self._zero.single_partition_of_fp32_groups[group]
        gradient = self._reducer.slices[group].narrow(0, start, count)
        return SlicedShard(
            name, holder, parameter.shape, lambda: gradient, start, start_in_parameter, count
        )


def _settings(network: nn.Module, stage: int) -> dict[str, Any]:
    bucket = min(BUCKET_VALUES, sum(parameter.numel() for parameter in network.parameters()))
    return {
        # The loop owns the batch, the accumulation and the precision.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        # The optimisers are elementwise, so flat slices suit them.
        "zero_allow_untested_optimizer": True,
        "timers": {"throughput": {"enabled": False}},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
            "stage3_param_persistence_threshold": PERSISTENT_VALUES,
            # The loop has its own norms already. Stage 3 cannot be told so.
            "compute_grad_norm": stage not in (1, 2),
        },
    }


def _parameter_slice(zero: Any, name: str, parameter: Any, world: World) -> SlicedShard:
    """Stage 3 cuts each tensor into equal parts, and pads the last ones."""
    group, offset, padded = zero.grad_position[zero.get_param_id(parameter)]
    start = world.rank * padded
    count = max(0, min(padded, parameter.ds_numel - start))
    return SlicedShard(
        name,
        holder=zero.fp32_partitioned_groups_flat[group],
        shape=parameter.ds_shape,
        gradient=lambda: deepspeed.utils.safe_get_local_grad(parameter)[:count],
        start_in_holder=offset,
        start_in_parameter=start,
        count=count,
    )
