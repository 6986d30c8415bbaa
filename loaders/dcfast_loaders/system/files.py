"""Files that other processes may see: each is written whole, and a lock keeps writers apart."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock


@contextmanager
def atomic_write(path: Path, *, shared: bool = False) -> Iterator[BinaryIO]:
    """Yield a hidden file that takes the place of `path` once it is whole and on the disk.

    Its name is fixed, so a retry clears what a crash left. Where several processes may write
    `path` at once, `shared` gives each a name of its own.
    """
    draft = _draft_of(path, shared)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if error.strerror and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):  # On a read-only disk this fails too, and would hide the cause.
            draft.unlink()
    # The new name must reach the disk before anything older is pruned.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _draft_of(path: Path, shared: bool) -> Path:
    own = f".{uuid.uuid4().hex}" if shared else ""
    return path.with_name(f".{path.name}{own}.partial")


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold the lock file `path`. The system lets go of it when this process ends.

    Without `wait`, raises TimeoutError if another process holds it. Yields False where no lock
    can be had: on a disk that is read-only, or that has no locks, as on some clusters.
    """
    with ExitStack() as held:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(path, -1 if wait else 0))
            is_held = True
        except filelock.Timeout:
            raise
        except (OSError, NotImplementedError):
            is_held = False
        yield is_held
