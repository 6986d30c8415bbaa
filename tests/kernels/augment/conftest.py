import pytest
import torch

from dcfast_kernels.augment import ViewParams, augment


@pytest.fixture(params=["torch", "triton"])
def run(request, device):
    """`augment` on this back end, in levels from 0 to 255 on the CPU."""

    def run(images, params=None, **options):
        params = params or ViewParams.neutral(len(images))
        moved = images.to(device) if torch.is_tensor(images) else [i.to(device) for i in images]
        return 255 * augment(moved, params, backend=request.param, **options).cpu()

    return run
