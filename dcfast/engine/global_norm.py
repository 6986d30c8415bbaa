"""The arithmetic of BatchNorm over all ranks: one collective each way, and no wait on the host.

No graph hides the host's time on several GPUs, so each operator counts. A GPU runs the fused ones
that torch's SyncBatchNorm is made of. torch has none of them for a CPU, so this file has those.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Running(NamedTuple):
    """Statistics that move by `momentum` towards a view's mean and unbiased variance."""

    mean: Tensor
    variance: Tensor
    momentum: float


class Operators(NamedTuple):
    """With the arguments of `torch.batch_norm_stats` and its siblings."""

    stats: Callable[..., Any]
    gather_stats_with_counts: Callable[..., Any]
    backward_reduce: Callable[..., Any]
    backward_elemt: Callable[..., Any]


class GlobalNorm(torch.autograd.Function):
    """The input is a stack of views, one for each of `running`, and each is standardised apart."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Sequence[Running],
        eps: float,
    ) -> Tensor:
        channels_last = input.is_contiguous(memory_format=torch.channels_last)
        ctx.layout = torch.channels_last if channels_last else torch.contiguous_format
        input = input.contiguous(memory_format=ctx.layout)
        operators, views = OPERATORS[input.device.type], input.chunk(len(running))
        own = [statistic for view in views for statistic in operators.stats(view, eps)]
        gathered, counts, total = _gather(own, views[0].numel() // input.shape[1])
        means, invstds = [], []
        for number, view_running in enumerate(running):
            by_rank = gathered[:, 2 * number], gathered[:, 2 * number + 1]
            mean, invstd = operators.gather_stats_with_counts(
                input, *by_rank, *view_running, eps, counts
            )
            means.append(mean)
            invstds.append(invstd)
        output, variances = torch.empty_like(input), torch._foreach_pow(invstds, -2)
        for number, out in enumerate(output.chunk(len(views))):
            _standardise(views[number], means[number], variances[number], weight, bias, out)
        ctx.save_for_backward(input, weight)
        ctx.statistics = means, invstds, total
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        means, invstds, total = ctx.statistics
        operators, (_, weighted, biased, *_) = OPERATORS[input.device.type], ctx.needs_input_grad
        slopes = gradient.contiguous(memory_format=ctx.layout).chunk(len(means))
        views = list(zip(slopes, input.chunk(len(means)), means, invstds, strict=True))
        found = [operators.backward_reduce(*view, weight, True, weighted, biased) for view in views]
        sums = torch.cat([part for parts in found for part in parts[:2]]).view(len(views), 2, -1)
        dist.all_reduce(sums)
        results = [
            operators.backward_elemt(*view, weight, *view_sums, total)
            for view, view_sums in zip(views, sums, strict=True)
        ]
        # These stay this rank's own, as every other parameter's gradient does.
        wanted = [place for place, needed in ((2, weighted), (3, biased)) if needed]
        own = {place: found[0][place] for place in wanted}
        for parts in found[1:] if wanted else ():
            torch._foreach_add_(list(own.values()), [parts[place] for place in wanted])
        result = torch.cat(results) if len(results) > 1 else results[0]
        return result, own.get(2), own.get(3), None, None


def _gather(own: list[Tensor], count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each rank's statistics as (rank, statistic, channel), their counts, and the counts' sum.

    Ranks may differ in their rows or their images' sizes. The forward operator takes their counts
    as floats, and the backward one as int32. One sum of bits, each against the other ranks' zeros,
    gives both and is exact.
    """
    rank, ranks, size = dist.get_rank(), dist.get_world_size(), len(own) * len(own[0])
    blank = _blank_message(size, count, rank, ranks, own[0].dtype, own[0].device)
    message = torch.cat([blank[: rank * size], *own, blank[(rank + 1) * size :]])
    bits = message.view(torch.int32)
    dist.all_reduce(bits)
    statistics, counts, _ = message.split([ranks * size, ranks, 1])
    return statistics.view(ranks, len(own), -1), counts, bits[-1:]


@lru_cache(maxsize=256)
def _blank_message(
    size: int, count: int, rank: int, ranks: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    message = torch.zeros(ranks * size + ranks + 1, dtype=dtype, device=device)
    message[ranks * size + rank].fill_(count)
    message.view(torch.int32)[-1].fill_(count)
    return message


def _standardise(
    view: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """BatchNorm in its inference mode, one pass straight into `out`. `variance` includes ε."""
    unused = torch.empty_like(mean), torch.empty_like(mean)
    torch.native_batch_norm(view, weight, bias, mean, variance, False, 0, 0, out=(out, *unused))


def _cpu_stats(view: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    # The running statistics are thrown away. Given fp32 ones, a CPU measures bf16 values in fp32.
    dtype = torch.promote_types(view.dtype, torch.float32)
    unused = view.new_empty(2, view.shape[1], dtype=dtype)
    mean, variance = torch.batch_norm_update_stats(view, unused[0], unused[1], 0)
    return mean, (variance + eps).rsqrt()


def _cpu_gather_stats(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.double().sum()
    shares = counts / total.expand(1)
    mean = shares @ means.double()
    variance = shares @ (invstds.double() ** -2 - eps + (means - mean).square())
    variance = variance.clamp_(min=0).to(means.dtype)
    mean = mean.to(means.dtype)
    running_mean.lerp_(mean, momentum)
    running_variance.lerp_(variance * (total / (total - 1)), momentum)
    return mean, (variance + eps).rsqrt()


def _cpu_backward_reduce(
    slope: Tensor, view: Tensor, mean: Tensor, invstd: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    """With g the slope and x̂ the standardised view: Σ g, Σ g(x − mean), Σ gx̂ and Σ g."""
    # The last two are the gradients of a weight and a bias, whatever the weight is.
    _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
        slope, view, invstd, None, None, mean, invstd, True, 0, [False, True, True]
    )
    return of_bias, of_weight / invstd, of_weight, of_bias


def _cpu_backward_elemt(
    slope: Tensor,
    view: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    slope_sum: Tensor,
    centred_sum: Tensor,
    total: Tensor,
) -> Tensor:
    """gain · (g − mean g − x̂ · mean gx̂)."""
    gain = invstd if weight is None else invstd * weight
    share, result = gain / -total, torch.empty_like(view)
    _standardise(view, mean, invstd**-2, centred_sum * invstd * share, slope_sum * share, result)
    return result.addcmul_(slope, gain.view(-1, *[1] * (view.ndim - 2)))


OPERATORS = {
    "cpu": Operators(_cpu_stats, _cpu_gather_stats, _cpu_backward_reduce, _cpu_backward_elemt),
    "cuda": Operators(
        torch.batch_norm_stats,
        torch.batch_norm_gather_stats_with_counts,
        torch.batch_norm_backward_reduce,
        torch.batch_norm_backward_elemt,
    ),
}
