"""Holding a whole step in a CUDA graph, and finding out first whether a graph can hold it."""

import logging
import random
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dcfast.engine.speed import cannot_run

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Compiling, tuning and the libraries' first allocations cannot be captured. They happen in these
# steps, which are real ones: a throwaway step would disturb BatchNorm and the optimiser.
EAGER_STEPS = 3
# The first step may fill a cache from the host once, and the last must run as the graph will.
WATCHED_STEP = 2


class GraphedStep(Generic[Result]):
    """A whole step as one CUDA graph, and so one launch. Each replay overwrites the last result.

    A step that no graph can hold stays eager, or is an error if the graph is `required`.
    """

    def __init__(
        self,
        step: Callable[[list[Tensor]], Result],
        optimizer: torch.optim.Optimizer,
        *,
        required: bool,
    ) -> None:
        self._step, self._optimizer, self._required = step, optimizer, required
        self._stream = torch.cuda.Stream()
        self._inputs: list[Tensor] = []
        self._steps_taken = 0
        self._stays_eager = False
        self._captured: tuple[torch.cuda.CUDAGraph, Result] | None = None

    def __call__(self, inputs: list[Tensor]) -> Result:
        if self._stays_eager:
            return self._step(inputs)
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
        step = self._watched_step if self._steps_taken == WATCHED_STEP else self._step
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            result = step(self._inputs)
        torch.cuda.synchronize()
        return result

    def _watched_step(self, inputs: list[Tensor]) -> Result:
        with capture_obstacles() as obstacles:
            result = self._step(inputs)
        if obstacles and self._required:
            raise cannot_run("cuda_graph", obstacles[0])
        if obstacles:
            log.info("No CUDA graph after all, because %s. The steps stay eager.", obstacles[0])
            self._stays_eager = True
        return result

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph = torch.cuda.CUDAGraph()
        self._allow_capture(True)
        # The loaders' threads go on allocating pinned memory meanwhile.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            result = self._step(self._inputs)
        self._allow_capture(False)
        log.info("The step is captured, and the next ones replay its graph.")
        return graph, result

    def _allow_capture(self, allowed: bool) -> None:
        """AdamW refuses to be captured without this flag, and warns when it runs with it."""
        for group in self._optimizer.param_groups:
            group["capturable"] = allowed


@contextmanager
def capture_obstacles() -> Iterator[list[str]]:
    """Yield a list that gets, in words, what the block does that a graph refuses or would freeze.

    Trying the capture would not do. One that fails leaves CUDA's generator and allocator unusable,
    and one that freezes a random number does not fail.
    """
    obstacles: list[str] = []
    before = _host_random_state()
    # Compiled code would hide its operators.
    with torch.compiler.set_stance("force_eager"), _inner_waits(obstacles), _Watch(obstacles):
        yield obstacles
    if _host_random_state() != before:
        obstacles.append("the networks draw from Python's or NumPy's random numbers")


def _host_random_state() -> tuple[Any, ...]:
    return random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]


class _Watch(TorchDispatchMode):
    """Sees the operators of this thread, and of its backward passes."""

    supports_higher_order_operators = True

    def __init__(self, obstacles: list[str]) -> None:
        super().__init__()
        self._obstacles = obstacles

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._obstacles and (deed := _use_of_host(func, args, result)):
            self._obstacles.append(f"{_caller()} {deed}")
        return result


def _use_of_host(operator: Any, arguments: Any, result: Any) -> str | None:
    name, tags = operator.__name__.partition(".")[0], set(getattr(operator, "tags", ()))
    given, made = (list(filter(torch.is_tensor, tree_leaves(of))) for of in (arguments, result))
    if all(tensor.is_cpu for tensor in given + made):
        is_random = torch.Tag.nondeterministic_seeded in tags
        return "draws random numbers on the CPU" if is_random else None
    if name in ("copy_", "_to_copy") and any(tensor.is_cpu for tensor in given + made):
        return "copies from the GPU" if made[0].is_cpu else "copies from the CPU"
    if name == "lift_fresh":  # `torch.tensor` has made its copy out of sight.
        return "copies from the CPU"
    if torch.Tag.pointwise in tags and any(tensor.is_cpu for tensor in given):
        return "takes a number from a tensor on the CPU"
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        indices = [index for index in arguments[1] if index is not None]
        if any(index.is_cpu for index in indices):
            return "copies from the CPU"
        reads = any(index.dtype == torch.bool for index in indices)
    else:
        reads = bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
    return "reads a tensor's value" if reads else None


@contextmanager
def _inner_waits(obstacles: list[str]) -> Iterator[None]:
    """Some operators, such as the decompositions, wait for the GPU inside. Only CUDA can tell."""
    if not torch.cuda.is_initialized():
        yield
        return
    thread = threading.get_ident()
    show = warnings.showwarning
    mode = torch.cuda.get_sync_debug_mode()

    def note(message: Any, *details: Any, **options: Any) -> None:
        if "synchronizing" not in str(message):
            show(message, *details, **options)
        elif "prototype" not in str(message) and threading.get_ident() == thread:
            obstacles.append(f"{_caller()} waits for the GPU")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*synchronizing")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def _caller() -> str:
    """The innermost line that is neither torch's nor this file's."""
    ours = (str(Path(torch.__file__).parent) + "/", warnings.__file__, __file__)
    for frame in reversed(traceback.extract_stack()):
        if not frame.filename.startswith(ours):
            return f"line {frame.lineno} of {Path(frame.filename).name}"
    return "the backward pass"
