"""How many directions a matrix really uses."""

import torch
from torch import Tensor


def effective_rank(matrix: Tensor) -> float:
    """exp of the entropy of the normalised singular values (Roy and Vetterli, 2007)."""
    wide = (matrix if len(matrix) <= matrix.shape[1] else matrix.T).double()
    # The Gram matrix's eigenvalues take a third of the time of an SVD.
    spectrum = torch.linalg.eigvalsh(wide @ wide.T).clamp(min=0).sqrt()
    if not spectrum.any():
        return 0.0
    return float(torch.special.entr(spectrum / spectrum.sum()).sum().exp())
