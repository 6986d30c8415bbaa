"""torchvision's detectors, on a feature pyramid over any convolutional encoder."""

from contextlib import ExitStack
from math import log2
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool
from torchvision.ops.poolers import LevelMapper

from dcfast.errors import UserError
from dcfast.evaluation.subject import Subject
from dcfast.models.backbone import Backbone

# With a ResNet, these give the usual levels of stride 4 to 64, anchors of 32 to 512 pixels,
# 256 channels and images of 800 pixels. Encoders for small images get them in proportion.
FINEST_STRIDE = 4
ANCHOR_STRIDES = 8
WIDEST_PYRAMID = 256
SHORT_SIDE_STRIDES = 25
LONG_TO_SHORT = 1333 / 800
# Training draws its short side from this share of the full one upwards, as MoCo does.
LEAST_SCALE = {"detect": 0.6, "segment": 0.8}
SURVEY_SIDE = 128


class Level(NamedTuple):
    module: str
    stride: int
    channels: int


class Pyramid(nn.Module):
    def __init__(self, encoder: nn.Module, levels: list[Level]) -> None:
        super().__init__()
        self.encoder, self._modules_read = encoder, [level.module for level in levels]
        self.out_channels = min(WIDEST_PYRAMID, levels[-1].channels // 2)
        # Features learnt without labels have another scale than the rate was chosen for, and
        # MoCo found that normalising the new layers makes up for it.
        self.fpn = FeaturePyramidNetwork(
            [level.channels for level in levels],
            self.out_channels,
            LastLevelMaxPool(),
            norm_layer=nn.BatchNorm2d,
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = _outputs_of(self.encoder, self._modules_read, images)
        return self.fpn({str(level): maps[name] for level, name in enumerate(self._modules_read)})


def default_short_side(subject: Subject) -> int:
    return SHORT_SIDE_STRIDES * find_levels(subject)[-1].stride


def build_detector(task: str, subject: Subject, classes: int, short_side: int) -> FasterRCNN:
    levels = find_levels(subject)
    strides = [*(level.stride for level in levels), 2 * levels[-1].stride]
    anchors = AnchorGenerator(
        tuple((ANCHOR_STRIDES * stride,) for stride in strides), ((0.5, 1.0, 2.0),) * len(strides)
    )
    # torchvision draws among these in training, and takes the last in testing.
    percents = range(round(100 * LEAST_SCALE[task]), 101, 4)
    detector = (MaskRCNN if task == "segment" else FasterRCNN)(
        Pyramid(subject.network, levels),
        num_classes=classes + 1,
        min_size=tuple(short_side * percent // 100 for percent in percents),
        max_size=round(LONG_TO_SHORT * short_side),
        image_mean=subject.spec.mean,
        image_std=subject.spec.std,
        rpn_anchor_generator=anchors,
    )
    # torchvision would guess these from the first batch, and keep a guess that padding had misled.
    for pool in filter(None, (detector.roi_heads.box_roi_pool, detector.roi_heads.mask_roi_pool)):
        pool.scales = [1 / level.stride for level in levels]
        pool.map_levels = LevelMapper(*(round(log2(levels[end].stride)) for end in (0, -1)))
    return detector


@torch.no_grad()
def find_levels(subject: Subject) -> list[Level]:
    """The encoder's last feature map at each stride, up to four of them."""
    encoder = subject.network.eval()
    names = []
    if isinstance(encoder, Backbone) and not hasattr(encoder, "feature_info"):
        names = [layer.source for layer in encoder.taps()]
    elif not getattr(encoder, "pretrained_cfg", {}).get("fixed_input_size"):
        names = [stage["module"] for stage in getattr(encoder, "feature_info", ())]
    blank = torch.zeros(1, 3, SURVEY_SIDE, SURVEY_SIDE)
    levels = {}
    for name, output in (_outputs_of(encoder, names, blank) if names else {}).items():
        if output.ndim == 4 and output.shape[2] == output.shape[3]:
            stride = round(SURVEY_SIDE / output.shape[2])
            levels[stride] = Level(name, stride, output.shape[1])
    found = [level for stride, level in sorted(levels.items()) if stride >= FINEST_STRIDE][-4:]
    if not found:
        raise UserError(
            f"{subject.name} gives no feature maps for images of any size, which a detector "
            "needs. Use a convolutional encoder."
        )
    return found


def _outputs_of(encoder: nn.Module, names: list[str], images: Tensor) -> dict[str, Tensor]:
    modules = {encoder.get_submodule(name): name for name in names}
    outputs: dict[str, Tensor] = {}
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(
                module.register_forward_hook(lambda m, _, out: outputs.update({modules[m]: out}))
            )
        encoder(images)
    return outputs
