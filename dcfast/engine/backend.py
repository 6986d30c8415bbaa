"""What the loop needs from a back end, how that holds the weights, and the plain one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dcfast.engine.task import Tensors
from dcfast.runtime.world import World


@dataclass(frozen=True)
class WholeShard:
    """A parameter as one rank's optimiser holds it. Under ZeRO that is a `SlicedShard`."""

    name: str
    holder: nn.Parameter
    """The tensor that the optimiser steps, and keeps its state for."""

    @property
    def shape(self) -> torch.Size:
        return self.holder.shape

    def gradient(self) -> Tensor:
        if self.holder.grad is None:  # As under ZeRO, an unused parameter has a zero gradient.
            self.holder.grad = torch.zeros_like(self.holder)
        return self.holder.grad

    def within(self, held: Tensor) -> Tensor:
        """This parameter's part of `held`, which is laid out as the holder is."""
        return held.detach()

    def share_of(self, whole: Tensor) -> Tensor:
        """This rank's part of `whole`, which is laid out as the parameter is."""
        return whole

    def assemble(self, part: Tensor, world: World) -> Tensor:
        """The whole tensor, from each rank's part of it."""
        return part


@dataclass(frozen=True)
class SlicedShard:
    """As `WholeShard`, for `count` values that may be none at all."""

    name: str
    holder: Tensor
    shape: torch.Size
    gradient: Callable[[], Tensor]
    start_in_holder: int
    start_in_parameter: int
    count: int

    def within(self, held: Tensor) -> Tensor:
        return held.detach()[self.start_in_holder :][: self.count]

    def share_of(self, whole: Tensor) -> Tensor:
        return whole.flatten()[self.start_in_parameter :][: self.count]

    def assemble(self, part: Tensor, world: World) -> Tensor:
        whole = part.new_zeros(self.shape)
        self.share_of(whole).copy_(part)
        return world.all_reduce_sum(whole)


Shard = WholeShard | SlicedShard


def whole_shards(network: nn.Module) -> list[Shard]:
    return [WholeShard(name, p) for name, p in network.named_parameters() if p.requires_grad]


class StepBackend(Protocol):
    world_size: int
    zero_stage: int
    shards: list[Shard]

    def forward(self, *inputs: Any) -> Tensors: ...

    def backward(self, outputs: list[Tensor], gradients: list[Tensor], *, last: bool) -> None:
        """Add to the weights' gradients. The `last` call of a step averages them over ranks."""

    def step(self) -> None:
        """Step the optimiser, and clear the gradients."""

    def close(self) -> None:
        """Give back the device's memory, which the next stage needs."""


class TorchBackend:
    world_size = 1
    zero_stage = 0

    def __init__(self, network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._network = network
        self._optimizer = optimizer
        self.shards = whole_shards(network)

    def forward(self, *inputs: Any) -> Tensors:
        return self._network(*inputs)

    def backward(self, outputs: list[Tensor], gradients: list[Tensor], *, last: bool) -> None:
        torch.autograd.backward(outputs, gradients)

    def step(self) -> None:
        self._optimizer.step()
        self._network.zero_grad()

    def close(self) -> None:
        self._optimizer.state.clear()
