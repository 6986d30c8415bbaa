"""Mixed precision. Weights stay in fp32, and only the networks' forward pass is autocast."""

from typing import Any

import torch
from torch import nn

from dcfast.engine.task import Tensors
from dcfast.errors import UserError


def resolve_precision(wanted: str, device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    gpu_has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    if wanted == "bf16" and on_gpu and not gpu_has_bf16:
        raise UserError("This GPU has no bf16. Use --train.precision fp32.")
    if wanted == "auto":
        return "bf16" if gpu_has_bf16 else "fp32"
    return wanted


class Autocast(nn.Module):
    """A module, since DeepSpeed's engine turns off any autocast that is entered around it."""

    def __init__(self, inner: nn.Module, device: torch.device, precision: str) -> None:
        super().__init__()
        self.inner = inner
        self._device_type = device.type
        self._enabled = precision == "bf16"

    def forward(self, *inputs: Any) -> Tensors:
        with torch.autocast(self._device_type, torch.bfloat16, enabled=self._enabled):
            return self.inner(*inputs)
