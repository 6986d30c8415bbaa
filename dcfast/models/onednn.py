"""Linear layers in oneDNN, on the processors where it is twice as fast as torch's own choice."""

from typing import Any

import torch
from torch import Tensor, nn

from dcfast_kernels import torch_products


class FrozenLinear(nn.Linear):
    @staticmethod
    def suits(layer: nn.Module) -> bool:
        # A quantised weight is a subclass of Tensor, which knows only torch's own operator.
        is_plain = type(layer) is nn.Linear and type(layer.weight) in (Tensor, nn.Parameter)
        return is_plain and torch_products.onednn_is_faster()

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() or not _suits(input, self.weight):
            return super().forward(input)
        return torch_products.onednn_linear(input.contiguous(), self.weight, self.bias)


def scores_by_class(weight: Tensor, features: Tensor) -> Tensor:
    """`weight @ features.T`, for features that need no gradient."""
    return _Scores.apply(weight, features) if _suits(features, weight) else weight @ features.T


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, features: Tensor) -> Tensor:
        ctx.save_for_backward(features)
        return torch_products.product(weight, features.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return torch_products.product(gradients[0], ctx.saved_tensors[0]), None


def _suits(rows: Tensor, weight: Tensor) -> bool:
    return (
        not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
        and weight.dtype == torch.float32
        and torch_products.suits_onednn(rows, len(weight))
    )
