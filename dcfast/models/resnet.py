"""torchvision's ResNets as encoders, under torchvision's own parameter names."""

from typing import Any

from torch import Tensor, nn
from torchvision.models import resnet

from dcfast.models.backbone import Backbone, Layer, Stages

LAYOUTS = {
    "resnet18": (resnet.BasicBlock, [2, 2, 2, 2]),
    "resnet50": (resnet.Bottleneck, [3, 4, 6, 3]),
}
BLOCKS = (resnet.BasicBlock, resnet.Bottleneck)


class ResNet(resnet.ResNet, Backbone):
    conv1: nn.Conv2d
    bn1: nn.Module
    relu: nn.Module
    maxpool: nn.Module
    layer1: nn.Sequential
    layer2: nn.Sequential
    layer3: nn.Sequential
    layer4: nn.Sequential
    avgpool: nn.Module
    fc: Any
    norms_follow_convolutions = True

    def __init__(self, name: str, channels: int, *, small_stem: bool) -> None:
        super().__init__(*LAYOUTS[name])
        self.feature_width = self.fc.in_features
        self.fc = nn.Identity()
        if small_stem or channels != self.conv1.in_channels:
            side, stride = (3, 1) if small_stem else (7, 2)
            self.conv1 = nn.Conv2d(channels, 64, side, stride, side // 2, bias=False)
            nn.init.kaiming_normal_(self.conv1.weight, mode="fan_out", nonlinearity="relu")
        if small_stem:
            self.maxpool = nn.Identity()

    def forward_stages(self, images: Tensor) -> Stages:
        """The stem and the four layers, which are the stages of timm's ResNets too."""
        maps = [self.relu(self.bn1(self.conv1(images)))]
        maps.append(self.layer1(self.maxpool(maps[0])))
        for layer in (self.layer2, self.layer3, self.layer4):
            maps.append(layer(maps[-1]))
        return Stages(self.avgpool(maps[-1]).flatten(1), maps)

    def taps(self) -> list[Layer]:
        layers = [Layer(1, "conv1", "bn1", self.conv1.out_channels)]
        for name, block in self._blocks():
            steps = _steps(block)
            for index, (conv, _) in enumerate(steps, start=1):
                # A block's last convolution is activated after the shortcut joins it.
                source = name if index == len(steps) else f"{name}.bn{index}"
                layers.append(
                    Layer(len(layers) + 1, f"{name}.conv{index}", source, conv.out_channels)
                )
        return layers

    def default_tap(self) -> int:
        return len(self.taps()) - len(_steps(self.layer4[-1])) + 1

    def trunk_to(self, tap: Layer) -> nn.Sequential:
        trunk = nn.Sequential(self.conv1, self.bn1, self.relu)
        remaining = tap.number - 1
        if remaining:
            trunk.append(self.maxpool)
        for _, block in self._blocks():
            steps = _steps(block)
            if remaining < len(steps):
                for conv, norm in steps[:remaining]:
                    trunk.extend([conv, norm, nn.ReLU(inplace=True)])
                break
            trunk.append(block)
            remaining -= len(steps)
        return trunk

    def _blocks(self) -> list[tuple[str, nn.Module]]:
        return [(name, block) for name, block in self.named_modules() if isinstance(block, BLOCKS)]


def _steps(block: nn.Module) -> list[tuple[nn.Conv2d, nn.Module]]:
    """The convolutions of a block's main path, each with its norm."""
    count = 3 if isinstance(block, resnet.Bottleneck) else 2
    return [(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in range(1, count + 1)]
