"""Half precision and autocast."""

import numpy as np
import pytest
import torch
from loss_cases import (
    CROSS,
    FUSED,
    SHAPES,
    exact,
    formula,
    fused,
    relative_error,
    value_and_gradient,
    views,
)

from dcfast_kernels import CorrelationAccumulator, triton_steps

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def bf16_products_in_the_interpreter(monkeypatch, request):
    """Run the bf16 path of a GPU, by mending the interpreter's truncation to bf16."""
    if not triton_steps.launching.INTERPRETED or "unmended" in request.node.name:
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast = InterpreterBuilder.cast_impl

    def rounding_cast(builder, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(builder, source, dtype)
        rounded = torch.tensor(source.data).bfloat16().view(torch.int16)
        return TensorHandle(rounded.numpy().view(np.uint16), tl.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(triton_steps.launching, "ROUNDS_BF16", True)


def errors(loss, name, z1, z2):
    return np.array(
        list(map(relative_error, value_and_gradient(loss, z1, z2), exact(name, z1, z2)))
    )


@pytest.mark.parametrize("side", SHAPES)
@pytest.mark.parametrize("name", CROSS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("backend", FUSED)
def test_no_worse_than_plain_pytorch(device, backend, dtype, name, side):
    """The margin is a quarter of the dtype's epsilon, for the value and for the gradient."""
    rows, width = SHAPES[side]
    scale = torch.logspace(-1, 0.5, width, device=device)
    z1, z2 = (((z + 5) * scale).to(dtype) for z in views(rows, width, device))
    plain = errors(torch.autocast(device.type, dtype)(formula(name, width, device)), name, z1, z2)
    ours = errors(fused(name, width, device, backend=backend), name, z1, z2)
    assert np.isfinite(plain).all()
    assert (ours <= plain + torch.finfo(dtype).eps / 4).all()


def test_bf16_is_right_in_the_unmended_interpreter(device):
    z1, z2 = (z.bfloat16() for z in views(9, 40, device))
    loss = fused("coloring-factored", 40, device, backend="triton")
    assert (errors(loss, "coloring-factored", z1, z2) < torch.finfo(torch.bfloat16).eps).all()


@pytest.mark.parametrize("name", ["whitening", "coloring-factored", "vicreg"])
@pytest.mark.parametrize("backend", FUSED)
def test_fp16_does_not_overflow(device, backend, name):
    # Fewer rows give the same Gram entries at a width that the interpreter can afford.
    shape = (16, 1024) if backend == "torch" else (4, 256)
    z1, z2 = ((30 * z).half() for z in views(*shape, device))
    value = fused(name, shape[1], device, backend=backend)(z1, z2)
    assert value.dtype == torch.float32
    assert relative_error(value, exact(name, z1, z2)[0]) < 1e-3


@pytest.mark.parametrize("backend", FUSED)
def test_loss_scaling_acts_before_the_gradient_is_rounded_to_fp16(device, backend):
    z1, z2 = ((5000 * z).half() for z in views(*SHAPES["feature-side"], device))
    loss = fused("whitening", z1.shape[1], device, backend=backend)
    _, gradient = value_and_gradient(lambda a, b: 4096 * loss(a, b), z1, z2)
    expected = exact("whitening", z1, z2)[1]
    assert expected.abs().max() < torch.finfo(torch.float16).smallest_normal
    assert gradient.dtype == torch.float16
    assert relative_error(gradient, 4096 * expected) < 1e-3


@pytest.mark.parametrize("side", SHAPES)
@pytest.mark.parametrize("name", CROSS)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_autocast_changes_nothing(device, dtype, name, side):
    z1, z2 = (z.to(dtype) for z in views(*SHAPES[side], device))
    loss = fused(name, z1.shape[1], device)
    outside = value_and_gradient(loss, z1, z2)
    inside = value_and_gradient(torch.autocast(device.type, torch.bfloat16)(loss), z1, z2)
    assert [result.dtype for result in inside] == [torch.float32, dtype]
    assert all(map(torch.equal, inside, outside))


@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_autocast_leaves_the_accumulator_alone(device, backend):
    z1, z2 = (z.half() for z in views(30, 20, device))

    def correlation():
        accumulator = CorrelationAccumulator(20, backend=backend)
        accumulator.update(z1, z2)
        return accumulator.compute()

    assert torch.equal(torch.autocast(device.type, torch.bfloat16)(correlation)(), correlation())


def test_views_of_different_dtypes(device):
    z1, z2 = views(9, 21, device)
    z1 = z1.bfloat16()
    value, _ = errors(fused("whitening", 21), "whitening", z1, z2)
    assert value < 1e-5
