"""A copy of BatchNorm's running statistics, to go back to."""

import torch
from torch import Tensor, nn

from dcfast.engine.batchnorm import batch_norms


class StatisticsSnapshot:
    """The tensors of each type are joined, so that a few launches serve all of them."""

    def __init__(self, network: nn.Module) -> None:
        norms = [norm for norm in batch_norms(network) if norm.track_running_stats]
        moments = [moment for norm in norms for moment in (norm.running_mean, norm.running_var)]
        counts = [norm.num_batches_tracked.view(1) for norm in norms]
        self._groups = [moments, counts] if norms else []
        self._copies: list[Tensor] = []

    def take(self) -> None:
        self._copies = [torch.cat(group) for group in self._groups]

    def restore(self) -> None:
        self._write(self._copies)

    def restore_unless(self, keep: Tensor) -> None:
        """`keep` is a boolean on the device, which is never brought to the host."""
        pairs = zip(self._groups, self._copies, strict=True)
        self._write([torch.cat(group).where(keep, copy) for group, copy in pairs])

    def _write(self, joined: list[Tensor]) -> None:
        for group, values in zip(self._groups, joined, strict=True):
            torch._foreach_copy_(group, values.split([len(tensor) for tensor in group]))
