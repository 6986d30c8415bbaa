"""The two standard views, as each library's own documentation builds them."""

import torch
from torchvision.transforms import InterpolationMode, v2

from dcfast_loaders import ViewSpec

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# A tenth of the image's side is the field's habit (23 taps), but 13 are all that σ = 2 needs.
BLUR_TAPS = 13
# Views of one area: what each changes in a ViewSpec, and whether its images are deep.
KINDS = {
    "224×224": ({}, False),
    "224×224, deep": ({}, True),
    "224×224, padded": ({"fit": "pad"}, False),
    "112×448, squashed": ({"size": (112, 448), "fit": "squash"}, False),
}


def two_views(size):
    """Small images are not blurred."""
    blur = (1.0, 0.1) if size > 32 else (0.0, 0.0)
    return [ViewSpec(size, blur=blur[0]), ViewSpec(size, blur=blur[1], solarize=0.2)]


def torchvision_view(spec):
    """For one uint8 tensor."""
    jitter = v2.ColorJitter(spec.brightness, spec.contrast, spec.saturation, spec.hue)
    steps = [
        v2.RandomResizedCrop(spec.size, spec.crop_scale, interpolation=InterpolationMode.BICUBIC),
        v2.RandomHorizontalFlip(spec.flip),
        v2.RandomApply([jitter], spec.jitter),
        v2.RandomGrayscale(spec.gray),
        spec.blur and v2.RandomApply([v2.GaussianBlur(BLUR_TAPS, spec.blur_sigma)], spec.blur),
        spec.solarize and v2.RandomSolarize(128, spec.solarize),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
    ]
    return v2.Compose([step for step in steps if step])


def kornia_view(spec):
    """For a float batch. Its `resample` crop mode is the batched one, and does not antialias."""
    from kornia import augmentation as k

    size, taps = (spec.size,) * 2, (BLUR_TAPS,) * 2
    steps = [
        k.RandomResizedCrop(size, spec.crop_scale, resample="bicubic", cropping_mode="resample"),
        k.RandomHorizontalFlip(p=spec.flip),
        k.ColorJitter(spec.brightness, spec.contrast, spec.saturation, spec.hue, p=spec.jitter),
        k.RandomGrayscale(p=spec.gray),
        k.RandomGaussianBlur(taps, spec.blur_sigma, p=spec.blur) if spec.blur else None,
        k.RandomSolarize(0.0, 0.0, p=spec.solarize) if spec.solarize else None,
        k.Normalize(MEAN, STD),
    ]
    return torch.nn.Sequential(*(step for step in steps if step is not None))
