"""Awkward inputs and bad ones, most of them faults that users have met in other libraries."""

import re

import pytest
import torch
from loss_cases import (
    BACKENDS,
    CROSS,
    FUSED,
    assert_matches_formula,
    exact,
    fused,
    relative_error,
    value_and_gradient,
    views,
)

from dcfast_kernels import (
    ColoringTarget,
    coloring_loss,
    multiview_loss,
    vicreg_loss,
    whitening_loss,
)

SMALL = {"batch-side": (6, 31), "feature-side": (31, 18)}
FAMILIES = ["whitening", "coloring", "vicreg", "multiview"]
each_side = pytest.mark.parametrize("shape", SMALL.values(), ids=SMALL)
each_fused = pytest.mark.parametrize("backend", FUSED)


@each_fused
@each_side
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("columns", [slice(3, 4), slice(None)], ids=["one", "all"])
def test_constant_columns(device, backend, shape, name, columns):
    z1, z2 = views(*shape, device)
    z1[:, columns] = 0.3
    z2[:, columns] = -7.1
    assert_matches_formula(name, backend, z1, z2)


@each_fused
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("shape", [(2, 20), (9, 1)], ids=str)
def test_smallest_shapes(device, backend, name, shape):
    z1, z2 = views(*shape, device)
    value, gradient = value_and_gradient(fused(name, shape[1], device, backend=backend), z1, z2)
    assert relative_error(value, exact(name, z1, z2)[0]) < 1e-4
    assert gradient.isfinite().all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows", [0, 1])
@pytest.mark.parametrize("name", FAMILIES)
def test_under_two_rows(device, backend, rows, name):
    with pytest.raises(ValueError, match=f"at least 2 rows, but z1 has {rows}"):
        fused(name, 8, device, backend=backend)(*views(rows, 8, device))


LAYOUTS = {
    "every-other": lambda z: (z[:, ::2], z[:, 1::2]),
    "chunks": lambda z: z.chunk(2, 1),
    "transposed-and-expanded": lambda z: (z.T.contiguous().T[:, :21], z[:, :1].expand(-1, 21)),
}


@each_fused
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["whitening", "vicreg"])
def test_any_strides(device, backend, layout, name):
    z1, z2 = LAYOUTS[layout](views(7, 42, device)[0])
    assert_matches_formula(name, backend, z1, z2)


@each_fused
@each_side
def test_a_strided_target_of_another_dtype(device, backend, shape):
    z1, z2 = views(*shape, device)
    target = views(2 * shape[1], shape[1], device)[0].half()[::2].T
    loss = coloring_loss(z1, z2, target=target, backend=backend)
    expected = coloring_loss(z1.double(), z2.double(), target=target, backend="reference")
    assert relative_error(loss, expected) < 1e-4


@each_fused
def test_a_last_row_past_32_bit_offsets(device, backend):
    # Pages that are never touched are never given memory.
    storage = torch.empty(2**31 + 64, dtype=torch.float16, device=device)
    z = storage.as_strided((5, 42), (2**29, 1)).copy_(views(5, 42)[0])
    z1, z2 = z.chunk(2, 1)
    loss = fused("whitening", 21, backend=backend)
    far, near = (value_and_gradient(loss, a, b) for a, b in [(z1, z2), (z1.clone(), z2.clone())])
    assert max(map(relative_error, far, near)) < 1e-3


@each_fused
@each_side
def test_gradients_add_and_scale_and_inputs_stay(device, backend, shape):
    z1, z2 = (z.requires_grad_() for z in views(*shape, device))
    total = sum(fused(name, shape[1], device, backend=backend)(z1, z2) for name in FAMILIES)
    total.backward(retain_graph=True)
    (1024 * total).backward()
    expected = 1025 * sum(exact(name, z1, z2)[1] for name in FAMILIES)
    assert relative_error(torch.stack([z1.grad, z2.grad]), expected) < 1e-4
    assert all(map(torch.equal, (z1, z2), views(*shape, device)))


@each_side
@pytest.mark.parametrize("name", CROSS)
def test_one_tensor_as_both_views_or_one_view_detached(device, shape, name):
    z = views(*shape, device)[0].requires_grad_()
    loss = fused(name, shape[1], device)
    first, second = exact(name, z, z)[1]
    assert relative_error(torch.autograd.grad(loss(z, z), z)[0], first + second) < 1e-4
    assert relative_error(torch.autograd.grad(loss(z.detach(), z), z)[0], second) < 1e-4


@each_fused
@each_side
@pytest.mark.parametrize("name", ["whitening", "vicreg"])
def test_the_same_bits_twice(device, backend, shape, name):
    loss = fused(name, shape[1], device, backend=backend)
    first, second = (value_and_gradient(loss, *views(*shape, device)) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("backend", BACKENDS)
@each_side
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("bad", "view", "row"), [(torch.nan, 0, 3), (torch.inf, 1, 0)])
def test_input_that_is_not_finite_gives_such_a_loss(device, backend, shape, name, bad, view, row):
    pair = views(*shape, device)
    pair[view][row, 2] = bad
    assert not fused(name, shape[1], device, backend=backend)(*pair).isfinite()


Z = torch.ones(4, 6)
MISTAKES = {
    "z2 has shape (4, 5) but z1 has (4, 6)": lambda: whitening_loss(Z, Z[:, :5]),
    "z2 has shape (3, 6) but z1 has (4, 6)": lambda: vicreg_loss(Z, Z[:3]),
    "z1 must be a matrix": lambda: whitening_loss(Z[0]),
    "z1 must be a matrix with at least one column": lambda: whitening_loss(Z[:, :0]),
    "z1 must be float32": lambda: whitening_loss(Z.long(), Z),
    "z2 must be float32": lambda: coloring_loss(Z, Z.int(), target=torch.eye(6)),
    "z1 must be a tensor, not ndarray": lambda: whitening_loss(Z.numpy()),
    "z2 must be a tensor, not NoneType": lambda: vicreg_loss(Z, None),
    "z2 is on meta but z1 is on cpu": lambda: whitening_loss(Z, Z.to("meta")),
    "target has width 5 but z1 has width 6": lambda: coloring_loss(Z, target=torch.eye(5)),
    "target has width 4 but": lambda: coloring_loss(Z, target=ColoringTarget.from_factors(Z, Z)),
    "target must be square": lambda: coloring_loss(Z, target=Z.T),
    "target must be float32": lambda: coloring_loss(Z, target=torch.eye(6).long()),
    "target is on cpu but z1 is on meta": lambda: coloring_loss(Z.to("meta"), target=torch.eye(6)),
    "pass target.detach()": lambda: coloring_loss(Z, target=torch.eye(6, requires_grad=True)),
    "views must be (rows, views, width)": lambda: multiview_loss(Z),
    "at least 2 views, but has 1": lambda: multiview_loss([Z]),
    "views[2] has shape (3, 6) but views[0] has": lambda: multiview_loss([Z, Z, Z[:3]]),
    "each of views must be float32": lambda: multiview_loss(Z.long().view(4, 2, 3)),
    "alpha must be a finite number": lambda: whitening_loss(Z, alpha=-1),
    "eps must be a finite number": lambda: whitening_loss(Z, eps=torch.nan),
    "backend must be one of auto, triton": lambda: whitening_loss(Z, backend="cuda"),
    "does not take float64": lambda: whitening_loss(Z.double(), backend="triton"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_names_the_argument(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        MISTAKES[message]()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", CROSS)
def test_inputs_on_a_gpu_that_is_not_current(name):
    with torch.cuda.device(0):
        assert_matches_formula(name, "triton", *views(19, 150, "cuda:1"))
