"""Importing large libraries without the garbage collector, which takes a quarter of that time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dcfast.runtime.signals import owns_process

MANY_MODULES = 100


@contextmanager
def importing() -> Iterator[None]:
    """In a command, what was imported is also spared every later collection, the last one too."""
    was_enabled, before = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if owns_process.get() and len(sys.modules) - before > MANY_MODULES:
            gc.freeze()
        if was_enabled:
            gc.enable()
