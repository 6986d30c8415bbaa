"""The faster ways to take a step: mixed precision and compiling, and the choice among them all."""

import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import torch._functorch.config
from torch import Tensor, nn

from dcfast.engine.plan import Plan
from dcfast.engine.settings import EngineSettings, TrainSettings
from dcfast.engine.task import Tensors
from dcfast.errors import UserError
from dcfast.runtime.launch import uses_deepspeed
from dcfast.runtime.world import World
from dcfast_kernels.backends import triton_obstacle

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Compiling takes about a minute, which a shorter stage would not win back.
FEWEST_STEPS_TO_COMPILE = 5000


@dataclass(frozen=True)
class Speed:
    precision: str
    compiled: bool
    graphed: bool
    summary: str
    """For the log."""


def check_speed(train: TrainSettings, engine: EngineSettings, world: World) -> None:
    """Refuse what was asked for and cannot run."""
    resolve_precision(train.precision, world.device)
    for key, asked, obstacle in [
        ("compile", engine.compile, _no_compiler(world)),
        ("cuda_graph", engine.cuda_graph, _no_graph(train, engine, world)),
    ]:
        if asked and obstacle:
            raise cannot_run(key, obstacle)


def choose_speed(plan: Plan, world: World, *, fast_paths: bool = True) -> Speed:
    check_speed(plan.train, plan.engine, world)
    precision = resolve_precision(plan.train.precision, world.device)
    if world.device.type == "cuda":
        # Tuning costs time for each new shape, and a detector's shapes never repeat.
        torch.backends.cudnn.benchmark = plan.static_shapes
    if not plan.static_shapes:
        return Speed(precision, compiled=False, graphed=False, summary=precision)
    engine = plan.engine
    not_compiled = _reason(engine.compile, _compiling_loses(plan, world) or _no_compiler(world))
    unpromised = None if fast_paths else "the method does not set fast_paths"
    not_graphed = _reason(engine.cuda_graph, _no_graph(plan.train, engine, world) or unpromised)
    if plan.make_optimizer is not None and not not_graphed:
        not_graphed = "a graph would freeze what your own optimiser works out on the host"
        if engine.cuda_graph:
            raise cannot_run("cuda_graph", not_graphed)
    if plan.trace and not not_graphed:
        not_graphed = "a profile cannot see inside one"
    summary = [
        precision,
        f"not compiled ({not_compiled})" if not_compiled else "compiled",
        f"no CUDA graph ({not_graphed})" if not_graphed else "in a CUDA graph",
    ]
    return Speed(precision, not not_compiled, not not_graphed, ", ".join(summary))


def compile_networks(task: nn.Module) -> None:
    # The compiler would otherwise take the backward pass to be under autocast too.
    torch._functorch.config.backward_pass_autocast = "off"
    task.compile(dynamic=False)


class CompiledPass(Generic[Result]):
    """Runs a pass through compiled networks, or eagerly once the compiler has failed on them.

    The compiler works in the first pass at each shape, forward and then backward. `undo` takes
    back what a failed pass has left. With `required`, the failure is an error.
    """

    def __init__(
        self, run: Callable[[list[Tensor]], Result], undo: Callable[[], None], *, required: bool
    ) -> None:
        self._run, self._undo, self._required = run, undo, required
        self._shapes: list[torch.Size] = []
        self._stays_eager = False

    def __call__(self, inputs: list[Tensor]) -> Result:
        if self._stays_eager:
            with torch.compiler.set_stance("force_eager"):
                return self._run(inputs)
        shapes, self._shapes = self._shapes, [given.shape for given in inputs]
        if shapes == self._shapes:
            return self._run(inputs)
        try:
            return self._run(inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The tracer, Inductor and their compilers share no base class.
            first_line = str(error).strip().partition("\n")[0].rstrip(".:")
            obstacle = f"the compiler failed on the networks ({type(error).__name__}: {first_line})"
        if self._required:
            raise cannot_run("compile", obstacle)
        self._undo()
        self._stays_eager = True
        result = self(inputs)  # If the fault is the networks' own, it is raised here.
        log.info("Not compiled after all, because %s.", obstacle)
        return result


def cannot_run(key: str, obstacle: str) -> UserError:
    return UserError(f"engine.{key} is true, but {obstacle}. Change that, or unset it.")


def _reason(asked: bool | None, obstacle: str | None) -> str | None:
    """Why a setting is off, or None where it is on."""
    if asked is None:
        return obstacle
    return None if asked else "turned off"


def _no_compiler(world: World) -> str | None:
    if world.device.type == "cuda":
        return triton_obstacle(world.device)
    compiler = os.environ.get("CXX", "g++")
    return None if shutil.which(compiler) else f"{compiler} is not installed"


def _compiling_loses(plan: Plan, world: World) -> str | None:
    if world.device.type != "cuda":
        return "it is no faster on a CPU"
    if world.size > 1 or plan.train.activation_checkpointing:
        return "collectives or recomputed blocks would cut the networks into pieces"
    if plan.engine.kernels in ("torch", "reference"):
        return f"the compiler needs Triton, and engine.kernels is {plan.engine.kernels}"
    if plan.total_steps < FEWEST_STEPS_TO_COMPILE:
        return "the stage is too short to win back its time"
    return None


def _no_graph(train: TrainSettings, engine: EngineSettings, world: World) -> str | None:
    if world.device.type != "cuda":
        return "there is no GPU"
    if uses_deepspeed(world, engine.zero_stage):
        return "DeepSpeed runs the step on several ranks"
    if 0 < train.micro_batch_size < train.batch_size or train.activation_checkpointing:
        return "the forward pass is repeated"
    return None


def resolve_precision(wanted: str, device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    gpu_has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    if wanted == "bf16" and on_gpu and not gpu_has_bf16:
        raise UserError("This GPU has no bf16. Use --train.precision fp32.")
    if wanted == "auto":
        return "bf16" if gpu_has_bf16 else "fp32"
    return wanted


class Autocast(nn.Module):
    """Weights stay in fp32. A module, since DeepSpeed turns off any autocast entered around it."""

    def __init__(self, inner: nn.Module, device: torch.device, precision: str) -> None:
        super().__init__()
        self.inner = inner
        self._device_type = device.type
        self._enabled = precision == "bf16"

    def forward(self, *inputs: Any) -> Tensors:
        with torch.autocast(self._device_type, torch.bfloat16, enabled=self._enabled):
            return self.inner(*inputs)
