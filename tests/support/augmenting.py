"""Inputs for the augmentation, and what torchvision makes of them."""

import torch
from torchvision.transforms.v2 import functional as tv

from dcfast_kernels.augment import ViewParams

ADJUSTMENTS = [tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue]


def noise(*shape):
    """The hardest input for a filter, with every hue and every kind of clipping."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(0, 256, shape, dtype=torch.uint8, generator=generator)


def mixed_params(count):
    generator = torch.Generator().manual_seed(count)
    draw = torch.rand(count, 13, generator=generator)
    return ViewParams(
        flip=draw[:, 0] < 0.5,
        jitter=torch.tensor([1.0, 1, 1, 0]) + (draw[:, 1:5] - 0.5) * (draw[:, 12:] < 0.8),
        order=draw[:, 5:9].argsort(1),
        gray=draw[:, 9] < 0.3,
        sigma=(3 * draw[:, 10] - 1).clamp(min=0),
        solarize=draw[:, 11] < 0.3,
        vertical_flip=torch.rand(count, generator=generator) < 0.5,
        quarter_turns=torch.randint(0, 4, (count,), generator=generator),
    )


def torchvision_effects(images, params, reach=None):
    """`reach` is the blur's taps on each side of the centre. The default loses none that count."""
    views = []
    for row, image in enumerate(images):
        image = tv.hflip(image) if params.flip[row] else image
        image = tv.vflip(image) if params.vertical_flip[row] else image
        image = image.rot90(params.quarter_turns[row].item(), (1, 2))
        for op in params.order[row].tolist():
            image = ADJUSTMENTS[op](image, params.jitter[row, op].item())
        image = tv.rgb_to_grayscale(image, len(image)) if params.gray[row] else image
        if sigma := params.sigma[row].item():
            taps = 2 * reach + 1 if reach else 23 if sigma <= 3 else 65
            image = tv.gaussian_blur(image, taps, sigma)
        threshold = 0.5 if image.is_floating_point() else 128
        views.append(tv.solarize(image, threshold) if params.solarize[row] else image)
    return torch.stack(views)


def errors(ours, theirs):
    """Each sample's mean error in levels."""
    return (ours - theirs.float()).abs().mean((1, 2, 3))
