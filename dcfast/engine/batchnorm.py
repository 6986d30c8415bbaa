"""BatchNorm over the batch of all ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dcfast.runtime.world import World


def batch_norms(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if isinstance(module, _BatchNorm)]


def synchronise_batchnorm(network: nn.Module, world: World) -> None:
    """Each norm changes class in place, and so keeps its tensors and the hooks that tap it."""
    if world.size == 1:
        return
    for norm in batch_norms(network):
        if world.device.type == "cuda":
            norm.__class__, norm.process_group = nn.SyncBatchNorm, None
        else:  # torch's own refuses CPU tensors.
            norm.__class__, norm.world = GlobalBatchNorm, world
        if list(norm.children()):
            norm.register_forward_hook(_run_children, prepend=True)


def _run_children(norm: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """timm keeps a dropout and an activation inside some of its norms."""
    for child in norm.children():
        output = child(output)
    return output


class GlobalBatchNorm(_BatchNorm):
    world: World

    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of dimensions will do."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        values = input.float()
        mean, variance, count = _global_moments(values.detach(), self.world)
        assert self.running_mean is not None
        assert self.running_var is not None
        assert self.num_batches_tracked is not None
        assert self.momentum is not None
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(variance * count / (count - 1), self.momentum)
        self.num_batches_tracked += 1
        output = _Standardise.apply(values, mean, (variance + self.eps).rsqrt(), count, self.world)
        if self.affine:
            output = output * _spread(self.weight, input) + _spread(self.bias, input)
        return output.to(input.dtype)


def _global_moments(values: Tensor, world: World) -> tuple[Tensor, Tensor, float]:
    """Each channel's mean and biased variance, and the number of values behind them."""
    dims = _other_dims(values)
    count = values.numel() // values.shape[1]
    mean = values.mean(dims)
    variance = (values - _spread(mean, values)).square().mean(dims).double()
    mean = mean.double()
    # In float64, the sum of squares keeps the variance however large the mean is.
    sums = world.sum(count * torch.stack([mean, variance + mean.square(), torch.ones_like(mean)]))
    mean, square = sums[:2] / sums[2]
    return mean.float(), (square - mean.square()).clamp(min=0).float(), sums[2, 0].item()


class _Standardise(torch.autograd.Function):
    """The gradient counts the statistics' dependence on every rank's values."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, mean: Tensor, scale: Tensor, count: float, world: World
    ) -> Tensor:
        standard = (values - _spread(mean, values)) * _spread(scale, values)
        ctx.save_for_backward(standard, scale)
        ctx.count, ctx.world = count, world
        return standard

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        standard, scale = ctx.saved_tensors
        dims = _other_dims(gradient)
        sums = torch.stack([gradient.sum(dims), (gradient * standard).sum(dims)])
        shift, stretch = (_spread(row, gradient) for row in ctx.world.sum(sums) / ctx.count)
        result = (gradient - shift - standard * stretch) * _spread(scale, gradient)
        return result, None, None, None, None


def _other_dims(values: Tensor) -> list[int]:
    return [0, *range(2, values.ndim)]


def _spread(per_channel: Tensor, like: Tensor) -> Tensor:
    return per_channel.view(-1, *[1] * (like.ndim - 2))
