"""What this machine can run, whether its numbers are right, and how to get what it lacks."""

import os
import platform
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dcfast.errors import UserError
from dcfast.runtime.launch import require_kernels
from dcfast_kernels import Backend, coloring_loss, whitening_loss
from dcfast_loaders import DataError, extras

PACKAGES = ("dcfast", "torch", "torchvision", "triton", "deepspeed")
PARITY_TOLERANCE = 1e-4
# One shape for each of the kernels' two algorithms, neither a multiple of a tile.
PARITY_SHAPES = ((19, 150), (70, 37))


class Finding(NamedTuple):
    subject: str
    state: Literal["", "ok", "missing", "FAILED"]
    """`missing` is for what dcfast can do without."""
    detail: str


def examine() -> list[Finding]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    checks: dict[str, Callable[[], Iterable[Finding]]] = {
        "devices": _devices,
        "DeepSpeed": lambda: [_deepspeed(device)],
        "kernels: torch": lambda: [_kernels("torch", device)],
        "kernels: triton": lambda: [_kernels("triton", device)],
        "loaders": lambda: [Finding("loaders: resident, folder", "ok", "built in")],
        "loader: dali": lambda: [_loader("dali")],
        "loader: ffcv": lambda: [_loader("ffcv")],
    }
    findings = [Finding("Python", "", platform.python_version())]
    findings += [Finding(package, "", _version(package)) for package in PACKAGES]
    for subject, check in checks.items():
        try:
            findings += check()
        except Exception as error:  # Whatever is broken, the other checks still have their say.
            findings.append(Finding(subject, "FAILED", f"{type(error).__name__}: {error}"))
    return findings


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _devices() -> Iterator[Finding]:
    yield Finding("CPU", "ok", f"{torch.get_num_threads()} threads, {platform.machine()}")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        detail = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor}"
        yield Finding(f"GPU {index}", "ok", detail)
    if not torch.cuda.is_available():
        built_for = torch.version.cuda or torch.version.hip
        remedy = (
            f"If there is one, check that its driver supports CUDA {built_for}, "
            "and that CUDA_VISIBLE_DEVICES does not hide it."
            if built_for
            else "This torch is built for CPUs only: see pytorch.org for a CUDA build."
        )
        yield Finding("GPU", "missing", f"None found. {remedy}")


def _deepspeed(device: torch.device) -> Finding:
    os.environ["DS_ACCELERATOR"] = device.type
    try:
        import_module("dcfast.engine.zero")
    except Exception as error:  # It probes compilers as it loads, and fails in many ways.
        return Finding("DeepSpeed", "FAILED", f"{error}. Try: pip install 'deepspeed==0.20.*'")
    transport = "nccl" if device.type == "cuda" else "gloo"
    if not dist.is_backend_available(transport):
        return Finding("DeepSpeed", "FAILED", f"This torch lacks {transport}. Use PyPI's build.")
    return Finding("DeepSpeed", "ok", f"ranks talk through {transport}")


def _kernels(backend: Backend, device: torch.device) -> Finding:
    subject = f"kernels: {backend}"
    try:
        require_kernels(backend, device)
    except UserError as error:
        return Finding(subject, "missing", str(error.__cause__))
    error_size = parity_error(backend, device)
    state: Literal["ok", "FAILED"] = "ok" if error_size < PARITY_TOLERANCE else "FAILED"
    detail = f"{error_size:.1e} from the float64 formula on {device.type}, in value and gradient"
    if state == "FAILED":
        detail += ". Use --engine.kernels reference, and report this with the versions above."
    return Finding(subject, state, detail)


def parity_error(backend: Backend, device: torch.device) -> float:
    """The largest relative error of both losses and their gradients, in fp32."""
    generator = torch.Generator().manual_seed(0)
    errors = []
    for rows, width in PARITY_SHAPES:
        views = torch.randn(2, rows, width, generator=generator).to(device)
        target = (torch.randn(width, width, generator=generator) / 10).to(device)
        for loss in (whitening_loss, partial(coloring_loss, target=target)):
            found = _value_and_gradient(partial(loss, backend=backend), views)
            exact = _value_and_gradient(partial(loss, backend="reference"), views.double())
            errors += [(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]
    return float(torch.stack(errors).max())


def _value_and_gradient(loss: Callable[..., Tensor], views: Tensor) -> tuple[Tensor, Tensor]:
    views = views.clone().requires_grad_()
    value = loss(*views)
    return value.detach(), torch.autograd.grad(value, views)[0]


def _loader(name: str) -> Finding:
    if not extras.is_installed(name):
        return Finding(f"loader: {name}", "missing", f"For it: {extras.install_command(name)}")
    try:
        extras.require(name)
    except DataError as error:
        return Finding(f"loader: {name}", "FAILED", str(error))
    return Finding(f"loader: {name}", "ok", "imports")
