"""Giving a run its target: the one in its folder, one from a file, or a new one."""

from collections.abc import Sequence
from pathlib import Path

import torch

from dcfast.config.parts import TargetStage
from dcfast.config.schema import MIN_TARGET_STEPS
from dcfast.engine.loggers import Logger
from dcfast.errors import UserError
from dcfast.runs.folder import RunFolder, load_target
from dcfast.runtime.world import World
from dcfast.targets.build import build_target, vae_epochs
from dcfast.targets.statistics import FIXED_KINDS, is_control, settings_of, statistics_of
from dcfast_kernels import ColoringTarget
from dcfast_loaders import Loader, Split


def given_target(stage: TargetStage, folder: RunFolder) -> ColoringTarget | None:
    """The target that `coloring.target` names, once it is known to fit this run."""
    path = stage.coloring.target
    if path is None or not stage.coloring.weight:
        return None
    target = load_target(path)
    _check_fit(target, path, stage)
    if folder.target.exists() and not torch.equal(
        load_target(folder.target).dense(), target.dense()
    ):
        raise UserError(
            f"{folder.path} holds a different run: its target is not the one in coloring.target, "
            f"{path}. Choose another folder with --run.dir."
        )
    return target


def provide_target(
    stage: TargetStage,
    given: ColoringTarget | None,
    split: Split,
    loader: Loader,
    folder: RunFolder,
    world: World,
    loggers: Sequence[Logger],
) -> ColoringTarget:
    """The run's target, which is in its folder by the time this returns."""
    (present,) = world.all_reduce_max(int(folder.target.exists()))
    if not present:
        target = given or build_target(stage, split, loader, folder, world, loggers)
        if not folder.checkpoints.steps():  # A copy that is put back keeps its run's verdict.
            target.provenance["withheld"] = _is_withheld(target, stage, loader, bool(given))
        if world.is_main:
            target.save(folder.target)
            folder.target_checkpoints.prune(keep=0)
        world.barrier()
    # Read back, so that every rank, and a resumed run, has the very same bits.
    target = load_target(folder.target)
    _check_fit(target, folder.target, stage)
    return target


def _check_fit(target: ColoringTarget, path: Path, stage: TargetStage) -> None:
    if target.dim != stage.coloring.width:
        raise UserError(
            f"The target {path} is {target.dim} wide, but coloring.width is "
            f"{stage.coloring.width}. Set --coloring.width {target.dim}, or build another target."
        )
    settings, wanted = settings_of(target), stage.coloring.correlation
    built = settings.get("coloring.correlation", wanted)
    if built != wanted and settings.get("target.kind") not in FIXED_KINDS:
        raise UserError(
            f"The target {path} holds {built}-correlations, but coloring.correlation is {wanted}, "
            f"so C would be another kind of matrix. Set --coloring.correlation {built}, "
            "or build another target."
        )


def _is_withheld(
    target: ColoringTarget, stage: TargetStage, loader: Loader, is_given: bool
) -> bool:
    """Whether the run goes without coloring. This is stored, so that resuming cannot change it."""
    rule = stage.target.require_signal
    if rule == "never" or is_control(target) or statistics_of(target)["has_signal"]:
        return False
    is_cut_short = vae_epochs(stage, loader) * loader.steps_per_epoch < MIN_TARGET_STEPS
    return rule == "always" or not (is_given or is_cut_short)
