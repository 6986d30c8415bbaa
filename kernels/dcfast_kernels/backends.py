"""Who carries out the kernels' work, and the one probe of whether Triton can."""

import functools
import importlib.util
import logging
import os
import shutil
import subprocess
import sysconfig
from typing import Literal, get_args

import torch

from dcfast_kernels import torch_steps
from dcfast_kernels.steps import Steps

Backend = Literal["auto", "triton", "torch", "reference"]
BACKENDS = get_args(Backend)
OLDEST_CARD = (8, 0)
# Cached launches call a compiled kernel directly, which is no public part of Triton.
TRITON_RELEASES = ("3.6", "3.7", "3.8")

logger = logging.getLogger(__name__)


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")


@functools.cache
def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton cannot compile kernels for `device`, with the remedy, or None where it can."""
    if device.type != "cuda":
        return "there is no GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < OLDEST_CARD:
        return f"Triton needs a GPU of compute capability 8.0 or more, and this is {major}.{minor}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed: pip install triton"
    release = importlib.import_module("triton").__version__
    if ".".join(release.split(".")[:2]) not in TRITON_RELEASES:
        known = f"{TRITON_RELEASES[0]} to {TRITON_RELEASES[-1]}"
        return (
            f"dcfast knows Triton {known}, and this is {release}: install the one that torch names"
        )
    return _launcher_obstacle()


def _launcher_obstacle() -> str | None:
    """Triton builds a Python extension in C before its first launch. This looks where it does."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
    if not shutil.which(compiler):
        return f"Triton needs a C compiler, and {compiler} is not installed: apt install gcc"
    # Debian's own scheme points under /usr/local, where the headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    command = [compiler, "-fsyntax-only", f"-I{sysconfig.get_path('include', scheme)}", "-xc", "-"]
    trial = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True)
    if trial.returncode:
        return (
            f"Triton needs Python's headers, and {compiler} cannot compile Python.h: "
            f"apt install libc6-dev python{sysconfig.get_python_version()}-dev"
        )
    return None


@functools.cache
def uses_triton(backend: str, device: torch.device, work: str) -> bool:
    """Whether `work` runs in Triton. `auto` logs its choice, and `triton` raises if it cannot."""
    if backend == "auto":
        obstacle = triton_obstacle(device)
        choice = f"torch back end, because {obstacle}" if obstacle else "triton back end"
        logger.info("%s on %s: the %s.", work, device, choice)
        return obstacle is None
    if backend != "triton":
        return False
    if importlib.util.find_spec("triton") is None:
        raise ImportError('backend="triton" needs Triton: pip install triton')
    # On a CPU, Triton's interpreter needs none of what the probe looks for.
    if device.type == "cuda" and (obstacle := triton_obstacle(device)):
        raise RuntimeError(f'backend="triton" cannot run, because {obstacle}')
    return True


@functools.cache
def steps_for(backend: str, device: torch.device, dtype: torch.dtype) -> Steps:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be auto, triton or torch here, not {backend!r}")
    if (backend, dtype) == ("auto", torch.float64) or not uses_triton(backend, device, "Losses"):
        return torch_steps
    from dcfast_kernels import triton_steps

    triton_steps.check_can_run(device, dtype)
    return triton_steps
