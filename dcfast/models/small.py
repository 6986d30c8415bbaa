"""A five-layer encoder that learns something useful from 32×32 images on two cores."""

from collections import OrderedDict

from torch import Tensor, nn

from dcfast.models.backbone import Backbone, Layer

CHANNELS = (32, 64, 128, 128, 256)
STRIDES = (2, 2, 2, 1, 2)


class ConvBlock(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__(
            OrderedDict(
                conv=nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
                norm=nn.BatchNorm2d(outputs),
                relu=nn.ReLU(inplace=True),
            )
        )


class SmallNet(Backbone):
    feature_width = CHANNELS[-1]

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*map(ConvBlock, (3, *CHANNELS), CHANNELS, STRIDES))

    def forward(self, images: Tensor) -> Tensor:
        return self.blocks(images).mean((2, 3))

    def layers(self) -> list[Layer]:
        return [
            Layer(index + 1, f"blocks.{index}.conv", f"blocks.{index}.norm", channels)
            for index, channels in enumerate(CHANNELS)
        ]

    def default_tap(self) -> int:
        return len(CHANNELS) - 1

    def trunk(self, tap: Layer) -> nn.Sequential:
        return nn.Sequential(*list(self.blocks)[: tap.number])
