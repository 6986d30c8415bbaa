"""Giving a run its target: the one in its folder, one from a file, or a new one."""

from pathlib import Path

import torch

from dcfast.artifacts.run_folder import RunFolder
from dcfast.config import Config
from dcfast.errors import UserError
from dcfast.runtime.world import World
from dcfast.targets.build import build_target
from dcfast_kernels import ColoringTarget
from dcfast_loaders import Loader, Split


def load_target(path: Path) -> ColoringTarget:
    try:
        return ColoringTarget.load(path)
    except ValueError as error:
        raise UserError(f"{str(error)[0].upper()}{str(error)[1:]}.") from None


def given_target(config: Config, folder: RunFolder) -> ColoringTarget | None:
    """The target that `coloring.target` names, once it is known to fit this run."""
    path = config.coloring.target
    if path is None or not config.coloring.weight:
        return None
    target = load_target(path)
    if target.dim != config.coloring.width:
        raise UserError(
            f"The target {path} is {target.dim} wide, but coloring.width is "
            f"{config.coloring.width}. Set --coloring.width {target.dim}, or build another target."
        )
    if folder.target.exists() and not torch.equal(
        load_target(folder.target).dense(), target.dense()
    ):
        raise UserError(
            f"{folder.path} holds a different run: its target is not the one in coloring.target, "
            f"{path}. Choose another folder with --run.dir."
        )
    return target


def provide_target(
    config: Config,
    given: ColoringTarget | None,
    split: Split,
    loader: Loader,
    folder: RunFolder,
    world: World,
) -> ColoringTarget:
    """The run's target, which is in its folder by the time this returns."""
    (present,) = world.largest(int(folder.target.exists()))
    if not present:
        if given is None and folder.checkpoints.steps():
            raise UserError(
                f"{folder.target} is missing, and a new one would change the run halfway. "
                "Put it back, or name a copy with --coloring.target."
            )
        target = given or build_target(config, split, loader, folder, world)
        if world.is_main:
            target.save(folder.target)
            folder.target_checkpoints.prune(keep=0)
        world.barrier()
    # Read back, so that every rank, and a resumed run, has the very same bits.
    return load_target(folder.target)
