"""Which dtype the sums are kept in, whatever the inputs and autocast say."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

_UNCHANGED = nullcontext()


def sum_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    device_type = tensor.device.type
    if torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return _UNCHANGED


def squares_by_row(matrix: Tensor) -> Tensor:
    """Each row's sum of squares. One running fp32 sum over all d×d entries would lose digits."""
    return torch.linalg.vector_norm(matrix, dim=-1, dtype=sum_dtype(matrix)).square()
