"""The losses under `torch.func` and forward-mode AD, against the fused gradient and differences."""

import pytest
import torch
from torch.autograd import forward_ad

from dcfast_kernels import coloring_loss, multiview_loss, vicreg_loss, whitening_loss

LOSSES = {
    "whitening": whitening_loss,
    "coloring": lambda *views, **options: coloring_loss(*views, target=torch.eye(9) / 2, **options),
    "vicreg": vicreg_loss,
    "multiview": lambda *views, **options: multiview_loss(views, **options),
}


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", LOSSES)
def test_every_transform_gives_the_derivative(name, backend):
    torch.manual_seed(0)
    first, second, direction = torch.randn(3, 12, 9, dtype=torch.float64)

    def loss(rows):
        return LOSSES[name](rows, second, backend=backend)

    def gradient(rows):
        return torch.autograd.grad(loss(leaf := rows.clone().requires_grad_()), leaf)[0]

    slope = (loss(first + 1e-6 * direction) - loss(first - 1e-6 * direction)) / 2e-6
    torch.testing.assert_close(torch.func.jvp(loss, (first,), (direction,))[1], slope)
    with forward_ad.dual_level():
        dual = loss(forward_ad.make_dual(first, direction))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, slope)
    torch.testing.assert_close(torch.func.grad(loss)(first), gradient(first))
    stack = torch.stack([first, direction]).requires_grad_()
    torch.vmap(loss)(stack).sum().backward()
    torch.testing.assert_close(stack.grad, torch.stack([gradient(first), gradient(direction)]))


def test_triton_is_never_replaced_in_silence():
    with pytest.raises(RuntimeError, match=r'backend="triton" cannot run under torch\.func'):
        torch.func.grad(lambda rows: whitening_loss(rows, backend="triton"))(torch.eye(4))
