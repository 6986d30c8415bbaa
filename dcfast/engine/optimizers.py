"""SGD and AdamW from torch, and LARS as a change to the gradients that SGD then follows.

ZeRO hands an optimiser flat slices that span many tensors, so one that takes norms itself is
silently wrong there. These two are elementwise, and LARS's norms are taken outside them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dcfast.config.schema import OptimizerSettings

SLOTS = {
    "lars": ("momentum_buffer",),
    "sgd": ("momentum_buffer",),
    "adamw": ("exp_avg", "exp_avg_sq"),
}
LARS_EPSILON = 1e-8


def is_matrix(shape: Sequence[int]) -> bool:
    """Biases and norms' scales get neither weight decay nor LARS's own rate."""
    return len(shape) > 1


def build_optimizer(
    network: nn.Module, settings: OptimizerSettings, rate: Tensor
) -> torch.optim.Optimizer:
    """It reads its rate from `rate` at each step, on the device."""
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    decay = 0.0 if settings.name == "lars" else settings.weight_decay
    groups = [
        {"params": parameters, "lr": rate, "weight_decay": decay if matrices else 0.0}
        for matrices in (True, False)
        if (parameters := [p for p in trained if is_matrix(p.shape) == matrices])
    ]
    if settings.name == "adamw":
        return torch.optim.AdamW(groups, betas=(settings.momentum, 0.999), fused=True)
    return torch.optim.SGD(groups, momentum=settings.momentum, fused=True)


def apply_lars(
    weights: list[Tensor],
    gradients: list[Tensor],
    weight_norm: Tensor,
    gradient_norm: Tensor,
    rate: Tensor,
    settings: OptimizerSettings,
) -> None:
    """Turn the gradients, which may be slices of tensors, into LARS's steps, in place.

    The norms are those of the whole tensors.
    """
    trust = weight_norm / (gradient_norm + settings.weight_decay * weight_norm + LARS_EPSILON)
    trust *= settings.eta
    if settings.clip:
        trust = (trust / rate).clamp(max=1)
    trust = trust.where((weight_norm > 0) & (gradient_norm > 0), 1.0)
    torch._foreach_add_(gradients, weights, alpha=settings.weight_decay)
    torch._foreach_mul_(gradients, trust.unbind())
