"""A cached launch gives the driver what Triton's own launch would."""

import os
import subprocess
import sys
from unittest import mock

import torch
import triton
import triton.language as tl

from dcfast_kernels.triton_steps import launching
from support.triton_compile import stand_in_card


@triton.jit
def fill(first, second, count, WIDTH: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(first + places, 0.0, mask=places < count)
    if second is not None:
        tl.store(second + places, 1.0, mask=places < count)


def compare_launches():
    data, received = torch.zeros(64), []
    calls = [
        ((4,), (data, None), 16, 8),
        ((5,), (data, None), 16, 8),
        ((4,), (data[1:], None), 16, 8),
        ((4,), (data.half(), None), 16, 8),
        ((4,), (data, data), 16, 8),
        ((4,), (data, None), 17, 8),
        ((4,), (data, None), 16, 4),
    ]
    repeats = [*calls, ((4,), (data[4:], None), 16, 8)]

    def record(*arguments):
        # The rest are Triton's objects for its own hooks, which are new at each launch.
        tensors = [(a.dtype, a.data_ptr()) for a in arguments if torch.is_tensor(a)]
        received.append([tensors, *(a for a in arguments if isinstance(a, int | tuple | None))])

    with stand_in_card(record), mock.patch.object(fill, "run", wraps=fill.run) as searches:
        for call in [*calls, *repeats]:
            launching.launch(fill, *call)
        assert searches.call_count == len(calls)
        cached = received[len(calls) :]
        for call in repeats:
            launching.ready.clear()
            launching.launch(fill, *call)
    assert cached == received[-len(repeats) :]
    assert len(set(map(repr, cached))) == len(repeats)


def test_a_compiled_kernel_is_reused_only_for_arguments_that_compile_alike():
    """In a child, since a process whose Triton interprets cannot compile."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    compare_launches()
