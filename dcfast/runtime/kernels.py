"""Finding out, before a run starts, whether the chosen loss kernels can run here."""

import torch

from dcfast.errors import UserError
from dcfast_kernels import Backend, whitening_loss


def require_kernels(backend: Backend, device: torch.device) -> None:
    try:
        whitening_loss(torch.eye(2, device=device), backend=backend)
    except (RuntimeError, ImportError) as error:
        raise UserError(f"engine.kernels is '{backend}', which cannot run: {error}") from error
