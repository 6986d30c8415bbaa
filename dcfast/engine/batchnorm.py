"""BatchNorm over the batch of all ranks, and a copy of its running statistics to go back to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dcfast.engine.global_norm import GlobalNorm, Running
from dcfast.runtime.world import World


def batch_norms(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if isinstance(module, _BatchNorm)]


def synchronise_batchnorm(
    network: nn.Module, world: World, stacked_views: Mapping[nn.Module, int] | None = None
) -> None:
    """Each norm changes class in place, and so keeps its tensors and the hooks that tap it.

    The modules in `stacked_views` then take that many views in one pass, through `each_view`.
    """
    if world.size == 1:
        return
    for norm in batch_norms(network):
        norm.__class__ = GlobalBatchNorm
        if list(norm.children()):
            norm.register_forward_hook(_run_children, prepend=True)
    for parent, count in (stacked_views or {}).items():
        for module in parent.modules():
            vars(module)["stacked_views"] = count


def each_view(network: Callable[[Tensor], Tensor], views: Sequence[Tensor]) -> list[Tensor]:
    """The network's output for each view, which has BatchNorm statistics of its own."""
    count = getattr(network, "stacked_views", 1)
    if count == 1:
        return [network(view) for view in views]
    stacks = (torch.cat(list(views[n : n + count])) for n in range(0, len(views), count))
    return [output for stack in stacks for output in network(stack).chunk(count)]


def _run_children(norm: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """timm keeps a dropout and an activation inside some of its norms."""
    for child in norm.children():
        output = child(output)
    return output


class GlobalBatchNorm(_BatchNorm):
    """torch's SyncBatchNorm waits for the GPU three times a call, and refuses CPU tensors."""

    stacked_views = 1
    """The input is this many views, one after another, and each is standardised apart."""

    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of dimensions will do."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        return _normalise(self, input)


# torch.compiler.disable would import the compiler at once, which takes a second.
@torch._disable_dynamo
def _normalise(norm: Any, input: Tensor) -> Tensor:
    """The running statistics move as they would in one pass for each view."""
    tracks, views = norm.running_mean is not None, norm.stacked_views
    if tracks and norm.momentum is not None:
        running = [Running(norm.running_mean, norm.running_var, norm.momentum)] * views
    else:
        dtype = torch.promote_types(input.dtype, torch.float32)
        scratch = input.new_zeros(views, 2, input.shape[1], dtype=dtype)
        running = [Running(mean, variance, 1.0) for mean, variance in scratch]
    output = GlobalNorm.apply(input, norm.weight, norm.bias, running, norm.eps)
    if tracks and norm.momentum is not None:
        norm.num_batches_tracked += views
    elif tracks:  # A plain average's momentum is on the device, and the operator takes a number.
        for mean, variance, _ in running:
            norm.num_batches_tracked += 1
            norm.running_mean.lerp_(mean, 1 / norm.num_batches_tracked)
            norm.running_var.lerp_(variance, 1 / norm.num_batches_tracked)
    return output


class StatisticsSnapshot:
    """Running statistics. Those of each type are joined, so a few launches serve them all."""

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
