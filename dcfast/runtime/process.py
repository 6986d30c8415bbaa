"""The state of the whole process: a command may change it, and a function call must restore it."""

import ctypes
import logging
import os
import platform
import signal
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dcfast.runtime.console import LOGGERS, start_logging
from dcfast.runtime.signals import Interrupted, owns_process

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES = 1 << 30
LARGEST_MMAP_THRESHOLD = 1 << 25
JOB_VARIABLES = ("DS_ACCELERATOR", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "LOCAL_RANK")


@contextmanager
def owned_process() -> Iterator[None]:
    """For a command, whose process ends with it."""
    start_logging()
    keep_freed_memory()
    token = owns_process.set(True)
    try:
        yield
    finally:
        owns_process.reset(token)


@contextmanager
def borrowed_process() -> Iterator[None]:
    """For a call from someone's program. A signal that stopped the work is then passed on to it."""
    if owns_process.get():
        yield
        return
    import torch  # Here, since `dcfast --help` imports this module.

    try:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            stack.enter_context(_logging_to_console())
            gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
            stack.enter_context(torch.random.fork_rng(gpus))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            cudnn = torch.backends.cudnn
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            stack.callback(_restore_tf32, cudnn, cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
            for name in JOB_VARIABLES:
                stack.callback(_set_variable, name, os.environ.get(name))
            yield
    except Interrupted as stop:
        signal.raise_signal(stop.signal_number)
        raise


def _restore_tf32(cudnn: Any, before: str) -> None:
    """`allow_tf32` cannot be read where a program has set the newer `fp32_precision`."""
    if cudnn.conv.fp32_precision != before:
        cudnn.allow_tf32 = True


def keep_freed_memory() -> None:
    """By default, a small CPU step spends a tenth of its time faulting the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
        mallopt(M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD)


@contextmanager
def _logging_to_console() -> Iterator[None]:
    """Show progress, unless the program has set up logging of its own."""
    before = [(log, log.level, log.handlers) for log in map(logging.getLogger, LOGGERS)]
    if not any(log.hasHandlers() or level for log, level, _ in before):
        start_logging()
    try:
        yield
    finally:
        for log, level, handlers in before:
            log.setLevel(level)
            log.handlers = handlers


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
