"""The host's side of a launch: operands, the split of the work and the device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret
ROUNDS_BF16 = not INTERPRETED
ON_AMD = torch.version.hip is not None

# About one for each of an H100's 132 multiprocessors.
ENOUGH_PROGRAMS = 128
TILE_ROWS, TILE_COLUMNS = 128, 32
# Sharing a strip's rows among programs costs a launch, which a walk this short does not repay.
LONGEST_WALK = 512


def check_can_run(device: torch.device, dtype: torch.dtype) -> None:
    if dtype == torch.float64:
        raise TypeError('backend="triton" does not take float64 inputs; use backend="torch"')
    if device.type != "cuda" and not INTERPRETED:
        raise RuntimeError(
            f'backend="triton" needs inputs on a GPU, but z1 is on {device}. Use backend="torch", '
            "or set TRITON_INTERPRET=1 before Triton is imported to run the kernels slowly on a CPU"
        )


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """Products run in the inputs' dtype, except that the interpreter truncates to bf16."""
    return dtype if ROUNDS_BF16 or dtype != torch.bfloat16 else torch.float32


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def count_tiles(size: int, tile: int) -> int:
    return -(-size // tile)


@functools.lru_cache
def strips(rows: int, width: int) -> tuple[int, int, int]:
    """The strips of columns, the parts that each is cut into, and the rows of a part.

    A program walks one part of one strip. There are at most `TILE_ROWS` parts, so that one tile
    holds the sums of them all.
    """
    count = count_tiles(width, TILE_COLUMNS)
    if rows <= LONGEST_WALK:
        return count, 1, rows
    # Four programs to a multiprocessor hide the wait for memory.
    parts = min(count_tiles(4 * ENOUGH_PROGRAMS, count), TILE_ROWS)
    span = TILE_ROWS * count_tiles(rows, parts * TILE_ROWS)
    return count, count_tiles(rows, span), span


Pointers = tuple[Tensor | None, ...]

# Compiled kernels, bound to their grids. Triton's own search for one takes five times as long as
# the rest of a launch, and at a batch of 256 the card waits for the host.
ready: dict[tuple[Any, ...], Callable[..., None]] = {}
MOST_READY = 1024


def launch(kernel: Any, grid: tuple[int, ...], pointers: Pointers, *numbers: Any) -> None:
    """Launch a kernel that takes `pointers`, the first of them a tensor, and then `numbers`."""
    assert pointers[0] is not None
    device = pointers[0].get_device()
    # All that Triton compiles a kernel for: each pointer's type and alignment, and the numbers.
    kinds = [None if each is None else (each.dtype, each.data_ptr() % 16) for each in pointers]
    key = kernel.fn, device, grid, numbers, *kinds
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(device):
        if run := ready.get(key):
            run(*pointers, *numbers)
            return
        # Left to itself, ptxas will spill a few registers to fit one more program on a core.
        limit = {} if ON_AMD else {"maxnreg": 255}
        compiled = kernel[grid](*pointers, *numbers, num_warps=8, **limit)
        if compiled is not None:  # The interpreter compiles nothing.
            if len(ready) == MOST_READY:
                ready.clear()
            ready[key] = compiled[(*grid, 1, 1)[:3]]
