"""Sizes of a network's input, each of which is one side or a height and a width."""

import math
from collections.abc import Sequence

from torch import nn

from dcfast_kernels.augment import Size, sides

# What most pretrained weights were trained at.
USUAL_SIZE = 224


def as_size(size: int | Sequence[int]) -> Size:
    """A square is always one number, so that equal sizes compare and are stored alike."""
    height, width = (size, size) if isinstance(size, int) else size
    return height if height == width else (height, width)


def area(size: Size) -> int:
    return math.prod(sides(size))


def shaped_like(size: Size, model: Size, multiple: int = 1) -> Size:
    """About as many pixels as `size`, in the shape of `model`. A square `model` changes nothing."""
    if isinstance(model, int):
        return size
    scale = math.sqrt(area(size) / area(model))
    return as_size([multiple * max(1, round(scale * side / multiple)) for side in model])


def is_built_for_a_size(network: nn.Module) -> bool:
    """As timm's transformers are, whose position embeddings follow the image size."""
    return bool(getattr(network, "pretrained_cfg", {}).get("fixed_input_size"))


def takes_one_size(network: nn.Module) -> bool:
    return is_built_for_a_size(network) and not getattr(network, "dynamic_img_size", False)


def in_pixels(size: Size) -> str:
    if isinstance(size, int):
        return f"{size} pixels"
    return f"{size[0]} pixels high and {size[1]} wide"


def as_flag(size: Size) -> str:
    return str(size) if isinstance(size, int) else f"{size[0]},{size[1]}"
