"""The DeepSpeed back end. All that dcfast knows of DeepSpeed's internals is in this file."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from dcfast.engine.backend import Shard, SlicedShard, whole_shards
from dcfast.engine.task import Tensors
from dcfast.runtime.world import World

# Stages 1 and 2 reduce one bucket while the backward pass fills the next. With three to the whole
# network, most of the traffic overlaps that pass, and the host makes only a few collectives.
BUCKETS = 3
# DeepSpeed's default buckets take 2 GB each. These hold a head 4096 wide, or one of its layers.
BUCKET_VALUES, STAGE_3_BUCKET_VALUES = 40_000_000, 20_000_000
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
        self._engine, zero, _, _ = deepspeed.initialize(
            model=network, optimizer=optimizer, config=_settings(network, stage)
        )
        self.world_size: int = self._engine.world_size
        self.zero_stage = int(self._engine.zero_optimization_stage())
        locate = _parameter_slice if stage == 3 else _optimizer_slice
        self.shards: list[Shard] = whole_shards(network)
        if stage:
            self.shards = [locate(zero, s.name, s.holder, world) for s in self.shards]

    def forward(self, *inputs: Any) -> Tensors:
        return self._engine(*inputs)

    def backward(self, outputs: list[Tensor], gradients: list[Tensor], *, last: bool) -> None:
        # The engine takes only a scalar, and this one's gradient at the outputs is `gradients`.
        pairs = zip(outputs, gradients, strict=True)
        loss = torch.stack([(output * slope).sum(dtype=torch.float32) for output, slope in pairs])
        self._engine.set_gradient_accumulation_boundary(last)
        with self._waiting_on_the_device():
            self._engine.backward(loss.sum())
        if not last:
            self._engine.step()  # Off the boundary this only counts the micro-batch.

    def step(self) -> None:
        self._engine.step()

    def close(self) -> None:
        # ZeRO's hooks form cycles through autograd, which the garbage collector cannot see.
        self._engine.destroy()

    @contextmanager
    def _waiting_on_the_device(self) -> Iterator[None]:
        """Stages 1 and 2 drain the whole device around each overlapped reduction.

        All that they need is for later work to follow the reductions, which a stream can see to.
        """
        if self.zero_stage not in (1, 2):
            yield
            return
        accelerator, reductions = get_accelerator(), self._engine.optimizer.reduction_stream
        accelerator.synchronize = lambda: accelerator.current_stream().wait_stream(reductions)
        try:
            yield
        finally:
            del accelerator.synchronize


def _settings(network: nn.Module, stage: int) -> dict[str, Any]:
    values = sum(parameter.numel() for parameter in network.parameters())
    bucket = min(BUCKET_VALUES, -(-values // BUCKETS))
    if stage == 3:
        bucket = min(STAGE_3_BUCKET_VALUES, values)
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
            "overlap_comm": True,
            # Each slice of a bucket goes to its owner alone, which is half an all-reduce's traffic.
            "reduce_scatter": True,
            "use_multi_rank_bucket_allreduce": False,
            "stage3_prefetch_bucket_size": bucket,
            "stage3_param_persistence_threshold": PERSISTENT_VALUES,
            # The loop has its own norms already. Stage 3 cannot be told so.
            "compute_grad_norm": stage not in (1, 2),
        },
    }


def _optimizer_slice(zero: Any, name: str, parameter: Any, world: World) -> SlicedShard:
    """Stages 1 and 2 join a group's tensors and cut the result, so a rank may hold none of one."""
    mapping = parameter._hp_mapping
    if mapping is None:
        holder = zero.single_partition_of_fp32_groups[0]
        return SlicedShard(name, holder, parameter.shape, partial(holder.new_zeros, 0), 0, 0, 0)
    return SlicedShard(
        name,
        holder=zero.single_partition_of_fp32_groups[mapping.param_group_index],
        shape=parameter.shape,
        gradient=lambda: mapping.get_lp_grad_fragment(parameter._index_in_param_group).view(-1),
        start_in_holder=mapping.hp_fragment_address.start,
        start_in_parameter=mapping.lp_fragment_address.start,
        count=mapping.lp_fragment_address.numel,
    )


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
