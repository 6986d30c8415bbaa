"""What every loader yields, and how it reaches the device."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dcfast_loaders.split import Split


@dataclass(frozen=True)
class Batch:
    """One rank's share of a step."""

    views: list[Tensor]
    """Normalised float32 tensors (n, 3, size, size) on the device, in channels-last memory."""
    indices: Tensor
    """Each row's position in the split, on the CPU."""
    labels: Tensor | None
    """Each row's class, on the device."""

    @classmethod
    def of(cls, split: Split, indices: ArrayLike, views: list[Tensor]) -> Self:
        positions = np.array(indices, np.int64)
        labels = None
        if split.labels is not None:
            labels = to_device(torch.from_numpy(split.labels[positions]), views[0].device)
        return cls(views, torch.from_numpy(positions), labels)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without waiting for the GPU. The source may be overwritten on return."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    # On a stream of its own the transfer overlaps the step that the GPU is still computing.
    transfer, compute = _transfer_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(transfer):
        moved = pinned.to(device, non_blocking=True)
    compute.wait_stream(transfer)
    moved.record_stream(compute)
    return moved


@cache
def _transfer_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
