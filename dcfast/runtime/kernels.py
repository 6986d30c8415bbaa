"""Finding out, before a run starts, whether the chosen kernels can run here."""

import torch

from dcfast.errors import UserError
from dcfast_kernels import Backend, whitening_loss


def require_kernels(backend: Backend, device: torch.device) -> None:
    try:
        whitening_loss(torch.eye(2, device=device), backend=backend)
    except Exception as error:  # A compiler, a linker and a driver each fail in their own way.
        raise UserError(
            f"engine.kernels is '{backend}', which cannot run: {str(error).rstrip('.')}. "
            "--engine.kernels torch needs nothing more."
        ) from error
