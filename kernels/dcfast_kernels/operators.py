"""The losses as registered custom operators, `torch.ops.dcfast.*`.

An operator returns the loss and, with it, the finished gradient in fp32. The backward pass only
scales and casts that. So no Gram matrix or d×d residual outlives the call, fp16 loss scaling acts
before anything is rounded, and no collective of ours runs among a trainer's own in backward.

The dispatcher's round trip through Python costs the host as much as all the launches do. So a call
goes through it only when something traces or watches operators, as `torch.compile` does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from dcfast_kernels import algorithms
from dcfast_kernels.algorithms import Result
from dcfast_kernels.backends import steps_for
from dcfast_kernels.precision import sum_dtype, without_autocast
from dcfast_kernels.ranks import Group, RowCounts, join

Algorithm = Callable[..., Result]

_library = torch.library.Library("dcfast", "FRAGMENT")


def fused_loss(
    name: str,
    z1: Tensor,
    z2: Tensor | None,
    group: Group,
    row_counts: RowCounts,
    backend: str,
    *settings: Any,
) -> Tensor:
    """The loss of the algorithm and the operator called `name`."""
    wanted = (z1.requires_grad or (z2 is not None and z2.requires_grad)) and torch.is_grad_enabled()
    if torch.compiler.is_compiling() or not is_plain_call(z1, z2):
        operator = getattr(torch.ops.dcfast, name).default
        group_name = None if group is None else group.group_name
        return operator(z1, z2, backend, group_name, wanted, *settings, row_counts=row_counts)[0]
    call = getattr(algorithms, name), backend, group, row_counts, wanted, settings
    return _DirectCall.apply(z1, z2, call)


def is_plain_call(z1: Tensor, z2: Tensor | None) -> bool:
    """Whether these are tensors with real memory, in a call that nothing records."""
    return (
        type(z1) is Tensor
        and (z2 is None or type(z2) is Tensor)
        and not z1.is_meta
        and not is_in_torch_dispatch_mode()
        and not torch.jit.is_tracing()
    )


def _run(
    z1: Tensor,
    z2: Tensor | None,
    algorithm: Algorithm,
    backend: str,
    group: Group,
    row_counts: RowCounts,
    with_gradient: bool,
    settings: tuple[Any, ...],
) -> Result:
    steps = steps_for(backend, z1.device, z1.dtype)
    with without_autocast(z1):
        batch = join(z1, z2, group, with_gradient, row_counts)
        return algorithm(steps, batch, with_gradient, *settings)


def _register(name: str, settings_schema: str) -> None:
    def run(
        z1: Tensor,
        z2: Tensor | None,
        backend: str,
        group_name: str | None,
        with_gradient: bool,
        *settings: Any,
        row_counts: RowCounts = None,
    ) -> tuple[Tensor, Tensor]:
        algorithm, group = getattr(algorithms, name), _find_group(group_name)
        loss, gradient = _run(
            z1, z2, algorithm, backend, group, row_counts, with_gradient, settings
        )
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
    _keep(ctx, output[1], z1.dtype, _find_group(group_name), len(inputs))
    ctx.mark_non_differentiable(output[1])


def _keep(
    ctx: Any, gradient: Tensor | None, dtype: torch.dtype, group: Group, arguments: int
) -> None:
    ctx.ranks = 1 if group is None else group.size()
    ctx.dtype = dtype
    ctx.arguments = arguments
    ctx.save_for_backward(gradient)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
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


class _DirectCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z1: Tensor, z2: Tensor | None, call: tuple[Any, ...]) -> Tensor:
        loss, gradient = _run(z1, z2, *call)
        _keep(ctx, gradient, z1.dtype, call[2], arguments=3)
        return loss

    backward = staticmethod(_backward)


_register("whitening", "float alpha, float eps")
_register("multiview", "int views, float alpha, float eps")
_register("coloring", "Tensor u, Tensor? v, Tensor? target_norm, float eps")
_register(
    "vicreg", "float invariance_weight, float variance_weight, float covariance_weight, float eps"
)
