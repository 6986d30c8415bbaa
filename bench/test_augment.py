"""Two full views of a batch of images, with the drawing of their parameters."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch

from augment_peers import KINDS, MEAN, STD, kornia_view, torchvision_view, two_views
from dcfast_kernels.augment import augment
from dcfast_loaders.loading.views import ViewSampler


def dcfast(images, specs):
    samplers = [ViewSampler(spec, 0, view) for view, spec in enumerate(specs)]
    indices, extents = np.arange(len(images)), np.full((len(images), 2), images.shape[2:])
    epochs = count()

    def view(sampler, epoch):
        boxes = torch.from_numpy(sampler.boxes(epoch, indices, extents))
        params = sampler.params(epoch, indices)
        size, fill = sampler.spec.size, MEAN if sampler.spec.fit == "pad" else None
        return augment(images, params, size=size, boxes=boxes, fill=fill, mean=MEAN, std=STD)

    return lambda: [view(sampler, next(epochs)) for sampler in samplers]


def torchvision(images, specs):
    """Image by image, because on a batch it makes one draw for all."""
    views, on_cpu = [torchvision_view(spec) for spec in specs], images.cpu()
    return lambda: [torch.stack([view(image) for image in on_cpu]) for view in views]


def kornia(images, specs):
    views = [kornia_view(spec).to(images.device) for spec in specs]

    def run():
        batch = images / 255
        return [view(batch) for view in views]

    return run


@pytest.mark.parametrize("make", [dcfast, torchvision, kornia], ids=lambda make: make.__name__)
@pytest.mark.parametrize("size", [32, 224])
def test_augment(measure, device, size, make):
    batch = 256 if size == 32 or device.type == "cuda" else 16
    images = torch.randint(0, 256, (batch, 3, size, size), dtype=torch.uint8, device=device)
    measure(
        make(images, two_views(size)),
        subject=f"augment {batch}×{size}×{size}, two views",
        implementation=make.__name__,
        items=batch,
        unit="images",
        peer=make is not dcfast,
        # The profiler takes minutes over the hundred thousand calls of a loop over images.
        memory=make is not torchvision,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_view(measure, device, kind):
    changes, deep = KINDS[kind]
    batch = 256 if device.type == "cuda" else 16
    images = torch.randint(0, 256, (batch, 240, 320, 3), dtype=torch.uint8, device=device)
    images = (images / 255 if deep else images).permute(0, 3, 1, 2)
    measure(
        dcfast(images, [replace(spec, **changes) for spec in two_views(224)]),
        subject=f"augment {batch}×240×320, by the kind of its two views",
        implementation=kind,
        items=batch,
        unit="images",
        peer=kind == "224×224",
    )
