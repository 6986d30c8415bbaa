"""What the loop needs from the thing that it trains, and from the data that feeds it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Update:
    """What a task may follow once the optimiser has stepped."""

    outputs: Tensors
    taken: Tensor
    """A boolean on the device. Where it is false the step was skipped, and nothing may change."""
    whole: Callable[[Tensor], Tensor]
    """A parameter's value, in any ZeRO stage. Every rank must ask for the same ones."""

    def write(self, buffer: Tensor, value: Tensor) -> None:
        """Put `value` into `buffer`, unless the step was skipped."""
        buffer.copy_(value.detach().where(self.taken, buffer))


class Task(nn.Module, ABC):
    """The networks and the loss of one kind of training.

    The two are kept apart because a correlation loss does not add up over samples. The loop can
    then run the networks on one micro-batch at a time and still take the loss of the whole batch.
    """

    def inputs(self, batch: Any, step: int) -> list[Any]:
        """The arguments of `forward`. Each has one entry for each of this rank's samples."""
        return list(batch.views)

    @abstractmethod
    def forward(self, *inputs: Any) -> Tensors:
        """Named outputs, each with a row for each sample. Every parameter is used here."""

    @abstractmethod
    def losses(self, outputs: Tensors) -> Tensors:
        """`loss` and each term of it, for the batch of all ranks.

        Gradients are averaged over ranks afterwards. The kernels' `group` and
        `World.mean_of_rows` both allow for that.
        """

    def stacked_views(self) -> dict[nn.Module, int]:
        """Modules that can take several views in one pass, which saves ranks collectives."""
        return {}

    def allows_fast_paths(self) -> bool:
        """Whether views may be stacked and the step captured. A part can forbid both."""
        return all(getattr(module, "fast_paths", True) for module in self.modules())

    def begin_step(self, progress: float) -> None:
        """Put scheduled values into buffers, where a compiled or captured step finds them."""

    def end_step(self, update: Update) -> None:
        """Change any state that the optimiser does not."""


class Batches(Protocol):
    @property
    def steps_per_epoch(self) -> int: ...

    def epoch(self, epoch: int, start_step: int = 0) -> Iterator[Any]:
        """This rank's share of each batch: rows `rank::world_size` of the whole one."""
