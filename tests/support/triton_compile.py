"""Compile Triton kernels for real GPUs, on a machine that has none.

Call the real launcher while recording, so that what is compiled has the tiles, options and
argument specialisation that a GPU would get:

    with recorded_launches() as launches:          # no kernel runs in here
        launch_my_kernels(torch.empty(256, 4096))
    for kernel in compile_launches(launches, ["sm_80", "sm_90"]):
        assert kernel.shared_bytes <= TARGETS[kernel.target].shared_limit
        assert kernel.spilled_bytes == 0

`len(launches)` is also the launch count. Kernels must be module-level and importable. Compiling
happens in one child process, because a process that imported Triton with TRITON_INTERPRET=1 cannot
compile. The child takes a few seconds to start, so pass many launches in one call.
"""

import importlib
import itertools
import os
import pickle
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch


class Target(NamedTuple):
    backend: str
    arch: int | str
    warp_size: int
    shared_limit: int  # bytes that one block may have


TARGETS = {
    "sm_80": Target("cuda", 80, 32, 163 * 1024),
    "sm_86": Target("cuda", 86, 32, 99 * 1024),
    "sm_90": Target("cuda", 90, 32, 227 * 1024),
    "sm_100": Target("cuda", 100, 32, 227 * 1024),
    "gfx942": Target("hip", "gfx942", 64, 64 * 1024),
}


@dataclass(frozen=True)
class Pointer:
    """All that the compiler sees of a tensor."""

    dtype: torch.dtype
    misalignment: int

    def data_ptr(self):
        return self.misalignment

    def ptr_range(self):
        return 0


class Launch(NamedTuple):
    module: str
    name: str
    grid: tuple
    args: tuple
    kwargs: dict


class Compiled(NamedTuple):
    launch: Launch
    target: str
    assembly: str  # PTX, or AMDGCN
    shared_bytes: int
    registers: int
    spilled_bytes: int  # stack and local memory of one thread

    @property
    def name(self):
        return self.launch.name

    @property
    def uses_tensor_cores(self):
        return bool(re.search(r"mma\.sync|wgmma\.mma|tcgen05\.mma|v_mfma", self.assembly))


@contextmanager
def recorded_launches():
    """Collect each `kernel[grid](...)` as a Launch, and do not run it."""
    from triton.runtime.jit import KernelInterface

    launches = []

    def record(kernel, grid):
        def launch(*args, **kwargs):
            function = kernel.fn
            kwargs = {name: _stand_in(value) for name, value in kwargs.items()}
            launches.append(
                Launch(function.__module__, function.__name__, grid, _stand_in(args), kwargs)
            )

        return launch

    with (
        mock.patch.object(KernelInterface, "__getitem__", record),
        mock.patch.dict("dcfast_kernels.triton_steps.launching.ready", clear=True),
    ):
        yield launches


def stand_in_card(launcher):
    """Triton compiles for an H100, and calls `launcher` where it would call the driver."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    handles = itertools.count(1)
    card = SimpleNamespace(
        utils=SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": TARGETS["sm_90"].shared_limit},
            load_binary=lambda *_: (1, next(handles), 0, 0, 1024),
            unload_module=lambda _: None,
        ),
        launcher_cls=lambda *_: launcher,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget(*TARGETS["sm_90"][:3]),
    )
    return mock.patch.object(driver, "_active", card)


@contextmanager
def stubbed_launches():
    """Do the host's work for the losses as for an H100, on CPU tensors, and none of the card's.

    Triton binds arguments and finds its compiled kernel, and only the driver's call is left out.
    Each torch operator that would launch a kernel is called on a single value.
    """
    from dcfast_kernels import backends, triton_steps

    one, result = torch.ones(2, 1, 1, 1)
    baddbmm, mul = torch.baddbmm, torch.mul

    def stub_product(*_, beta, alpha, out):
        baddbmm(result, one, one, beta=beta, alpha=alpha, out=result)

    def stub_mul(*_, out):
        mul(one, one, out=result)
        return out

    backends.steps_for.cache_clear()
    with (
        stand_in_card(lambda *_: None),
        mock.patch.multiple(torch, baddbmm=stub_product, mul=stub_mul),
        mock.patch.object(triton_steps, "check_can_run"),
        mock.patch.multiple(triton_steps.products, sums_halves_in_fp32=lambda _: True),
    ):
        yield
    backends.steps_for.cache_clear()


def compile_launches(launches, targets):
    """A Compiled for each target and each launch that differs from the others to the compiler."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange")
        jobs = [launch._replace(grid=None) for launch in launches]
        exchange.write_bytes(pickle.dumps((jobs, list(targets))))
        child = "import sys, support.triton_compile as c; c._compile_all(sys.argv[1])"
        subprocess.run([sys.executable, "-c", child, exchange], env=environment, check=True)
        results = pickle.loads(exchange.read_bytes())
    return [Compiled(launches[index], *result) for index, *result in results]


def _stand_in(value):
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_stand_in, value))
    if not isinstance(value, torch.Tensor):
        return value
    return Pointer(value.dtype, value.storage_offset() * value.element_size() % 16)


def _compile_all(exchange):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    launches, targets = pickle.loads(Path(exchange).read_bytes())
    results = {}
    for target in targets:
        gpu = GPUTarget(*TARGETS[target][:3])
        backend = make_backend(gpu)
        for index, launch in enumerate(launches):
            kernel = getattr(importlib.import_module(launch.module), launch.name)
            # These are the steps that JITFunction.run takes before it compiles.
            bind = create_function_from_signature(kernel.signature, kernel.params, backend)
            bound, specialisation, extra = bind(*launch.args, **launch.kwargs)
            key = (target, launch.module, launch.name, repr(specialisation), repr(extra))
            if key in results:
                continue
            options, *source = kernel._pack_args(
                backend, launch.kwargs, bound, specialisation, extra
            )
            binary = triton.compile(ASTSource(kernel, *source), gpu, options.__dict__)
            assembly = binary.asm["ptx" if gpu.backend == "cuda" else "amdgcn"]
            results[key] = (index, target, assembly, binary.metadata.shared, *_resources(binary))
    Path(exchange).write_bytes(pickle.dumps(list(results.values())))


def _resources(binary):
    """Registers and spilled bytes, for one thread."""
    import triton

    if "cubin" in binary.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(binary.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            report = subprocess.check_output(command, text=True)
        fields = ["REG", "STACK", "LOCAL"]
    else:
        report = binary.asm["amdgcn"]
        fields = ["NumVgprs", "ScratchSize"]
    registers, *spills = (int(re.search(rf"\b{field}: ?(\d+)", report)[1]) for field in fields)
    return registers, sum(spills)
