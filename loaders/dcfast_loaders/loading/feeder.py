"""A thread that makes a GPU's batches ahead of time, on a CUDA stream of its own.

It may be at work while the training thread captures a CUDA graph, in `thread_local` mode. So it
must never wait for the whole device, nor touch any stream but those of `side_stream`.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

T = TypeVar("T")

BATCHES_AHEAD = 2


@cache
def side_stream(device: torch.device, use: Literal["transfer", "feeder"]) -> torch.cuda.Stream:
    """torch lends each priority's 32 streams in turn. These never meet the one that captures."""
    return torch.cuda.Stream(device, priority=-1)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without waiting for the GPU. The source may be overwritten on return."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    return upload_pinned(torch.empty_like(tensor, pin_memory=True).copy_(tensor), device)


def upload_pinned(pinned: Tensor, device: torch.device) -> Tensor:
    """The same for a tensor that torch has pinned, and that nothing will write to again."""
    if device.type != "cuda":
        return pinned
    # On a stream of its own the transfer overlaps the step that the GPU is still computing.
    transfer, compute = side_stream(device, "transfer"), torch.cuda.current_stream(device)
    with torch.cuda.stream(transfer):
        moved = pinned.to(device, non_blocking=True)
    compute.wait_stream(transfer)
    moved.record_stream(compute)
    return moved


class Feeder:
    """Advances one iterator at a time. What it raises is raised where its batch was due."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, side_stream(device, "feeder")
        # A new thread's device is the first GPU, on which each rank would open a context.
        self._thread = ThreadPoolExecutor(1, "dcfast-feeder", torch.cuda.set_device, (device,))
        self._started: set[Future[Any]] = set()

    def run(
        self, batches: Iterator[T], count: int, tensors: Callable[[T], Iterable[Tensor]]
    ) -> Generator[T, None, None]:
        """Yield `count` batches, whose `tensors` are then safe to use on the caller's stream."""
        ahead: deque[Future[tuple[T, torch.cuda.Event]]] = deque()

        def order(most: int) -> None:
            while len(ahead) < min(most, BATCHES_AHEAD) and not _is_observed():
                ahead.append(self._thread.submit(self._make, batches, self._mark()))

        try:
            for left in range(count, 0, -1):
                order(left)
                if not ahead:
                    wait(self._started)
                    yield next(batches)
                    continue
                batch, ready = ahead[0].result()
                ahead.popleft()
                stream = torch.cuda.current_stream(self._device)
                stream.wait_event(ready)
                for tensor in tensors(batch):
                    tensor.record_stream(stream)
                order(left - 1)
                yield batch
        finally:
            # A batch that is being made is not waited for, since its worker may be stuck.
            running = {future for future in ahead if not future.cancel()}
            self._started = {future for future in self._started | running if not future.done()}

    def close(self) -> None:
        """Wait for the thread to end. Whatever could hold it up must have been ended first."""
        self._thread.shutdown(cancel_futures=True)
        self._started.clear()

    def _mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(blocking=True)  # Waiting for it then takes no core.
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _make(self, batches: Iterator[T], reached: torch.cuda.Event) -> tuple[T, torch.cuda.Event]:
        # A host that replays graphs would otherwise fill the GPU with hundreds of steps' views.
        reached.synchronize()
        with torch.cuda.stream(self._stream):
            return next(batches), self._mark()


def _is_observed() -> bool:
    """The profiler and dispatch modes see only their own thread, which then does the work."""
    return torch.autograd._profiler_enabled() or is_in_torch_dispatch_mode()
