"""The host's side of a launch: operands, tile sizes and the device."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret
ON_AMD = torch.version.hip is not None

# A product takes the largest tile that still gives about one program to each multiprocessor.
ENOUGH_PROGRAMS = 128


def check_can_run(device: torch.device, dtype: torch.dtype) -> None:
    if dtype == torch.float64:
        raise TypeError('backend="triton" does not take float64 inputs; use backend="torch"')
    if device.type != "cuda" and not INTERPRETED:
        raise RuntimeError(
            f'backend="triton" needs inputs on a GPU, but z1 is on {device}. Use backend="torch", '
            "or set TRITON_INTERPRET=1 before Triton is imported to run the kernels slowly on a CPU"
        )


def operand_dtype(z: Tensor) -> torch.dtype:
    """Products run in the inputs' dtype, except that the interpreter gets bf16 ones wrong."""
    return torch.float32 if INTERPRETED and z.dtype == torch.bfloat16 else z.dtype


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def stack(tensor: Tensor) -> tuple[Any, ...]:
    """A matrix, or a stack of them, as `tiles.load` and `tiles.store` take it."""
    if tensor.dim() == 2:
        return tensor, 0, *tensor.stride(), *tensor.shape
    return tensor, *tensor.stride(), *tensor.shape[1:]


def count_tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def launch(kernel: Any, grid: tuple[int, ...], on: Tensor, *args: Any, **options: Any) -> None:
    if not ON_AMD:
        # Left to itself, ptxas will spill a few registers to fit one more program on a core.
        options["maxnreg"] = 255
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(on.get_device()):
        kernel[grid](*args, **options)


def launch_by_columns(kernel: Any, z1: Tensor, z2: Tensor | None, *args: Any) -> None:
    """One program to each strip of columns, which it walks from the first row to the last."""
    views = stack(z1), stack(z1 if z2 is None else z2)
    grid = (count_tiles(z1.shape[1], 32),)
    options = {"VIEWS": 1 if z2 is None else 2, "ROWS": 64, "COLUMNS": 32, "num_warps": 8}
    launch(kernel, grid, z1, *views, *args, **options)


class Tiling(NamedTuple):
    """Square output tiles for a product."""

    row_tiles: int
    column_tiles: int
    options: dict[str, Any]

    @property
    def programs(self) -> int:
        return self.row_tiles * self.column_tiles


def tiling(rows: int, columns: int, a: Tensor, b: Tensor, largest: int = 128) -> Tiling:
    """The tiles for a (rows, columns) product. They fit the 99 KiB of consumer NVIDIA cards."""
    full_width = a.dtype == torch.float32
    # Sizes that are no multiple of 16 are loaded value by value, with an address register for each.
    vectorized = 1 in b.stride() and math.gcd(rows, columns, a.shape[-1], max(b.stride())) % 16 == 0
    # That, or splitting fp32 into TF32 pairs, makes a tile of 128 spill.
    tile = largest if vectorized and not full_width else 64
    while tile > 32 and count_tiles(rows, tile) * count_tiles(columns, tile) < ENOUGH_PROGRAMS:
        tile //= 2
    if full_width:
        depth = 32 if vectorized else 16
    elif vectorized:
        # A small tile has little to do at each step, so it takes longer ones.
        depth = (256 if tile == 32 else 128) // b.element_size()
    else:
        depth = 32
    options = {
        "TILE": tile,
        "DEPTH": depth,
        "PRECISION": fp32_precision() if full_width else "ieee",
        "num_warps": 8 if tile * a.element_size() == 256 else 4,
        "num_stages": 2 if ON_AMD else 3,
    }
    return Tiling(count_tiles(rows, tile), count_tiles(columns, tile), options)


def fp32_precision() -> str:
    """Follow torch's matmul setting. Three TF32 products give fp32's accuracy on tensor cores."""
    if ON_AMD:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
