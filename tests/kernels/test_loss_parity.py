"""Every back end and both algorithms against the float64 formula."""

from functools import partial
from itertools import combinations

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from loss_cases import (
    BACKENDS,
    CROSS,
    FUSED,
    LOSSES,
    SHAPES,
    assert_matches_formula,
    exact,
    fused,
    relative_error,
    value_and_gradient,
    views,
)

from dcfast_kernels import (
    ColoringTarget,
    algorithms,
    coloring_loss,
    compat,
    multiview_loss,
    reference,
    torch_products,
    vicreg_loss,
    whitening_loss,
)


@pytest.fixture
def force_side(monkeypatch):
    def force(side):
        monkeypatch.setattr(algorithms, "batch_side_is_cheaper", lambda *_: side == "batch-side")

    return force


def check_inputs(dtype, device):
    i, j = torch.arange(8.0).double()[:, None], torch.arange(5.0).double()
    a = torch.sin(0.7 * (i + 1) * (j + 2))
    b = a + 0.5 * torch.cos(1.3 * (i + 2) * (j + 1))
    target = 0.5 * torch.sin(i[:5] + 2 * j + 1)
    return [tensor.to(device, dtype) for tensor in (a, b, target)]


@pytest.mark.parametrize("side", SHAPES)
@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [
        ("reference", torch.float64, 2e-9),
        ("torch", torch.float64, 2e-9),
        ("torch", torch.float32, 1e-5),
        ("triton", torch.float32, 1e-5),
    ],
)
def test_check_values(device, force_side, side, backend, dtype, tolerance):
    force_side(side)
    a, b, target = check_inputs(dtype, device)
    losses = [
        whitening_loss(a, b, backend=backend),
        coloring_loss(a, b, target=target, backend=backend),
        vicreg_loss(a, b, backend=backend),
    ]
    assert all(loss.dtype == dtype and loss.shape == () for loss in losses)
    expected = [0.0509433576, 11.7646833737, 8.33961523]
    assert [loss.item() for loss in losses] == pytest.approx(expected, rel=tolerance)


def test_check_values_in_solo_learns_convention(device):
    a, b, _ = check_inputs(torch.float64, device)
    assert compat.vicreg_loss_func(a, b).item() == pytest.approx(13.1706906, rel=1e-8)
    assert compat.barlow_loss_func(a, b).item() == pytest.approx(0.025 * 0.0509433576, rel=1e-8)


@pytest.mark.parametrize("side", SHAPES)
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_value_and_gradient_over_several_ragged_tiles(device, force_side, backend, name, side):
    force_side(side)
    assert_matches_formula(name, backend, *views(67, 70, device))


@pytest.mark.parametrize("onednn", [False, True], ids=["mkl", "onednn"])
@pytest.mark.parametrize("shape", [(256, 2048), (601, 1030), (2500, 300)], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_training_sizes(device, monkeypatch, name, shape, onednn):
    """These reach the CPU's blocked loops in both its libraries, and a GPU's split work."""
    if onednn and (device.type == "cuda" or not torch.backends.mkldnn.is_available()):
        pytest.skip("oneDNN is not in use")
    monkeypatch.setattr(torch_products, "onednn_is_faster", lambda: onednn)
    assert_matches_formula(name, "auto", *views(*shape, device))


@pytest.mark.parametrize(
    ("name", "side", "shape"),
    [
        *((name, "feature-side", (530, 37)) for name in LOSSES),
        *((name, "batch-side", (5, 1040)) for name in ("whitening-auto", "coloring")),
        ("coloring-factored", "batch-side", (513, 9)),
    ],
    ids=str,
)
def test_rows_and_widths_that_programs_share(device, force_side, name, side, shape):
    force_side(side)
    z1, z2 = views(*shape, device)
    drift = torch.linspace(1e3, 1e3 + 9, shape[0], device=device)[:, None]
    assert_matches_formula(name, "triton", z1 + drift, z2 - drift)


@pytest.mark.parametrize(("count", "shape"), [(3, (9, 40)), (5, (40, 9))], ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_many_views_against_every_pair_of_them(device, backend, count, shape):
    shared = views(*shape, device)[0]
    many = [(n + 1) * shared + 2 * views(*shape, device, seed=n + 1)[0] for n in range(count)]
    many = [view.requires_grad_() for view in many]
    value = multiview_loss(many, alpha=0.3, eps=0.5, backend=backend)

    exact_views = [view.double() for view in many]
    pairs = [reference.correlation(*pair, 0.5).diagonal() for pair in combinations(exact_views, 2)]
    mean = sum(reference.standardize(view, 0.5) for view in exact_views) / count
    expected = (1 - torch.stack(pairs).mean(0)).square().sum()
    expected += reference.whitening_loss(mean, alpha=0.3, eps=0.5)
    found, wanted = (torch.stack(torch.autograd.grad(loss, many)) for loss in (value, expected))
    assert relative_error(value.detach(), expected.detach()) < 1e-4
    assert relative_error(found, wanted) < 1e-4


@st.composite
def awkward_views(draw, most):
    rows, width = draw(st.integers(5, most)), draw(st.integers(2, most))
    seed = draw(st.integers(0, 2**16))
    generator = torch.Generator().manual_seed(seed)
    decades = draw(st.sampled_from([0, 1, 3]))
    scale = 10 ** (decades * (2 * torch.rand(width, generator=generator) - 1))
    mean = draw(st.sampled_from([0, 10, 1e4])) * torch.randn(width, generator=generator)
    return [(z + mean) * scale for z in views(rows, width, seed=seed)]


@pytest.mark.parametrize("side", SHAPES)
@pytest.mark.parametrize(
    ("backend", "examples", "most"),
    [("torch", 300, 150), ("triton", 12, 45), ("reference", 30, 45)],
)
def test_any_shape_mean_and_scale(device, force_side, backend, examples, most, side):
    force_side(side)

    @settings(max_examples=examples)
    @given(st.sampled_from(LOSSES), awkward_views(most))
    def check(name, pair):
        # This loss is then one correlation, which may be all but 0. The batch side finds it as a
        # difference, but is only ever chosen for more columns than rows.
        assume((name, pair[0].shape[1], side) != ("whitening-auto", 2, "batch-side"))
        assert_matches_formula(name, backend, *(z.to(device) for z in pair))

    check()


@pytest.mark.parametrize("name", CROSS)
@pytest.mark.parametrize("backend", FUSED)
def test_means_that_dwarf_the_spread(device, backend, name):
    z1, z2 = views(*SHAPES["batch-side"], device)
    assert_matches_formula(name, backend, z1 + 1e5, z2 + 1e5)


@pytest.mark.parametrize(("backend", "shape"), [("torch", (256, 600)), ("triton", (19, 60))])
@pytest.mark.parametrize("columns", [1, 16, 17])
def test_vicreg_with_a_few_huge_columns(device, backend, shape, columns):
    """Their squared variances, which the batch side must not count, dwarf the whole loss."""
    z1, z2 = views(*shape, device)
    z1[:, :columns] *= 1e4
    z2[:, :columns] = z1[:, :columns]
    assert_matches_formula("vicreg", backend, z1, z2)


@pytest.mark.parametrize("side", SHAPES)
@pytest.mark.parametrize("name", LOSSES)
def test_float64_gradients_against_finite_differences(device, force_side, name, side):
    force_side(side)
    inputs = [z.double().requires_grad_() for z in views(6, 19, device)]
    assert torch.autograd.gradcheck(fused(name, 19, device), inputs, fast_mode=True)


@pytest.mark.parametrize("side", SHAPES)
@pytest.mark.parametrize("backend", FUSED)
def test_settings_are_followed(device, force_side, backend, side):
    force_side(side)
    z1, z2 = views(9, 21, device)
    vicreg = {"invariance_weight": 2, "variance_weight": 7.0, "covariance_weight": 0.3, "eps": 0.1}
    for loss, options in [(whitening_loss, {"alpha": 0.3, "eps": 0.5}), (vicreg_loss, vicreg)]:
        formula = partial(getattr(reference, loss.__name__), **options)
        actual = value_and_gradient(partial(loss, backend=backend, **options), z1, z2)
        expected = value_and_gradient(formula, z1.double(), z2.double())
        assert max(map(relative_error, actual, expected)) < 1e-4


@pytest.mark.parametrize("side", SHAPES)
@pytest.mark.parametrize("name", ["whitening", "coloring", "vicreg", "multiview"])
@pytest.mark.parametrize("backend", FUSED)
def test_value_without_a_gradient(device, force_side, backend, name, side):
    force_side(side)
    z1, z2 = views(9, 21, device)
    value = fused(name, 21, device, backend=backend)(z1, z2)
    assert relative_error(value, exact(name, z1, z2)[0]) < 1e-4


@pytest.mark.parametrize("backend", FUSED)
def test_a_target_that_is_met_gives_a_tiny_loss_that_is_never_negative(device, backend):
    for seed in range(4):
        z1, z2 = views(7, 60, device, seed)
        matrix = reference.correlation(z1.double(), z2.double())
        loss = coloring_loss(z1, z2, target=ColoringTarget(matrix.float()), backend=backend)
        assert 0 <= loss <= 1e-6 * matrix.square().sum()
