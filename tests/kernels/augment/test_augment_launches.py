"""What the Triton back end asks of a GPU, counted without one."""

import math
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from dcfast_kernels.augment import ViewParams, augment, triton_views
from support.triton_compile import TARGETS, compile_launches, recorded_launches

SECTOR_BYTES, WARP, REGISTERS_OF_A_MULTIPROCESSOR = 32, 32, 2**16


def interleaved(count, size, channels, device):
    images = torch.empty(count, size, size, channels, dtype=torch.uint8, device=device)
    return images.permute(0, 3, 1, 2)


def blurring(count, blurred):
    """The last samples are the blurred ones."""
    return replace(ViewParams.neutral(count), sigma=2.0 * (torch.arange(count) >= count - blurred))


def test_the_launches_compile_for_real_gpus(device):
    small = torch.zeros(2, 3, 32, 32, dtype=torch.uint8, device=device)
    boxes = torch.tensor([[1, 1, 20, 20]] * 2)
    with recorded_launches() as launches:
        for mode in ("bicubic", "bilinear"):
            augment(
                small, blurring(2, 0), size=32, boxes=boxes, interpolation=mode, backend="triton"
            )
        augment(interleaved(10, 224, 3, device), blurring(10, 5), size=224, backend="triton")
        for channels, crops in [(1, None), (4, None), (13, boxes)]:
            images = interleaved(2, 64, channels, device)
            augment(images, blurring(2, 1), size=64, boxes=crops, backend="triton")
    compiled = compile_launches(launches, ["sm_80", "sm_90"])
    assert len(compiled) == 24
    for kernel in compiled:
        options = kernel.launch.kwargs
        assert kernel.shared_bytes <= TARGETS[kernel.target].shared_limit
        assert kernel.spilled_bytes == 0
        assert kernel.uses_tensor_cores == bool(options.get("BLUR") or options.get("SUPPORT"))
        if options["T"].rgb:
            at_once = 2 if kernel.uses_tensor_cores else 3
            registers = kernel.registers * WARP * options["num_warps"]
            assert at_once * registers <= REGISTERS_OF_A_MULTIPROCESSOR


@pytest.mark.parametrize("fill", [None, (0.5,) * 3], ids=["whole", "padded"])
def test_deep_rectangular_launches_compile_with_no_spills(device, fill):
    images, boxes = interleaved(2, 64, 3, device).float(), torch.tensor([[1, 1, 20, 20]] * 2)
    with recorded_launches() as launches:
        augment(images, blurring(2, 1), size=(96, 224), boxes=boxes, fill=fill, backend="triton")
    compiled = compile_launches(launches, ["sm_80", "sm_90"])
    assert len(compiled) == 4
    for kernel in compiled:
        assert kernel.launch.kwargs["T"].deep
        assert kernel.shared_bytes <= TARGETS[kernel.target].shared_limit
        assert kernel.spilled_bytes == 0
        assert kernel.uses_tensor_cores


@pytest.mark.parametrize(
    ("size", "blurred", "second_pass"),
    [
        (224, 0, [(256, False)]),
        (224, 256, [(256, True)]),
        (224, 25, [(25, True), (231, False)]),
        (96, 25, [(25, True), (231, False)]),
        (32, 0, [(256, False)]),
        (32, 25, [(256, True)]),
    ],
)
def test_only_blurred_samples_take_the_blur_kernel_and_every_launch_fills_a_card(
    device, size, blurred, second_pass
):
    with recorded_launches() as launches:
        images = interleaved(256, size, 3, device)
        augment(images, blurring(256, blurred), size=size, backend="triton")
    assert [(launch.grid[0], launch.kwargs["BLUR"]) for launch in launches[1:]] == second_pass
    assert min(math.prod(launch.grid) for launch in launches) >= 128


def test_separate_launches_give_each_sample_its_own_view(device):
    images = torch.randint(0, 256, (3, 3, 12, 12), dtype=torch.uint8, device=device)
    params = replace(ViewParams.neutral(3), sigma=torch.tensor([0.0, 1.0, 0.0]))
    params.jitter[:, 1] = 0.5
    with patch.object(triton_views, "ENOUGH_PROGRAMS", 1):
        apart = augment(images, params, size=12, backend="triton")
    assert 255 * (apart - augment(images, params, size=12, backend="torch")).abs().max() < 0.2


@pytest.mark.skipif(torch.cuda.is_available(), reason="It watches Triton's interpreter.")
@pytest.mark.parametrize("turns", [0, 1])
def test_a_blurred_view_touches_few_more_sectors_than_it_must(turns):
    """A warp takes 32 neighbours of a flat index, and pays for each sector that they touch."""
    size, accesses = 64, {"create_masked_load": [], "create_masked_store": []}

    def watch(name):
        original = getattr(InterpreterBuilder, name)

        def watched(builder, pointers, *rest):
            accesses[name].append((pointers.data, rest[name.endswith("store")].data))
            return original(builder, pointers, *rest)

        return patch.object(InterpreterBuilder, name, watched)

    def overhead(name, tensor):
        sectors = 0
        for addresses, mask in accesses[name]:
            if 0 <= int(addresses[mask].min(initial=2**63)) - tensor.data_ptr() < tensor.nbytes:
                assert addresses.ndim == 1
                warps = np.flatnonzero(mask) // WARP
                sectors += len(set(zip(warps, addresses[mask] // SECTOR_BYTES, strict=True)))
        return sectors * SECTOR_BYTES / tensor.nbytes

    images = interleaved(1, size, 3, "cpu")
    params = replace(blurring(1, 1), quarter_turns=torch.tensor([turns]))
    with watch("create_masked_load"), watch("create_masked_store"):
        views = augment(images, params, size=size, backend="triton")
    assert 1 <= overhead("create_masked_store", views) <= 1.3
    # Each of the two passes must read the image once.
    assert 1 <= overhead("create_masked_load", images) / 2 <= 3
