"""Argument checks. They read shapes, dtypes and devices only, so none waits on a GPU."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dcfast_kernels.precision import without_autocast

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_matrix(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {value.dtype}")
    if value.dim() != 2 or value.shape[1] == 0:
        raise ValueError(
            f"{name} must be a matrix with at least one column, "
            f"but its shape is {tuple(value.shape)}"
        )


def check_alike(first_name: str, first: Tensor, name: str, value: Tensor) -> None:
    if value.shape != first.shape:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)} but {first_name} has {tuple(first.shape)}"
        )
    check_same_device(first_name, first, name, value)


def check_same_device(first_name: str, first: Tensor, name: str, value: Tensor) -> None:
    if value.device != first.device:
        raise ValueError(f"{name} is on {value.device} but {first_name} is on {first.device}")


def checked_views(z1: Tensor, z2: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Check the two views against each other, and return them in one dtype."""
    check_matrix("z1", z1)
    if z2 is None:
        return z1, None
    check_matrix("z2", z2)
    check_alike("z1", z1, "z2", z2)
    if z1.dtype == z2.dtype:
        return z1, z2
    dtype = torch.promote_types(z1.dtype, z2.dtype)
    return z1.to(dtype), z2.to(dtype)


def side_by_side(views: Tensor | Sequence[Tensor]) -> tuple[Tensor, int]:
    """Check many views, and return them as one (rows, views × width) matrix, with their count."""
    if isinstance(views, Tensor) and views.dim() != 3:
        raise ValueError(
            f"views must be (rows, views, width), but its shape is {tuple(views.shape)}"
        )
    count = views.shape[1] if isinstance(views, Tensor) else len(views)
    if count < 2:
        raise ValueError(f"views must hold at least 2 views, but has {count}")
    if isinstance(views, Tensor):
        check_matrix("each of views", views[:, 0])
        return views.flatten(1), count
    for index, view in enumerate(views):
        check_matrix(f"views[{index}]", view)
        check_alike("views[0]", views[0], f"views[{index}]", view)
    with without_autocast(views[0]):
        return torch.cat(list(views), 1), count


def check_enough_rows(rows: int, holder: str) -> None:
    if rows < 2:
        raise ValueError(f"batch statistics need at least 2 rows, but {holder} has {rows}")


def check_not_negative(**settings: float) -> None:
    for name, value in settings.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number of at least 0, not {value}")
