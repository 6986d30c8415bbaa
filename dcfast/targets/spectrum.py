"""Changes to E that are ours and not the paper's: a control, and two attempts to improve it."""

import torch
from torch import Tensor

from dcfast.config.schema import TargetSettings
from dcfast.runtime.seeds import derive_seed


def reshape(matrix: Tensor, settings: TargetSettings, seed: int) -> Tensor:
    if settings.basis == "learnt" and settings.spectrum_power == 1:
        return matrix
    left, spectrum, right = torch.linalg.svd(matrix.cpu().double())
    if settings.basis == "aligned":
        right = left.T
    elif settings.basis == "random":
        generator = torch.Generator().manual_seed(derive_seed(seed, "basis"))
        noise = torch.randn(2, *matrix.shape, generator=generator, dtype=torch.float64)
        left, right = torch.linalg.qr(noise).Q
    if spectrum.any():
        # No correlation matrix has singular values that sum to more than its width.
        raised = spectrum**settings.spectrum_power
        spectrum = raised * spectrum.sum() / raised.sum()
    return (left * spectrum @ right).to(matrix)
