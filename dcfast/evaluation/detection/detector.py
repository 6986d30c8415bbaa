"""torchvision's detectors, on a feature pyramid over any convolutional encoder."""

import os
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from math import log2
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool
from torchvision.ops.poolers import LevelMapper

from dcfast.config.parts import Feeding
from dcfast.errors import UserError
from dcfast.evaluation.detection.annotations import Benchmark
from dcfast.evaluation.encoders import EvalEncoder
from dcfast.models.recompute import recompute_blocks
from dcfast.models.sizes import is_built_for_a_size
from dcfast.runtime.world import World
from dcfast_kernels.augment import sides
from dcfast_loaders import free_memory

# With a ResNet, these give the usual levels of stride 4 to 64, anchors of 32 to 512 pixels,
# 256 channels and images of 800 pixels. Encoders for small images get them in proportion.
FINEST_STRIDE = 4
ANCHOR_STRIDES = 8
WIDEST_PYRAMID = 256
SHORT_SIDE_STRIDES = 25
LONG_TO_SHORT = 1333 / 800
# Training draws its short side from this share of the full one upwards, as MoCo does.
LEAST_SCALE = {"detect": 0.6, "segment": 0.8}
TRIAL_SIDE = 128
# A step's peak over what its forward pass keeps: gradients, and the convolutions' workspace.
PEAK_TO_KEPT = 1.5


class PyramidLevel(NamedTuple):
    stage: int
    stride: int
    channels: int


class Pyramid(nn.Module):
    def __init__(self, encoder: Any, levels: list[PyramidLevel]) -> None:
        super().__init__()
        self.encoder, self._stages = encoder, [level.stage for level in levels]
        self.out_channels = min(WIDEST_PYRAMID, levels[-1].channels // 2)
        # Features learnt without labels have another scale than the learning rate was chosen for,
        # and MoCo found that normalising the new layers makes up for it.
        self.fpn = FeaturePyramidNetwork(
            [level.channels for level in levels],
            self.out_channels,
            LastLevelMaxPool(),
            norm_layer=nn.BatchNorm2d,
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.encoder.forward_stages(images).maps
        return self.fpn({str(level): maps[stage] for level, stage in enumerate(self._stages)})


def default_short_side(encoder: EvalEncoder) -> int:
    return SHORT_SIDE_STRIDES * find_levels(encoder)[-1].stride


def build_detector(task: str, encoder: EvalEncoder, classes: int, short_side: int) -> FasterRCNN:
    levels = find_levels(encoder)
    strides = [*(level.stride for level in levels), 2 * levels[-1].stride]
    anchors = AnchorGenerator(
        tuple((ANCHOR_STRIDES * stride,) for stride in strides), ((0.5, 1.0, 2.0),) * len(strides)
    )
    # torchvision draws among these in training, and takes the last in testing.
    percents = range(round(100 * LEAST_SCALE[task]), 101, 4)
    detector = (MaskRCNN if task == "segment" else FasterRCNN)(
        Pyramid(encoder.network, levels),
        num_classes=classes + 1,
        min_size=tuple(short_side * percent // 100 for percent in percents),
        max_size=round(LONG_TO_SHORT * short_side),
        image_mean=encoder.spec.mean,
        image_std=encoder.spec.std,
        rpn_anchor_generator=anchors,
    )
    # torchvision would guess these from the first batch, and keep a guess that padding had misled.
    for pool in filter(None, (detector.roi_heads.box_roi_pool, detector.roi_heads.mask_roi_pool)):
        pool.scales = [1 / level.stride for level in levels]
        pool.map_levels = LevelMapper(*(round(log2(levels[end].stride)) for end in (0, -1)))
    return detector


def check_detector_memory(
    task: str, encoder: EvalEncoder, data: Benchmark, feeding: Feeding, world: World
) -> None:
    """A GPU that runs out of memory says so, but Linux ends a process without a word."""
    if world.device.type != "cpu":
        return
    train = feeding.train
    available = free_memory()
    images = train.micro_batch_size or train.batch_size
    each = training_bytes_per_image(task, encoder, data, feeding)
    on_node = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    needed = each * -(-images // world.size) * on_node
    if needed > available:
        sizes = range(max(2, world.size), images)
        fit = [n for n in sizes if not train.batch_size % n and needed * n / images <= available]
        smaller = f"--train.micro_batch_size {fit[-1]}, " if fit else ""
        raise UserError(
            f"Training a detector on {images} images at once, with a short side of "
            f"{feeding.spec.image_size}, needs about {needed / 1e9:.1f} GB of memory, and "
            f"{available / 1e9:.1f} GB are free. Use {smaller}a smaller --data.image_size or a GPU."
        )


def training_bytes_per_image(
    task: str, encoder: EvalEncoder, data: Benchmark, feeding: Feeding
) -> float:
    """Measured on a small image and two regions, and scaled to the real ones."""
    short_side, split = min(sides(feeding.spec.image_size)), data.train.split
    trial = replace(encoder, network=deepcopy(encoder.network))
    detector = build_detector(task, trial, len(data.classes), short_side).train()
    if feeding.train.activation_checkpointing:
        recompute_blocks(detector)
    extents = torch.tensor([*split.probe(split.store.extent), (1, 1)])
    scales = torch.minimum(1 / extents.amin(1), LONG_TO_SHORT / extents.amax(1))
    # A batch is padded to its tallest and its widest image.
    pixels = float((short_side * extents * scales[:, None]).amax(0).prod())

    def kept_for_one(network: Callable[[Tensor], object], *shape: int) -> float:
        storages = {}

        def keep(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            network(torch.zeros(2, *shape))
        weights = {weight.data_ptr() for weight in detector.parameters()}
        return sum(kept.nbytes() for start, kept in storages.items() if start not in weights) / 2

    def propose(images: Tensor) -> object:
        return detector.rpn.head(list(detector.backbone(images).values()))

    heads, channels = detector.roi_heads, detector.backbone.out_channels
    regions = heads.fg_bg_sampler.batch_size_per_image
    kept_in_trial = kept_for_one(propose, encoder.spec.channels, TRIAL_SIDE, TRIAL_SIDE)
    kept = kept_in_trial * pixels / TRIAL_SIDE**2
    kept += regions * kept_for_one(heads.box_head, channels, *heads.box_roi_pool.output_size)
    if heads.has_mask():
        masks = nn.Sequential(heads.mask_head, heads.mask_predictor)
        regions *= heads.fg_bg_sampler.positive_fraction
        kept += regions * kept_for_one(masks, channels, *heads.mask_roi_pool.output_size)
    return PEAK_TO_KEPT * kept


@torch.no_grad()
def find_levels(encoder: EvalEncoder) -> list[PyramidLevel]:
    """The encoder's last feature map at each stride, up to four of them."""
    network: Any = encoder.network.eval()
    blank = torch.zeros(1, encoder.spec.channels, TRIAL_SIDE, TRIAL_SIDE)
    maps = [] if is_built_for_a_size(network) else network.forward_stages(blank).maps
    levels = {}
    for stage, output in enumerate(maps):
        stride = round(TRIAL_SIDE / output.shape[2])
        levels[stride] = PyramidLevel(stage, stride, output.shape[1])
    found = [level for stride, level in sorted(levels.items()) if stride >= FINEST_STRIDE][-4:]
    if not found or (len(levels) == 1 and network.patch_side > 1):
        raise UserError(
            f"{encoder.name} gives no pyramid of feature maps for images of any size, which a "
            "detector needs. Use a convolutional encoder."
        )
    return found
