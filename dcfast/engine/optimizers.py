"""SGD and AdamW from torch, and LARS as a change to the gradients that SGD then follows.

ZeRO hands an optimiser flat slices that span many tensors, so one that takes norms itself is
silently wrong there. These two are elementwise, and LARS's norms are taken outside them.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import Tensor, nn

from dcfast.engine.settings import OptimizerSettings

SLOTS = {
    "lars": ("momentum_buffer",),
    "sgd": ("momentum_buffer",),
    "adamw": ("exp_avg", "exp_avg_sq"),
}
LARS_EPSILON = 1e-8
# A GPU takes less time over this many values than the host does to launch the work.
SMALL_TENSOR = 1 << 19


def is_matrix(shape: Sequence[int]) -> bool:
    return len(shape) > 1


def decayed_names(network: nn.Module, settings: OptimizerSettings) -> set[str]:
    """The parameters that get weight decay and LARS's own rate: no bias, norm or embedding."""
    exempt = [
        f"{path}.{pattern}".removeprefix(".")
        for path, module in network.named_modules()
        if hasattr(module, "no_weight_decay") and not settings.decay_embeddings
        for pattern in module.no_weight_decay()
    ]
    return {
        name
        for name, parameter in network.named_parameters()
        if is_matrix(parameter.shape) and not any(fnmatchcase(name, pattern) for pattern in exempt)
    }


def build_optimizer(
    network: nn.Module, decayed: set[str], settings: OptimizerSettings, learning_rates: Tensor
) -> torch.optim.Optimizer:
    """At each step it reads `learning_rates` on the device: the heads', and then the encoder's."""
    # LARS decays the gradients itself, so it needs one group, and ZeRO one gather of the weights.
    decay = 0.0 if settings.name == "lars" else settings.weight_decay
    alike: dict[tuple[int, float], list[Tensor]] = {}
    for name, parameter in network.named_parameters():
        is_slower = settings.encoder_lr_scale != 1 and name.partition(".")[0].endswith("encoder")
        if parameter.requires_grad:
            kind = int(is_slower), decay if name in decayed else 0.0
            alike.setdefault(kind, []).append(parameter)
    groups = [
        {"params": parameters, "lr": learning_rates[which], "weight_decay": decay}
        for (which, decay), parameters in alike.items()
    ]
    if settings.name == "adamw":
        return torch.optim.AdamW(groups, betas=(settings.momentum, 0.999), fused=True)
    return torch.optim.SGD(groups, momentum=settings.momentum, fused=True)


class Lars:
    """Turns gradients into LARS's steps, in place. `weights` may be slices of tensors."""

    def __init__(self, weights: list[Tensor], settings: OptimizerSettings) -> None:
        self._weights, self._settings = weights, settings
        # torch multiplies a list of tensors by as many numbers on the device with a launch for
        # each. So the small tensors' numbers are spread to their shapes, which takes two for all.
        self._small = [n for n, weight in enumerate(weights) if weight.numel() <= SMALL_TENSOR]
        self._large = [n for n, weight in enumerate(weights) if weight.numel() > SMALL_TENSOR]
        sizes = [weights[n].numel() for n in self._small]
        owners = torch.from_numpy(np.repeat(self._small, sizes).astype(np.int32))
        self._owners = owners.to(weights[0].device)
        self._spread = weights[0].new_empty(len(owners))
        self._factors = [
            part.as_strided(weights[n].shape, weights[n].stride())
            for n, part in zip(self._small, self._spread.split(sizes), strict=True)
        ]

    def apply(
        self, gradients: list[Tensor], weight_norm: Tensor, gradient_norm: Tensor, lr: Tensor
    ) -> None:
        """The norms are those of the whole tensors."""
        settings = self._settings
        trust = weight_norm / (gradient_norm + settings.weight_decay * weight_norm + LARS_EPSILON)
        trust *= settings.eta
        if settings.clip:
            trust = (trust / lr).clamp(max=1)
        trust = trust.where((weight_norm > 0) & (gradient_norm > 0), 1.0)
        torch._foreach_add_(gradients, self._weights, alpha=settings.weight_decay)
        if self._small:
            torch.index_select(trust, 0, self._owners, out=self._spread)
            torch._foreach_mul_([gradients[n] for n in self._small], self._factors)
        for n in self._large:
            gradients[n] *= trust[n]
