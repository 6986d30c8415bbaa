"""Matrix products in torch operators, by the faster of a CPU's two libraries."""

import functools
from pathlib import Path

import torch
from torch import Tensor

# In multiplications. Below this, setting oneDNN up costs more than it saves.
SMALLEST_FOR_ONEDNN = 2**22
# A symmetric product is cut into strips of at least this many rows, which still run at full speed.
NARROWEST_STRIP, MOST_STRIPS = 64, 8


@functools.cache
def onednn_is_faster() -> bool:
    """MKL, which `torch.mm` calls, leaves AVX-512 unused on AMD's processors. oneDNN does not."""
    description = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and description.exists()
        and "AuthenticAMD" in description.read_text()
    )


def suits_onednn(rows: Tensor, outputs: int) -> bool:
    """Whether to give oneDNN the product of `rows` with a matrix of so many columns."""
    return (
        rows.numel() * outputs >= SMALLEST_FOR_ONEDNN
        and rows.is_cpu
        and rows.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and onednn_is_faster()
    )


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """This is the operator that torch.compile calls. The public one takes twice as long."""
    # oneDNN has a fast path only for operands with no gaps.
    weight = weight if weight.is_contiguous() else weight.T.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def add_product(out: Tensor, a: Tensor, b: Tensor, weight: float, overwrite: bool = False) -> None:
    b = b.to(a.dtype)
    # A stack is given to oneDNN a matrix at a time.
    if not (a.is_cpu and suits_onednn(a[:1] if a.dim() == 3 else a, b.shape[-1])):
        accumulate = out.addmm_ if out.dim() == 2 else out.baddbmm_
        accumulate(a, b, alpha=weight, beta=0 if overwrite else 1)
    elif out.dim() == 3:
        for operands in zip(out, a, b, strict=True):
            add_product(*operands, weight, overwrite)
    else:
        result = onednn_linear(a, b.T)
        if overwrite:
            torch.mul(result, weight, out=out)
        else:
            out.add_(result, alpha=weight)


def product(a: Tensor, b: Tensor, weight: float = 1.0) -> Tensor:
    out = a.new_empty(*a.shape[:-1], b.shape[-1])
    add_product(out, a, b, weight, overwrite=True)
    return out


def symmetric_product(out: Tensor, a: Tensor) -> None:
    """out = the first rows of a @ aᵀ, with the blocks below the diagonal copied from above it."""
    rows = len(out)
    step = max(NARROWEST_STRIP, rows // MOST_STRIPS)
    if rows < 2 * step or not a.is_cpu:
        add_product(out, a[:rows], a.T, 1.0, overwrite=True)
        return
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        add_product(out[start:stop, start:].T, a[start:], a[start:stop].T, 1.0, overwrite=True)
        out[stop:, start:stop] = out[start:stop, stop:rows].T
