"""A whole training step as one CUDA graph, so that hundreds of launches cost the host one."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")

# Compiling, tuning and the libraries' first allocations cannot be captured. They happen in these
# steps, which are real ones: a throwaway step would disturb BatchNorm and the optimiser.
EAGER_STEPS = 3


class GraphedStep(Generic[Result]):
    """Calls `step`, or replays it. A replay's result is overwritten by the next."""

    def __init__(
        self, step: Callable[[list[Tensor]], Result], optimizer: torch.optim.Optimizer
    ) -> None:
        self._step, self._optimizer = step, optimizer
        self._stream = torch.cuda.Stream()
        self._inputs: list[Tensor] = []
        self._steps_taken = 0
        self._captured: tuple[torch.cuda.CUDAGraph, Result] | None = None

    def __call__(self, inputs: list[Tensor]) -> Result:
        if [given.shape for given in inputs] != [held.shape for held in self._inputs]:
            self._captured, self._steps_taken = None, 0
            self._inputs = [torch.empty_like(given) for given in inputs]
        for held, given in zip(self._inputs, inputs, strict=True):
            held.copy_(given)
        self._steps_taken += 1
        if self._steps_taken <= EAGER_STEPS:
            return self._run_eagerly()
        graph, result = self._captured = self._captured or self._capture()
        graph.replay()
        return result

    def _run_eagerly(self) -> Result:
        """On the stream that will capture, because autograd remembers each weight's stream."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            result = self._step(self._inputs)
        torch.cuda.synchronize()
        return result

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph = torch.cuda.CUDAGraph()
        self._allow_capture(True)
        # The loaders' threads go on allocating pinned memory meanwhile.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            result = self._step(self._inputs)
        self._allow_capture(False)
        return graph, result

    def _allow_capture(self, allowed: bool) -> None:
        """AdamW refuses to be captured without this flag, and warns when it runs with it."""
        for group in self._optimizer.param_groups:
            group["capturable"] = allowed
