"""A four-layer encoder that learns something useful from 32×32 images on two cores."""

from collections import OrderedDict
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dcfast.models.backbone import Backbone, Layer, Stages, average_over_image

# Each layer halves the image. For the same arithmetic, a wide last layer beats a fifth one.
CHANNELS = (32, 64, 128, 512)
TINY_SIDE = 4


class Conv(nn.Conv2d):
    """On a tiny map in bf16, a CPU takes half the time over one matrix product of the patches."""

    is_plain_conv = True

    def forward(self, input: Tensor) -> Tensor:
        tiny = input.is_cpu and input.dtype == torch.bfloat16 and max(input.shape[2:]) <= TINY_SIDE
        if not tiny or self.stride != (2, 2):
            return super().forward(input)
        height, width = input.shape[2:]
        padded = F.pad(input, (1, 1, 1, 1)).permute(0, 2, 3, 1)
        patches = [
            padded[:, y : y + height : 2, x : x + width : 2] for y in range(3) for x in range(3)
        ]
        filters = self.weight.permute(0, 2, 3, 1).flatten(1)
        return F.linear(torch.cat(patches, dim=3), filters, self.bias).permute(0, 3, 1, 2)


class ConvBlock(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__(
            OrderedDict(
                conv=Conv(inputs, outputs, 3, stride, padding=1, bias=False),
                norm=nn.BatchNorm2d(outputs),
                relu=nn.ReLU(inplace=True),
            )
        )


def cosine_filters() -> Tensor:
    """32 filters of the cosine transform over colour, rows and columns, in pairs of either sign.

    They are all nine patterns in brightness, the three coarsest in each of two opponent colours,
    and a diagonal edge. Both signs are needed because ReLU drops one.
    """
    waves = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
    basis = torch.einsum("ai,bj,ck->abcijk", waves, waves, waves)
    # A flat pattern's variance would pass 20, where torch's fp32 BatchNorm is off by over 1e-4.
    basis[:, 0, 0] /= 4
    colours = basis[1:, [0, 0, 1], [0, 1, 0]]
    diagonal = (basis[0, 0, 1] + basis[0, 1, 0]) / 2**0.5
    filters = torch.cat([basis[0].flatten(0, 1), colours.flatten(0, 1), diagonal[None]])
    return torch.cat([filters, -filters])


class SmallNet(Backbone):
    feature_width = CHANNELS[-1]
    norms_follow_convolutions = True

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            *(ConvBlock(*pair, stride=2) for pair in pairwise((channels, *CHANNELS)))
        )
        # A buffer, so it is never trained. In a short run these score about three points of kNN
        # more than learnt filters, since their norm whitens each patch from the first step.
        # They are patterns in three colours, so any other number of channels learns its own.
        if channels == (filters := cosine_filters()).shape[1]:
            first = self.get_submodule("blocks.0.conv")
            del first.weight
            first.register_buffer("weight", filters)

    def forward(self, images: Tensor) -> Tensor:
        return average_over_image(self.blocks(images))

    def forward_stages(self, images: Tensor) -> Stages:
        maps = [images]
        for block in self.blocks:
            maps.append(block(maps[-1]))
        return Stages(average_over_image(maps[-1]), maps[1:])

    def taps(self) -> list[Layer]:
        return [
            Layer(index + 1, f"blocks.{index}.conv", f"blocks.{index}.norm", channels)
            for index, channels in enumerate(CHANNELS)
        ]

    def default_tap(self) -> int:
        return len(CHANNELS) - 1

    def trunk_to(self, tap: Layer) -> nn.Sequential:
        return nn.Sequential(*list(self.blocks)[: tap.number])
