"""Inputs for the loss tests, and the float64 formulas that the losses are held to."""

from functools import partial

import torch

from dcfast_kernels import (
    ColoringTarget,
    coloring_loss,
    multiview_loss,
    reference,
    vicreg_loss,
    whitening_loss,
)

FUSED = ["torch", "triton"]
BACKENDS = [*FUSED, "reference"]
CROSS = ["whitening", "coloring", "coloring-factored", "vicreg", "multiview"]
LOSSES = [*CROSS, "whitening-auto", "coloring-auto", "coloring-factored-auto"]

# No size is a multiple of a tile.
SHAPES = {"batch-side": (19, 150), "feature-side": (70, 37)}


def views(rows, width, device="cpu", seed=0):
    """Two correlated views whose features are correlated too, as a head's outputs are."""
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    z1 = randn(rows, width) + 0.3 * randn(rows, 3) @ randn(3, width)
    z2 = 0.7 * z1 + 0.5 * randn(rows, width)
    return z1.to(device), z2.to(device)


def factors(width, device="cpu"):
    generator = torch.Generator().manual_seed(width)
    return (0.25 * torch.randn(2, width, 5, generator=generator)).to(device).unbind()


def fused(name, width, device="cpu", **options):
    """The loss called `name` as a function of two views; the auto forms ignore the second."""
    if name.startswith("coloring"):
        u, v = factors(width, device)
        target = ColoringTarget.from_factors(u, v) if "factored" in name else u @ v.T
        return _of_two_views(name, partial(coloring_loss, target=target, **options))
    if name == "multiview":
        return lambda *pair, **more: multiview_loss(pair, **options, **more)
    loss = vicreg_loss if name == "vicreg" else whitening_loss
    return _of_two_views(name, partial(loss, **options))


def formula(name, width, device="cpu"):
    if name.startswith("coloring"):
        u, v = factors(width, device)
        return _of_two_views(name, partial(reference.coloring_loss, target=u @ v.T))
    if name == "multiview":
        return lambda *pair: reference.multiview_loss(torch.stack(pair, 1))
    return _of_two_views(name, getattr(reference, f"{name.removesuffix('-auto')}_loss"))


def _of_two_views(name, loss):
    return (lambda z1, z2: loss(z1)) if name.endswith("auto") else loss


def value_and_gradient(loss, z1, z2):
    inputs = [z.detach().requires_grad_() for z in (z1, z2)]
    value = loss(*inputs)
    return value.detach(), torch.stack(torch.autograd.grad(value, inputs, materialize_grads=True))


def exact(name, z1, z2):
    return value_and_gradient(formula(name, z1.shape[1], z1.device), z1.double(), z2.double())


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm().clamp_min(1e-300))


def assert_matches_formula(name, backend, z1, z2, tolerance=1e-4):
    loss = fused(name, z1.shape[1], z1.device, backend=backend)
    value, gradient = value_and_gradient(loss, z1, z2)
    exact_value, exact_gradient = exact(name, z1, z2)
    assert relative_error(value, exact_value) < tolerance
    assert relative_error(gradient, exact_gradient) < tolerance
