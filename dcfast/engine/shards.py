"""A parameter as one rank's optimiser holds it: whole, or as a slice of one of ZeRO's buffers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dcfast.runtime.world import World


@dataclass(frozen=True)
class WholeShard:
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
        return world.sum(whole)


Shard = WholeShard | SlicedShard


def whole_shards(network: nn.Module) -> list[Shard]:
    return [WholeShard(name, p) for name, p in network.named_parameters() if p.requires_grad]
