"""The adapter: one linear layer over statistics of an encoder's stages. It is ours.

`dcfast.adapting` solves for it.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from dcfast.errors import UserError
from dcfast.models.backbone import Stages

log = logging.getLogger(__name__)

Statistic = Literal["features", "mean", "spread", "peak", "layout"]
POOLED_STAGES = 3
# Besides the encoder's own features. Solving takes time with the cube of this.
MOST_COLUMNS = 2560
# The root of 0 has no gradient.
LEAST_VARIANCE = 1e-6


class Block(NamedTuple):
    """Neighbouring columns of the adapter's input."""

    statistic: Statistic
    stage: int
    width: int


class Adapter(nn.Module):
    centre: Tensor

    def __init__(self, blocks: Sequence[Block], centre: Tensor, weight: Tensor) -> None:
        super().__init__()
        self.blocks = [Block(*block) for block in blocks]
        self.register_buffer("centre", centre)
        self.weight = nn.Parameter(weight)

    def forward(self, pooled: Tensor) -> Tensor:
        # A bias would have to cancel large terms, which bf16 rounds.
        return (pooled - self.centre) @ self.weight.T


class Pooled(nn.Module):
    """An encoder that gives its adapter's input."""

    def __init__(self, backbone: Any, blocks: Sequence[Block]) -> None:
        super().__init__()
        self.backbone, self.blocks = backbone, blocks

    def forward(self, images: Tensor) -> Tensor:
        return _pooled_input(self.backbone, self.blocks, images)


class Adapted(nn.Module):
    """An encoder that ends in an adapter."""

    def __init__(self, backbone: Any, adapter: Adapter) -> None:
        super().__init__()
        self.backbone, self.adapter = backbone, adapter
        self.feature_width, self.patch_side = len(adapter.weight), backbone.patch_side
        for name in ("pretrained_cfg", "dynamic_img_size"):  # These say which sizes it takes.
            if hasattr(backbone, name):
                setattr(self, name, getattr(backbone, name))
        self.train(backbone.training)

    def forward(self, images: Tensor) -> Tensor:
        return self.adapter(_pooled_input(self.backbone, self.adapter.blocks, images))

    def forward_stages(self, images: Tensor) -> Stages:
        stages = self.backbone.forward_stages(images)
        return Stages(self.adapter(pool(stages, self.adapter.blocks)), stages.maps)


class BothFeatures(nn.Module):
    """The adapted features and then the backbone's own, from one pass."""

    def __init__(self, encoder: Adapted) -> None:
        super().__init__()
        self.pooled = Pooled(encoder.backbone, encoder.adapter.blocks)
        self.adapter = encoder.adapter
        self.adapted_columns = slice(encoder.feature_width)
        self.own_columns = slice(encoder.feature_width, None)
        self.width = encoder.feature_width + encoder.adapter.blocks[0].width

    def forward(self, images: Tensor) -> Tensor:
        return self.of_pooled(self.pooled(images))

    def of_pooled(self, pooled: Tensor) -> Tensor:
        return torch.cat([self.adapter(pooled), pooled[:, : self.adapter.blocks[0].width]], 1)


def with_adapter(backbone: Any, adapter: Adapter | None) -> Any:
    return backbone if adapter is None else Adapted(backbone, adapter)


def split_adapter(encoder: nn.Module) -> tuple[Any, Adapter | None]:
    return (encoder.backbone, encoder.adapter) if isinstance(encoder, Adapted) else (encoder, None)


def adapter_tensors(adapter: Adapter | None) -> dict[str, Tensor]:
    """As a file holds them. No module's own tensor has a colon in its name."""
    return adapter.state_dict(prefix="adapter:") if adapter else {}


def adapter_record(adapter: Adapter | None) -> dict[str, Any]:
    return {"adapter": adapter.blocks} if adapter else {}


def take_adapter(tensors: dict[str, Tensor], record: dict[str, Any]) -> Adapter | None:
    """Remove a file's adapter from its tensors."""
    if "adapter" not in record:
        return None
    return Adapter(record["adapter"], tensors.pop("adapter:centre"), tensors.pop("adapter:weight"))


@torch.no_grad()
def choose_blocks(backbone: Any, blank: Tensor) -> list[Block]:
    """The encoder's own features, and as many other blocks as fit, the most useful first."""
    try:
        features, maps = backbone.forward_stages(blank)
    except UserError as error:
        log.info("%s So the adapter reads only the encoder's own features.", error)
        features, maps = backbone(blank), []
    blocks, room = [Block("features", -1, features.shape[1])], MOST_COLUMNS
    for block in _candidates([stage.shape[1] for stage in maps]):
        if block.width <= room:
            blocks.append(block)
            room -= block.width
    return blocks


def _candidates(widths: Sequence[int]) -> Iterator[Block]:
    # The last stage is in the encoder's own features. A transformer is read at each quarter.
    stride = max(1, len(widths) // (POOLED_STAGES + 1))
    stages = sorted(range(len(widths) - 1 - stride, -1, -stride)[:POOLED_STAGES])
    for stage in stages:
        yield Block("mean", stage, widths[stage])
        yield Block("spread", stage, widths[stage])
    for stage in stages:
        yield Block("peak", stage, widths[stage])
    for stage in stages[-1:]:
        yield Block("layout", stage, 3 * widths[stage])


def _pooled_input(backbone: Any, blocks: Sequence[Block], images: Tensor) -> Tensor:
    if len(blocks) == 1:  # It may have no stages to give.
        return backbone(images).float()
    return pool(backbone.forward_stages(images), blocks)


def pool(stages: Stages, blocks: Sequence[Block]) -> Tensor:
    columns = [_statistic(stages.maps[block.stage], block.statistic) for block in blocks[1:]]
    return torch.cat([stages.features.float(), *columns], 1)


def _statistic(maps: Tensor, statistic: Statistic) -> Tensor:
    cells = maps.float().permute(0, 2, 3, 1)
    if statistic == "mean":
        return cells.mean((1, 2))
    if statistic == "peak":
        return cells.amax((1, 2))
    if statistic == "spread":
        centred = cells - cells.mean((1, 2), keepdim=True)
        return (centred.square().mean((1, 2)) + LEAST_VARIANCE).sqrt()
    # Where in the image a channel is active: to the right, below, and along a diagonal.
    down, across = _ramp(cells, 1)[:, None, None], _ramp(cells, 2)[:, None]
    return torch.cat([(cells * ramp).mean((1, 2)) for ramp in (across, down, down * across)], 1)


def _ramp(cells: Tensor, axis: int) -> Tensor:
    """From -1 at one edge to 1 at the other."""
    count = cells.shape[axis]
    return (2 * torch.arange(count, device=cells.device) + 1 - count) / count
