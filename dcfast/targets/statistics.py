"""What a target looks like, and whether it carries any signal."""

import logging
from typing import Any

import torch

from dcfast.models.collapse import effective_rank
from dcfast_kernels import ColoringTarget

log = logging.getLogger(__name__)

# Unrelated latents over n images give ‖E‖² of d²/n on average. Where the latents have few true
# dimensions that figure scatters widely, and it passes five times its mean in 3% of draws at most.
NOISE_MARGIN = 5.0
# With no image count to go by, only a matrix that is as good as zero is called empty.
ASSUMED_IMAGES = 10**7
# Targets that owe nothing to the images.
FIXED_KINDS = ("identity", "power_law")


def describe(target: ColoringTarget, images: int | None, *, auto: bool) -> dict[str, Any]:
    matrix = target.dense()
    u, v, _ = target.operands
    # The factors' triangles multiply to a small matrix with the same singular values.
    core = matrix if v is None else torch.linalg.qr(u).R @ torch.linalg.qr(v).R.T
    energy = matrix.double().square().sum()
    # An auto-correlation's diagonal is 1 whatever the data.
    informative = energy - matrix.diagonal().double().square().sum() if auto else energy
    noise = matrix.numel() / (images or ASSUMED_IMAGES)
    return {
        "norm": float(energy.sqrt()),
        "mean_diagonal": float(matrix.diagonal().mean()),
        "effective_rank": effective_rank(core),
        "noise_norm": noise**0.5,
        "has_signal": bool(informative > NOISE_MARGIN * noise),
    }


def statistics_of(target: ColoringTarget) -> dict[str, Any]:
    """Those recorded when dcfast built the target, or else new ones."""
    if target.provenance.get("kind") == "target":
        return target.provenance["statistics"]
    return describe(target, None, auto=False)


def settings_of(target: ColoringTarget) -> dict[str, Any]:
    """The settings that made the target, or none if dcfast did not build it."""
    return target.provenance["settings"] if target.provenance.get("kind") == "target" else {}


def is_control(target: ColoringTarget) -> bool:
    settings = settings_of(target)
    return settings.get("target.kind") in FIXED_KINDS or settings.get("target.basis") == "random"


def report(target: ColoringTarget) -> dict[str, Any]:
    statistics = statistics_of(target)
    log.info(
        "Target E: %d×%d, norm %.4g, mean diagonal %.3f, effective rank %.1f.",
        target.dim,
        target.dim,
        *(statistics[name] for name in ("norm", "mean_diagonal", "effective_rank")),
    )
    if target.rank is None:
        log.info("It is stored whole.")
    else:
        lost = 100 * target.truncation_error
        log.info(
            "It is stored as factors of rank %d, losing %.2g%% of its norm.", target.rank, lost
        )
    withheld = target.provenance.get("withheld", False)
    if withheld:
        log.warning(
            "The target carries no signal: chance alone gives a norm near %.3g. So this run trains "
            "without coloring, whose loss is only logged. More images, milder views or more "
            "target.epochs may find some, and --target.require_signal never colors regardless.",
            statistics["noise_norm"],
        )
    elif not statistics["has_signal"] and not is_control(target):
        log.warning(
            "The target carries no signal: chance alone gives a norm near %.3g. It is used as you "
            "asked, but coloring towards it only pushes the views apart. More images, milder views "
            "or more target.epochs may find some.",
            statistics["noise_norm"],
        )
    return {**statistics, "withheld": withheld}
