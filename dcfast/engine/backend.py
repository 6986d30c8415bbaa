"""What the loop needs from a back end, and the plain one for a single process."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dcfast.engine.shards import Shard, whole_shards
from dcfast.engine.task import Tensors


class Backend(Protocol):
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
