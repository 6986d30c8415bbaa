"""A copy of a network whose weights are an exponential moving average (EMA) of another's."""

from copy import deepcopy
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from dcfast.engine.plan import cosine_fall
from dcfast.engine.task import Update

EmaMomentum = Annotated[
    float, Field(ge=0, le=1, description="The EMA teacher's, at first. It rises to 1 on a cosine.")
]


class EmaTeacher(nn.Module):
    """Its weights are buffers, so checkpoints hold them and ZeRO leaves them whole."""

    ema_step: Tensor

    def __init__(self, student: nn.Module, momentum: float) -> None:
        super().__init__()
        self.network = deepcopy(student)
        self._student, self._momentum = dict(student.named_parameters()), momentum
        for module in self.network.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, weight.detach())
        self.register_buffer("ema_step", torch.tensor(1.0 - momentum), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            return self.network(images)

    def schedule(self, progress: float) -> None:
        """Raise the momentum towards 1 on a cosine. Without this call it stays as it began."""
        self.ema_step.fill_((1 - self._momentum) * cosine_fall(progress))

    def update_ema(self, update: Update) -> None:
        own = [self.network.get_buffer(name) for name in self._student]
        gaps = torch._foreach_sub([update.whole(weight) for weight in self._student.values()], own)
        torch._foreach_mul_(gaps, self.ema_step * update.taken)
        torch._foreach_add_(own, gaps)
