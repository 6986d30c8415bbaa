"""Two full views of a batch of uint8 images, with the drawing of their parameters."""

from itertools import count

import numpy as np
import pytest
import torch

from augment_peers import MEAN, STD, kornia_view, torchvision_view, two_views
from dcfast_kernels.augment import augment
from dcfast_loaders.loading.views import ViewSampler


def dcfast(images, specs):
    samplers = [ViewSampler(spec, 0, view) for view, spec in enumerate(specs)]
    indices, extents = np.arange(len(images)), np.full((len(images), 2), images.shape[2:])
    epochs = count()

    def view(sampler, epoch):
        boxes = torch.from_numpy(sampler.boxes(epoch, indices, extents))
        params = sampler.params(epoch, indices)
        return augment(images, params, size=sampler.spec.size, boxes=boxes, mean=MEAN, std=STD)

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
