"""The kernels compile for real GPUs, with the tiles and options that their launchers choose.

To stay quick, the default workloads reach every kernel and branch but not every
combination. DCFAST_COMPILE_ALL=1 crosses each loss with two dtypes and six shapes.
"""

import itertools
import math
import os
from unittest import mock

import pytest
import torch
from loss_cases import CROSS, LOSSES
from triton.runtime.jit import KernelInterface

from dcfast_kernels import triton_steps
from dcfast_kernels.algorithms import coloring, multiview, vicreg, whitening
from dcfast_kernels.ranks import join
from dcfast_kernels.triton_steps import launching
from support.triton_compile import TARGETS, compile_launches, recorded_launches

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

WORKLOADS = [
    ("whitening", BF16, 256, 4096),
    ("whitening-auto", FP16, 1001, 3001),
    ("whitening", BF16, 4096, 128),
    ("coloring", FP32, 256, 4096),
    ("coloring", BF16, 4096, 2048),
    ("coloring-factored", BF16, 256, 4096),
    ("vicreg", BF16, 256, 4096),
    ("multiview", BF16, 256, 4096),
    ("accumulator", BF16, 256, 2048),
]
ARCHITECTURES = ["sm_80", "sm_90", "sm_100", "gfx942"]
if os.environ.get("DCFAST_COMPILE_ALL"):
    shapes = [(256, 4096), (2048, 16384), (4096, 2048), (37, 131), (1001, 4099), (3001, 2051)]
    crossed = itertools.product([*CROSS, "accumulator"], [BF16, FP32], shapes)
    WORKLOADS = [(name, dtype, *shape) for name, dtype, shape in crossed]
    ARCHITECTURES = list(TARGETS)


def launches_of(name, dtype, rows, width):
    z1, z2 = torch.empty(2, rows, width, dtype=dtype, device="meta")
    batch = join(z1, None if name.endswith("auto") else z2, None, True)
    with mock.patch.object(launching, "ROUNDS_BF16", True), recorded_launches() as launches:
        if name.startswith("whitening"):
            whitening(triton_steps, batch, True, 0.005, 1e-5)
        elif name.startswith("coloring"):
            u = torch.empty(width, 64 if "factored" in name else width, device="meta")
            norm = u.new_empty((), dtype=torch.float64)
            coloring(triton_steps, batch, True, u, u if "factored" in name else None, norm, 1e-5)
        elif name == "multiview":
            four_views = join(z1.new_empty(rows, 4 * width), None, None, True)
            multiview(triton_steps, four_views, True, 4, 0.005, 1e-5)
        elif name == "vicreg":
            vicreg(triton_steps, batch, True, 25.0, 25.0, 1.0, 1e-4)
        else:
            moments = z1.new_empty(2, 2, width, dtype=torch.float64)
            triton_steps.center_and_merge(z1, z2, 1, moments)
    return launches


def all_launches():
    return [launch for workload in WORKLOADS for launch in launches_of(*workload)]


def test_the_workloads_reach_every_kernel():
    modules = [module for module in vars(triton_steps).values() if type(module) is type(os)]
    defined = {
        name
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, KernelInterface) and name.endswith("_kernel")
    }
    assert {launch.name for launch in all_launches()} == defined


@pytest.mark.parametrize("target", ARCHITECTURES)
def test_kernels_fit_the_card(target):
    on_amd = TARGETS[target].backend == "hip"
    faults = []
    with mock.patch.object(launching, "ON_AMD", on_amd):
        launches = all_launches()
    for kernel in compile_launches(launches, [target]):
        checks = {
            "shared memory": kernel.shared_bytes > TARGETS[target].shared_limit,
            f"{kernel.spilled_bytes} bytes spilled": kernel.spilled_bytes and not on_amd,
        }
        faults += [(fault, kernel.launch) for fault, found in checks.items() if found]
    assert not faults


@pytest.mark.parametrize("shape", [(256, 4096), (4096, 128)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("name", [*LOSSES, "accumulator"])
def test_every_launch_fills_an_h100(name, dtype, shape):
    """A grid does not depend on the card. The products are the library's, so none is listed."""
    launches = launches_of(name, dtype, *shape)
    if name in ("vicreg", "multiview"):
        # Its gradient is finished by then, and the last launch only adds up the loss.
        assert launches.pop().name == "finish_kernel"
    assert min(math.prod(launch.grid) for launch in launches) >= 128


def test_the_gram_product_is_cut_along_the_width_only_where_it_has_few_outputs():
    def operand(rows, width):
        with mock.patch.object(torch, "baddbmm") as library:
            launches_of("whitening", FP32, rows, width)
        return library.call_args_list[0].args[1].shape

    assert operand(256, 4096) == (16, 256, 512)
    assert operand(2048, 8192) == (2, 2048, 8192)
