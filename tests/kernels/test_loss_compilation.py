"""The kernels compile for real GPUs, with the tiles and options that their launchers choose.

To stay quick, the default workloads reach every kernel, branch and tile size but not every
combination. DCFAST_COMPILE_ALL=1 crosses each loss with two dtypes and six shapes.
"""

import itertools
import os
from unittest import mock

import pytest
import torch
from loss_cases import CROSS
from triton.runtime.jit import KernelInterface

from dcfast_kernels import triton_steps
from dcfast_kernels.algorithms import coloring, vicreg, whitening
from dcfast_kernels.ranks import join
from dcfast_kernels.triton_steps import launching
from support.triton_compile import TARGETS, compile_launches, recorded_launches

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
PRODUCTS = {"gram_kernel", "residual_kernel", "product_kernel"}

WORKLOADS = [
    ("whitening", BF16, 256, 4096),
    ("whitening", FP32, 256, 4096),
    ("whitening-auto", FP16, 1001, 3001),
    ("whitening", BF16, 4096, 2048),
    ("coloring", BF16, 256, 4096),
    ("coloring", FP32, 512, 256),
    ("coloring-factored", BF16, 256, 4096),
    ("coloring-factored", BF16, 4096, 2048),
    ("vicreg", BF16, 256, 4096),
    ("accumulator", BF16, 256, 2048),
]
ARCHITECTURES = ["sm_80", "sm_90", "sm_100", "gfx942"]
if os.environ.get("DCFAST_COMPILE_ALL"):
    shapes = [(256, 4096), (2048, 16384), (4096, 2048), (37, 131), (1001, 4099), (3001, 2051)]
    crossed = itertools.product([*CROSS, "accumulator"], [BF16, FP32], shapes)
    WORKLOADS = [(name, dtype, *shape) for name, dtype, shape in crossed]
    ARCHITECTURES = list(TARGETS)


def launches_of(name, dtype, rows, width, on_amd=False):
    z1, z2 = torch.empty(2, rows, width, dtype=dtype, device="meta")
    batch = join(z1, None if name.endswith("auto") else z2, None, True)
    with (
        mock.patch.multiple(launching, INTERPRETED=False, ON_AMD=on_amd),
        recorded_launches() as launches,
    ):
        if name.startswith("whitening"):
            whitening(triton_steps, batch, True, 0.005, 1e-5)
        elif name.startswith("coloring"):
            u = torch.empty(width, 64 if "factored" in name else width, device="meta")
            norm = u.new_empty((), dtype=torch.float64)
            coloring(triton_steps, batch, True, u, u if "factored" in name else None, norm, 1e-5)
        elif name == "vicreg":
            vicreg(triton_steps, batch, True, 25.0, 25.0, 1.0, 1e-4)
        else:
            moments = z1.new_empty(2, 2, width, dtype=torch.float64)
            x, y = triton_steps.center_and_merge(z1, z2, 1, moments)
            triton_steps.add_product(x.new_empty(width, width), x.T, y, 1.0)
    return launches


def all_launches(on_amd=False):
    return [launch for workload in WORKLOADS for launch in launches_of(*workload, on_amd)]


def test_the_workloads_reach_every_kernel_and_tile():
    modules = [module for module in vars(triton_steps).values() if type(module) is type(os)]
    defined = {
        name
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, KernelInterface) and name.endswith("_kernel")
    }
    launches = all_launches()
    assert {launch.name for launch in launches} == defined
    for name in PRODUCTS:
        tiles = {launch.kwargs["TILE"] for launch in launches if launch.name == name}
        assert tiles == ({32, 64, 128} if name == "product_kernel" else {32, 64}), name


@pytest.mark.parametrize("target", ARCHITECTURES)
def test_kernels_fit_the_card(target):
    on_amd = TARGETS[target].backend == "hip"
    faults = []
    for kernel in compile_launches(all_launches(on_amd), [target]):
        checks = {
            "shared memory": kernel.shared_bytes > TARGETS[target].shared_limit,
            f"{kernel.spilled_bytes} bytes spilled": kernel.spilled_bytes and not on_amd,
            "no tensor cores": kernel.name in PRODUCTS and not kernel.uses_tensor_cores,
        }
        faults += [(fault, kernel.launch) for fault, found in checks.items() if found]
    assert not faults


@pytest.mark.parametrize(("setting", "expected"), [("highest", "tf32x3"), ("high", "tf32")])
def test_fp32_products_follow_torchs_precision_setting(setting, expected):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(setting)
    try:
        launches = launches_of("whitening", FP32, 256, 4096)
    finally:
        torch.set_float32_matmul_precision(before)
    assert {each.kwargs["PRECISION"] for each in launches if each.name in PRODUCTS} == {expected}
