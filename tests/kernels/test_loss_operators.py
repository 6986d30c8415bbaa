"""The custom operators: compiling, launches, memory and the choice of back end."""

import logging
import subprocess
import sys
from functools import partial

import pytest
import torch
from loss_cases import (
    CROSS,
    LOSSES,
    SHAPES,
    factors,
    fused,
    relative_error,
    value_and_gradient,
    views,
)
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from dcfast_kernels import (
    ColoringLoss,
    ColoringTarget,
    WhiteningLoss,
    algorithms,
    coloring_loss,
    multiview_loss,
    triton_steps,
    vicreg_loss,
    whitening_loss,
)
from dcfast_kernels.algorithms import batch_side_is_cheaper
from dcfast_kernels.backends import steps_for, uses_triton
from support.triton_compile import recorded_launches

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("name", "side", "dtype", "backend"),
    [
        *((name, side, torch.float32, "auto") for name in CROSS for side in SHAPES),
        ("whitening-auto", "feature-side", torch.bfloat16, "auto"),
        ("whitening", "batch-side", torch.float16, "triton"),
    ],
    ids=str,
)
def test_opcheck(device, name, side, dtype, backend):
    rows, width = (4, 24) if side == "batch-side" else (24, 6)
    z1, z2 = (z.to(dtype).requires_grad_() for z in views(rows, width, device))
    u, v = factors(width, device)
    settings = {
        "whitening": (0.005, 1e-5),
        "coloring": (u @ v.T, None, None, 1e-5),
        "coloring-factored": (*ColoringTarget.from_factors(u, v).operands, 1e-5),
        "vicreg": (25.0, 25.0, 1.0, 1e-4),
        "multiview": (3, 0.005, 1e-5),
    }[name.removesuffix("-auto")]
    operator = getattr(torch.ops.dcfast, name.partition("-")[0])
    arguments = (
        z1,
        None if name.endswith(("auto", "multiview")) else z2,
        backend,
        None,
        True,
        *settings,
    )
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiles_whole_at_two_batch_sizes(device, dtype):
    target = ColoringTarget.from_factors(*factors(40, device))
    whitening, coloring, dense = WhiteningLoss(), ColoringLoss(target), target.dense()

    def total(z1, z2):
        return (
            whitening(z1, z2)
            + 0.5 * coloring(z1)
            + coloring_loss(z1, z2, target=dense)
            + vicreg_loss(z1, z2)
            + multiview_loss([z1, z2])
        )

    torch.compiler.reset()
    # Inductor needs a C++ compiler and half a minute on a CPU, and adds nothing to the capture.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(total, fullgraph=True, backend=backend)
    for rows in (8, 50):
        z1, z2 = (z.to(dtype) for z in views(rows, 40, device))
        actual, expected = (value_and_gradient(loss, z1, z2) for loss in (compiled, total))
        assert max(map(relative_error, actual, expected)) < 2 * torch.finfo(dtype).eps


class Callback(TorchDispatchMode):
    """Records the torch operators that run, inside ours too."""

    def __init__(self):
        super().__init__()
        self.calls, self.flops = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "dcfast":
            with self:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        result = operator(*args, **(kwargs or {}))
        if operator.__name__.partition(".")[0].endswith(("mm", "mm_", "matmul")):
            self.flops += 2 * result.numel() * [*filter(torch.is_tensor, args)][-1].shape[-2]
        self.calls.append((operator, result))
        return result

    def working(self):
        names = [operator.__name__ for operator, _ in self.calls if not operator.is_view]
        return [name for name in names if "empty" not in name]

    def largest_tensor(self):
        return max(result.numel() for _, result in self.calls if torch.is_tensor(result))


def watch(name, backend, shape, device):
    z1, z2 = (z.bfloat16().requires_grad_() for z in views(*shape, device))
    loss = fused(name, shape[1], device, backend=backend)
    with recorded_launches() as launches, Callback() as watcher:
        torch.autograd.grad(loss(z1, z2), z1)
    return launches, watcher


@pytest.mark.parametrize(
    ("name", "side", "kernels", "products"),
    [
        ("whitening", "batch-side", 3, 2),
        ("coloring-factored", "batch-side", 3, 2),
        ("whitening", "feature-side", 3, 3),
    ],
)
def test_launches_forward_and_backward(device, name, side, kernels, products):
    """The last two are the fill with which autograd starts, and the backward pass."""
    launches, watcher = watch(name, "triton", SHAPES[side], device)
    *multiplying, fill, scaling = watcher.working()
    assert (len(launches), fill, scaling) == (kernels, "ones_like.default", "mul.out")
    assert [each.partition(".")[0] for each in multiplying] == ["baddbmm"] * products


@pytest.mark.parametrize("side", SHAPES)
@pytest.mark.parametrize("name", CROSS)
def test_the_operator_gives_the_bits_of_a_direct_call(device, name, side):
    loss, inputs = fused(name, SHAPES[side][1], device), views(*SHAPES[side], device)
    with Callback():
        watched = value_and_gradient(loss, *inputs)
    assert all(map(torch.equal, watched, value_and_gradient(loss, *inputs)))


def test_fake_tensors_get_shapes_and_leave_a_target_as_it_was(device):
    z, target = views(6, 40, device)[0].half(), ColoringTarget(torch.eye(40, device=device))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert coloring_loss(mode.from_tensor(z), target=target, backend="triton").shape == ()
    expected = coloring_loss(z.double(), target=target, backend="reference")
    assert relative_error(coloring_loss(z, target=target, backend="triton"), expected) < 1e-3


def test_a_dense_target_is_rounded_once_and_only_for_half_precision_products(device, monkeypatch):
    z = views(6, 40, device)[0].half()
    matrix = views(40, 40, device)[0] / 10
    target, read, coloring = ColoringTarget(matrix), [], algorithms.coloring
    monkeypatch.setattr(algorithms, "coloring", lambda *a: read.append(a[3]) or coloring(*a))
    for backend in ("triton", "triton", "torch"):
        coloring_loss(z, target=target, backend=backend)
    assert read[0] is read[1]
    assert [each.dtype for each in read] == [torch.float16, torch.float16, torch.float32]
    assert torch.equal(target.dense(), matrix)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("side", SHAPES)
@pytest.mark.parametrize("name", LOSSES)
def test_nothing_waits_on_the_host(device, name, side, backend):
    _, watcher = watch(name, backend, SHAPES[side], device)
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert len(watcher.calls) > 5
    assert not [operator for operator, _ in watcher.calls if waiting & set(operator.tags)]


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", ["whitening", "coloring-factored", "vicreg"])
def test_the_batch_side_builds_nothing_larger_than_its_operands(device, name, backend):
    _, watcher = watch(name, backend, (32, 2000), device)
    factor_rows = 5 if "factored" in name else 0
    assert watcher.largest_tensor() == 2 * (32 + factor_rows) * 2000


@pytest.mark.parametrize(
    ("name", "few", "many"),
    [("whitening", 95, 97), ("coloring", 31, 33), ("coloring-factored", 90, 93)],
)
def test_the_side_with_fewer_flops_is_chosen(monkeypatch, name, few, many):
    """By counting the matrix products that each side really makes."""

    def flops(rows, choice):
        monkeypatch.setattr(algorithms, "batch_side_is_cheaper", choice)
        loss, (z1, z2) = fused(name, 128, backend="torch"), views(rows, 128)
        with Callback() as watcher:
            loss(z1.requires_grad_(), z2.requires_grad_())
        return watcher.flops

    for rows in (few, many):
        batch_side, feature_side = flops(rows, lambda *_: True), flops(rows, lambda *_: False)
        assert (batch_side < feature_side) == (rows == few)
        assert flops(rows, batch_side_is_cheaper) == min(batch_side, feature_side)


@needs_gpu
@pytest.mark.parametrize("side", SHAPES)
@pytest.mark.parametrize("name", CROSS)
def test_a_cuda_graph_holds_the_loss(device, name, side):
    loss = fused(name, SHAPES[side][1], device)
    inputs = tuple(z.requires_grad_() for z in views(*SHAPES[side], device))
    graphed = torch.cuda.make_graphed_callables(lambda a, b: loss(a, b), inputs)
    fresh = views(*SHAPES[side], device, seed=1)
    assert all(
        map(torch.equal, value_and_gradient(graphed, *fresh), value_and_gradient(loss, *fresh))
    )


def test_a_second_derivative_is_refused_and_the_reference_has_one(device):
    z = views(8, 5, device)[0].double().requires_grad_()
    with pytest.raises(RuntimeError, match='backend="reference"'):
        torch.autograd.grad(whitening_loss(z), z, create_graph=True)
    assert torch.autograd.gradgradcheck(partial(whitening_loss, backend="reference"), z)


def test_auto_logs_its_choice_and_never_takes_the_interpreter(caplog):
    steps_for.cache_clear()
    uses_triton.cache_clear()
    with caplog.at_level(logging.INFO):
        assert steps_for("auto", torch.device("cpu"), torch.float32) is not triton_steps
    assert "the torch back end" in caplog.text


def test_triton_on_a_cpu_says_what_to_do(monkeypatch):
    monkeypatch.setattr(triton_steps.launching, "INTERPRETED", False)
    steps_for.cache_clear()
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        whitening_loss(torch.ones(4, 4), backend="triton")


def test_torch_is_the_only_dependency():
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "safetensors", "numpy", "dcfast", "torchvision"]))
import torch, dcfast_kernels.compat
from dcfast_kernels import ColoringTarget, coloring_loss
z = torch.randn(4, 8, requires_grad=True)
coloring_loss(z, target=ColoringTarget(torch.eye(8))).backward()
try:
    coloring_loss(z, target=torch.eye(8), backend="triton")
except ImportError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install triton" in result.stdout, result.stderr
