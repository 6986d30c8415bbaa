"""The losses, forward and backward, beside lightly's or the plain formula.

Inputs are fp32 on a CPU. On a GPU they are bf16, under autocast.
"""

from functools import partial
from itertools import product

import pytest
import torch
from lightly.loss import BarlowTwinsLoss, VICRegLoss

from dcfast_kernels import ColoringTarget, coloring_loss, reference, vicreg_loss, whitening_loss

PEERS = {
    "whitening": "lightly",
    "coloring-dense": "formula",
    "coloring-rank64": "formula",
    "vicreg": "lightly",
}
HEADLINE = [("whitening", 2048), *((loss, 4096) for loss in PEERS)]
# 1024×8192 would take a minute, and lies between two shapes that are measured.
SWEEP = sorted({*product([32, 256, 1024, 4096], [128, 512, 2048, 8192])} - {(1024, 8192)})


def build(loss, implementation, width, device):
    ours = implementation == "dcfast"
    if loss == "whitening":
        function = whitening_loss if ours else BarlowTwinsLoss()
    elif loss == "vicreg":
        function = vicreg_loss if ours else VICRegLoss()
    else:
        u, v = torch.randn(2, width, 64, device=device) / 8
        if not ours:
            function = partial(reference.coloring_loss, target=u @ v.T)
        elif loss == "coloring-dense":
            function = partial(coloring_loss, target=ColoringTarget(u @ v.T))
        else:
            function = partial(coloring_loss, target=ColoringTarget.from_factors(u, v))
    if implementation.endswith("compiled"):
        torch.compiler.reset()
        return torch.compile(function, dynamic=False)
    return function


def measure_loss(measure, device, loss, implementation, rows, width, prefix="", **options):
    torch.manual_seed(0)
    on_gpu = device.type == "cuda"
    z1, noise = torch.randn(2, rows, width, device=device, dtype=torch.bfloat16 if on_gpu else None)
    inputs = [z.clone().requires_grad_() for z in (z1, z1 + 0.5 * noise)]
    function = build(loss, implementation, width, device)
    if on_gpu:
        function = torch.autocast("cuda", torch.bfloat16)(function)
    measure(
        lambda: torch.autograd.grad(function(*inputs), inputs),
        subject=f"{prefix}{loss} {rows}×{width}",
        implementation=implementation,
        items=rows,
        unit="rows",
        peer=implementation != "dcfast",
        **options,
    )


@pytest.mark.parametrize(
    ("loss", "width", "implementation"),
    [
        (loss, width, implementation)
        for loss, width in HEADLINE
        for implementation in ("dcfast", PEERS[loss], f"{PEERS[loss]}-compiled")
    ],
)
def test_batch_256(measure, device, loss, width, implementation):
    measure_loss(measure, device, loss, implementation, 256, width)


@pytest.mark.parametrize(("loss", "implementation"), [("whitening", "dcfast")])
def test_very_wide(measure, device, loss, implementation):
    """No peer runs here: one fp32 matrix of 65,536² takes 16 GiB."""
    measure_loss(measure, device, loss, implementation, 256, 65_536)


@pytest.mark.full
@pytest.mark.parametrize(
    ("loss", "rows", "width", "implementation"),
    [
        (loss, rows, width, implementation)
        for loss, peer in PEERS.items()
        for rows, width in SWEEP
        for implementation in ("dcfast", peer)
    ],
)
def test_sweep(measure, device, loss, rows, width, implementation):
    # The largest shapes take many seconds a call on a CPU, so that one cold call is measure enough.
    once = device.type == "cpu" and (rows + 256) * width**2 > 1e10
    options = {"seconds": 0, "min_rounds": 1, "warm_up": False} if once else {"seconds": 0.4}
    measure_loss(
        measure, device, loss, implementation, rows, width, "sweep: ", memory=not once, **options
    )
