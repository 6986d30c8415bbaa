"""BatchNorm over the batch of all ranks, and a copy of its running statistics to go back to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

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
    """One collective in each direction, and no wait on the host.

    torch's SyncBatchNorm waits three times a call, and refuses CPU tensors. This is made only of
    operators that both devices have, so a cluster runs the code that CPUs test.
    """

    stacked_views = 1
    """The input is this many views, one after another, and each is standardised apart."""

    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of dimensions will do."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        return _normalise(self, input)

    def track(self, means: Tensor, variances: Tensor, count: Tensor) -> None:
        """Move the running statistics, as one pass for each view would."""
        if self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        for mean, unbiased in zip(means, variances * (count / (count - 1)), strict=True):
            self.num_batches_tracked += 1
            share: Any = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean, share)
            self.running_var.lerp_(unbiased, share)


@torch.compiler.disable
def _normalise(norm: GlobalBatchNorm, input: Tensor) -> Tensor:
    return _GlobalBatchNorm.apply(input, norm.weight, norm.bias, norm)


class _GlobalBatchNorm(torch.autograd.Function):
    """Statistics are (views, channels) tensors."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, norm: GlobalBatchNorm
    ) -> Tensor:
        channels_last = input.is_contiguous(memory_format=torch.channels_last)
        ctx.layout = torch.channels_last if channels_last else torch.contiguous_format
        input = input.contiguous(memory_format=ctx.layout)
        views, output = input.chunk(norm.stacked_views), torch.empty_like(input)
        means, variances, count = _global_moments(views)
        norm.track(means, variances, count)
        for view, out, mean, variance in zip(
            views, output.chunk(len(views)), means, variances, strict=True
        ):
            _standardise(view, mean, variance, norm.eps, weight, bias, out)
        scales = (variances + norm.eps).rsqrt_()
        gains = scales if weight is None else scales * weight
        ctx.save_for_backward(input, means, variances, scales, gains, count)
        ctx.eps = norm.eps
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """With g the gradient and x̂ the standardised input: gain · (g − mean g − x̂ · mean gx̂)."""
        input, means, variances, scales, gains, count = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=ctx.layout)
        result = torch.empty_like(input)
        views, slopes, outs = (tensor.chunk(len(means)) for tensor in (input, gradient, result))
        sums = torch.stack(
            [
                # Σ gx̂ and Σ g are the gradients of a weight and a bias, whatever the weight is.
                total
                for view, slope, mean, scale in zip(views, slopes, means, scales, strict=True)
                for total in torch.ops.aten.native_batch_norm_backward(
                    slope, view, scale, None, None, mean, scale, True, ctx.eps, [False, True, True]
                )[1:]
            ]
        ).unflatten(0, (-1, 2))
        own = sums.sum(0)
        dist.all_reduce(sums)
        sums *= gains[:, None] / -count
        for view, out, mean, variance, (stretch, shift) in zip(
            views, outs, means, variances, sums, strict=True
        ):
            _standardise(view, mean, variance, ctx.eps, stretch, shift, out)
        by_view = (len(views), -1)
        gains = gains.view(len(views), 1, -1, *[1] * (input.ndim - 2))
        result.unflatten(0, by_view).addcmul_(gradient.unflatten(0, by_view), gains)
        _, weighted, biased, _ = ctx.needs_input_grad
        return result, own[0] if weighted else None, own[1] if biased else None, None


def _global_moments(views: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The means and biased variances over all ranks, and the number of values behind each."""
    # The running statistics are thrown away. Given fp32 ones, a CPU measures bf16 values in fp32.
    dtype = torch.promote_types(views[0].dtype, torch.float32)
    unused = views[0].new_empty(2, views[0].shape[1], dtype=dtype).unbind()
    own = torch.stack(
        [m for view in views for m in torch.batch_norm_update_stats(view, unused[0], unused[1], 0)]
    )
    # In float64, a sum of squares keeps the variance however large the mean is. The count rides
    # along as a last column, since ranks may differ in their rows or their images' sizes.
    sums = F.pad(own.double(), (0, 1), value=1.0)
    sums[1::2, :-1].addcmul_(sums[::2, :-1], sums[::2, :-1])
    sums *= views[0].numel() // views[0].shape[1]
    dist.all_reduce(sums)
    count = sums[0, -1]
    moments = sums[:, :-1] / count
    moments[1::2].addcmul_(moments[::2], moments[::2], value=-1).clamp_(min=0)
    moments = moments.to(dtype)
    return moments[::2], moments[1::2], count


def _standardise(
    view: Tensor,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    weight: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """BatchNorm in its inference mode, which is one pass straight into `out`."""
    unused = torch.empty_like(mean), torch.empty_like(mean)
    torch.native_batch_norm(view, weight, bias, mean, variance, False, 0, eps, out=(out, *unused))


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
