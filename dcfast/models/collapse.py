"""Signs that an encoder gives every image nearly the same features. They need no labels."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

# More rows add little to these estimates, and the spectrum's cost grows with their cube.
MOST_ROWS = 512
# A column is dead when it varies by less than this share of the features' typical size.
DEAD_VARIATION = 1e-4

LEAST_SPREAD = 0.01
LEAST_RANK = 2.0
MOST_DEAD_SHARE = 0.5
# Fewer rows or columns than this have a low rank whatever the encoder does.
FEWEST_TO_JUDGE = 8


def collapse_signs(features: Tensor) -> dict[str, float]:
    rows = features[:: -(-len(features) // MOST_ROWS)].detach().cpu().double()
    alive = rows.std(0, correction=0) > DEAD_VARIATION * rows.square().mean().sqrt()
    return {
        # Rounding errors in dead columns would pass for a full spectrum.
        "effective_rank": effective_rank((rows - rows.mean(0))[:, alive]),
        "dead_columns": int((~alive).sum()),
        "spread": float(F.normalize(rows).var(0, correction=0).sum().sqrt()),
    }


def collapse_warning(signs: Mapping[str, float], shape: torch.Size) -> str | None:
    """What to tell the user, if features of this shape with these signs have collapsed."""
    collapsed = (
        signs["spread"] < LEAST_SPREAD
        or signs["effective_rank"] < LEAST_RANK
        or signs["dead_columns"] > MOST_DEAD_SHARE * shape[1]
    )
    if not collapsed or min(shape) < FEWEST_TO_JUDGE:
        return None
    return (
        f"The features have collapsed: effective rank {signs['effective_rank']:.1f}, "
        f"{signs['dead_columns']} of {shape[1]} columns dead, spread {signs['spread']:.2g}. "
        "Look for too high a learning rate, or for images that are all alike."
    )


def effective_rank(matrix: Tensor) -> float:
    """exp of the entropy of the normalised singular values (Roy and Vetterli, 2007)."""
    wide = (matrix if len(matrix) <= matrix.shape[1] else matrix.T).double()
    # The Gram matrix's eigenvalues take a third of the time of an SVD.
    spectrum = torch.linalg.eigvalsh(wide @ wide.T).clamp(min=0).sqrt()
    if not spectrum.any():
        return 0.0
    return float(torch.special.entr(spectrum / spectrum.sum()).sum().exp())
