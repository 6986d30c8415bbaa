"""Stopping every rank, with the reason, as soon as one of them fails or dies.

A rank that waits in a collective for a dead peer cannot notice by itself: NCCL waits until its
timeout. So each rank keeps one idle gloo connection to rank 0, watched by a thread. A failing
rank sends its reason down it, a killed rank's end closes, and rank 0 passes the verdict on.
"""

import contextlib
import os
import threading
import time
import traceback
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from dcfast.errors import user_message
from dcfast.runtime.console import console, show_error

MESSAGE_BYTES = 4096
# The first letter of a message: all is well, a fault of the job as a whole, or one rank's end.
GOODBYE, SHARED, LOST = "g", "s", "l"


class Watchdog:
    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=365))
        self._peers = range(1, size) if rank == 0 else range(1)
        self._ending = threading.Lock()
        self._watchers = [
            threading.Thread(target=self._watch, args=(peer,), daemon=True) for peer in self._peers
        ]
        for watcher in self._watchers:
            watcher.start()

    def close(self) -> None:
        """Leave once every rank has finished. Rank 0 speaks last, in case one fails late."""
        if self._rank > 0:
            self._send(GOODBYE)
        for watcher in self._watchers:
            watcher.join()
        if self._rank == 0:
            self._send(GOODBYE)

    def fail(self, error: BaseException) -> NoReturn:
        """End the whole job, because this rank met `error`."""
        message = "Interrupted." if isinstance(error, KeyboardInterrupt) else user_message(error)
        if message is not None:
            verdict = SHARED + message
        else:
            # A broken collective is only the echo of another rank's death. Let that news arrive.
            time.sleep(2)
            traceback.print_exception(error)
            verdict = f"{LOST}Rank {self._rank} failed with {type(error).__name__}: {error}"
        if self._rank > 0:
            self._send(verdict)
            self._watchers[0].join()
        self._end(verdict)

    def _watch(self, peer: int) -> None:
        buffer = torch.zeros(MESSAGE_BYTES, dtype=torch.uint8)
        try:
            dist.recv(buffer, peer, group=self._group)
        except RuntimeError:
            self._end(
                f"{LOST}Rank {peer} died without a word: it was killed, ran out of memory or lost "
                "its connection. The same command resumes from the last checkpoint."
            )
        message = buffer.numpy().tobytes().rstrip(b"\0").decode(errors="replace")
        if message != GOODBYE:
            self._end(message)

    def _send(self, message: str) -> None:
        data = message.encode(errors="replace")[:MESSAGE_BYTES].ljust(MESSAGE_BYTES, b"\0")
        buffer = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):  # That peer is gone, and its watcher knows.
                dist.send(buffer, peer, group=self._group)

    def _end(self, verdict: str) -> NoReturn:
        self._ending.acquire()  # Never released: the first verdict is the only one.
        if verdict.startswith(LOST) or os.environ.get("LOCAL_RANK", "0") == "0":
            console.show_cursor()
            show_error(verdict[1:])
        if self._rank == 0:
            self._send(verdict)
        # The main thread may be stuck in a collective, where no exception can reach it.
        os._exit(1)
