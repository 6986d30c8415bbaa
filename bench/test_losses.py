"""The losses, forward and backward, beside lightly's or the plain formula.

Inputs are fp32 on a CPU. On a GPU they are bf16, under autocast.
"""

import subprocess
import sys
from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from lightly.loss import BarlowTwinsLoss, VICRegLoss

from dcfast.engine.capture import EAGER_STEPS, GraphedStep
from dcfast_kernels import (
    ColoringTarget,
    coloring_loss,
    multiview_loss,
    reference,
    vicreg_loss,
    whitening_loss,
)
from support.needs import needs_gpu
from support.triton_compile import stubbed_launches

PEERS = {
    "whitening": "lightly",
    "coloring-dense": "formula",
    "coloring-rank64": "formula",
    "vicreg": "lightly",
    "multiview": "formula",
}
HEADLINE = [
    ("whitening", 2048),
    ("whitening", 4096),
    ("coloring-dense", 4096),
    ("vicreg", 4096),
    ("multiview", 4096),
]
VIEWS = 4
# 1024×8192 would take a minute, and lies between two shapes that are measured.
SWEEP = sorted({*product([32, 256, 1024, 4096], [128, 512, 2048, 8192])} - {(1024, 8192)})


@pytest.fixture(scope="module")
def built_target(tmp_path_factory):
    """What `dcfast target` stores for `small_cpu` at a width of 4096, from the demo's digits.

    The batch is a quarter of the recipe's, so that the VAEs' 84 steps take seconds.
    """
    from dcfast.demo import DIGIT_VIEWS, digit_pictures, write_pictures

    folder = tmp_path_factory.mktemp("target")
    write_pictures(digit_pictures(), folder / "digits")
    settings = {"data.root": folder / "digits", "run.dir": folder / "run", **DIGIT_VIEWS}
    settings |= {"coloring.width": 4096, "train.batch_size": 64}
    flags = [f"--{key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "dcfast", "target", "--cfg", "small_cpu", *flags]
    subprocess.run(command, check=True)
    return ColoringTarget.load(folder / "run/target.safetensors")


def build(loss, implementation, width, device, target=None):
    ours = implementation == "dcfast"
    if loss == "whitening":
        function = whitening_loss if ours else BarlowTwinsLoss()
    elif loss == "vicreg":
        function = vicreg_loss if ours else VICRegLoss()
    elif loss == "multiview":
        function = multiview_loss if ours else reference.multiview_loss
    else:
        target = (target or ColoringTarget.from_factors(*torch.randn(2, width, 64) / 8)).to(device)
        if not ours:
            function = partial(reference.coloring_loss, target=target.dense())
        elif loss == "coloring-dense":
            function = partial(coloring_loss, target=ColoringTarget(target.dense()))
        else:
            function = partial(coloring_loss, target=target)
    if implementation.endswith("compiled"):
        torch.compiler.reset()
        return torch.compile(function, dynamic=False)
    return function


def measure_loss(
    measure, device, loss, implementation, rows, width, prefix="", target=None, wrap=None, **options
):
    torch.manual_seed(0)
    on_gpu = device.type == "cuda"
    z1, noise = torch.randn(2, rows, width, device=device, dtype=torch.bfloat16 if on_gpu else None)
    inputs = [z.clone().requires_grad_() for z in (z1, z1 + 0.5 * noise)]
    if loss == "multiview":
        inputs = [
            torch.stack([z1 + torch.randn_like(z1) for _ in range(VIEWS)], 1).requires_grad_()
        ]
    function = build(loss, implementation, width, device, target)
    if on_gpu:
        function = torch.autocast("cuda", torch.bfloat16)(function)

    def run():
        return torch.autograd.grad(function(*inputs), inputs)

    measure(
        wrap(run) if wrap else run,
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


def in_a_graph(run):
    step = GraphedStep(lambda _: run(), SimpleNamespace(param_groups=[]), required=True)
    for _ in range(EAGER_STEPS + 1):
        step([])
    return partial(step, [])


@needs_gpu
@pytest.mark.parametrize("way", ["dcfast", "{}", "{}-compiled"], ids=["dcfast", "peer", "compiled"])
@pytest.mark.parametrize("loss", ["whitening", "coloring-dense", "multiview"])
def test_4096_wide_in_a_graph(measure, device, loss, way):
    """As in a training step, where the host's time does not count."""
    implementation = way.format(PEERS[loss])
    options = {"prefix": "in a graph: ", "wrap": in_a_graph, "memory": False}
    measure_loss(measure, device, loss, implementation, 256, 4096, **options)


@pytest.mark.parametrize("implementation", ["dcfast", "formula", "formula-compiled"])
def test_built_target(measure, device, built_target, implementation):
    lost = built_target.truncation_error
    note = f"rank {built_target.rank}, losing {lost:.3%}" if implementation == "dcfast" else ""
    loss = "coloring-built"
    measure_loss(measure, device, loss, implementation, 256, 4096, target=built_target, note=note)


@pytest.mark.parametrize("ours", [True, False], ids=["dcfast", "compiled"])
@pytest.mark.parametrize("loss", ["whitening", "coloring-dense"])
def test_large_batch(measure, device, loss, ours):
    implementation = "dcfast" if ours else f"{PEERS[loss]}-compiled"
    # A call takes a CPU seconds, so one is measure enough. Only the peer has to compile first.
    once = {"seconds": 0, "min_rounds": 1, "warm_up": not ours, "memory": False}
    options = once if device.type == "cpu" else {}
    measure_loss(measure, device, loss, implementation, 2048, 8192, **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other rows time a GPU's real host")
@pytest.mark.parametrize("loss", ["whitening", "coloring-dense", "coloring-rank64"])
def test_host_time(measure, device, loss):
    if pytest.importorskip("triton").knobs.runtime.interpret:
        pytest.skip("Triton's interpreter is on")
    inputs = [torch.randn(256, 4096).bfloat16().requires_grad_() for _ in range(2)]
    function = build(loss, "dcfast", 4096, device)
    with stubbed_launches():
        measure(
            lambda: torch.autograd.grad(function(*inputs, backend="triton"), inputs),
            subject=f"the host's part of {loss} 256×4096",
            implementation="dcfast",
            items=1,
            unit="calls",
            memory=False,
            note="bf16 for an H100, launches stubbed",
        )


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
