"""The losses as registered custom operators, `torch.ops.dcfast.*`.

An operator returns the loss and, with it, the finished gradient in fp32. The backward pass only
scales and casts that. So no Gram matrix or d×d residual outlives the call, fp16 loss scaling acts
before anything is rounded, and no collective of ours runs among a trainer's own in backward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dcfast_kernels import algorithms
from dcfast_kernels.algorithms import Result
from dcfast_kernels.backends import steps_for
from dcfast_kernels.precision import sum_dtype, without_autocast
from dcfast_kernels.ranks import Group, RowCounts, join

Operator = Callable[..., tuple[Tensor, Tensor]]

_library = torch.library.Library("dcfast", "FRAGMENT")


def _register(name: str, algorithm: Callable[..., Result], settings_schema: str) -> Operator:
    def run(
        z1: Tensor,
        z2: Tensor | None,
        backend: str,
        group_name: str | None,
        with_gradient: bool,
        *settings: Any,
        row_counts: RowCounts = None,
    ) -> tuple[Tensor, Tensor]:
        steps = steps_for(backend, z1.device, z1.dtype)
        with without_autocast(z1):
            batch = join(z1, z2, _find_group(group_name), with_gradient, row_counts)
            loss, gradient = algorithm(steps, batch, with_gradient, *settings)
        return loss, loss.new_empty(0) if gradient is None else gradient

    _library.define(
        f"{name}(Tensor z1, Tensor? z2, str backend, str? group_name, bool with_gradient, "
        f"{settings_schema}, *, int[]? row_counts=None) -> (Tensor, Tensor)",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.dcfast, name).default
    torch.library.register_fake(operator, _shapes, lib=_library)
    torch.library.register_autograd(operator, _backward, setup_context=_save, lib=_library)
    return operator


def _find_group(name: str | None) -> Group:
    """An operator cannot take a process group, so it takes the name, as torch's own ones do."""
    if name is None:
        return None
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def _shapes(
    z1: Tensor,
    z2: Tensor | None,
    _backend: str,
    _group: str | None,
    with_gradient: bool,
    *_: Any,
    **__: Any,
) -> tuple[Tensor, Tensor]:
    loss = z1.new_empty((), dtype=sum_dtype(z1))
    return loss, loss.new_empty((1 if z2 is None else 2, *z1.shape) if with_gradient else 0)


def _save(
    ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: tuple[Tensor, Tensor]
) -> None:
    z1, _, _, group_name, *_ = inputs
    group = _find_group(group_name)
    ctx.ranks = 1 if group is None else group.size()
    ctx.dtype = z1.dtype
    ctx.arguments = len(inputs)
    ctx.save_for_backward(output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused losses have no second derivative; "
            'pass backend="reference" to use create_graph=True'
        )
    if upstream is None:
        return (None,) * ctx.arguments
    (gradient,) = ctx.saved_tensors
    if ctx.ranks > 1:
        # Data-parallel training averages over ranks what one process would have summed.
        upstream = upstream * ctx.ranks
    if gradient.is_cpu and gradient.dtype == ctx.dtype:
        # malloc reuses two half-size blocks where it would map one large block afresh.
        views = tuple(view * upstream for view in gradient.unbind())
    else:
        scaled = torch.empty_like(gradient, dtype=ctx.dtype)
        views = torch.mul(gradient, upstream, out=scaled).unbind()
    return *views, *(None,) * (ctx.arguments - len(views))


whitening = _register("whitening", algorithms.whitening, "float alpha, float eps")
coloring = _register(
    "coloring", algorithms.coloring, "Tensor u, Tensor? v, Tensor? target_norm, float eps"
)
vicreg = _register(
    "vicreg",
    algorithms.vicreg,
    "float invariance_weight, float variance_weight, float covariance_weight, float eps",
)
