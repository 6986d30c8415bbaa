"""The user's own augmentation, which follows the built-in one."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dcfast.engine.callables import explained
from dcfast.engine.gradients import seed_torch
from dcfast.engine.plan import Plan
from dcfast.engine.profile import region
from dcfast.errors import UserError
from dcfast.runtime.world import World


def transformed(batch: Any, plan: Plan, step: int, world: World) -> Any:
    """`batch` with the plan's transform applied to each view. It runs outside any CUDA graph."""
    if plan.transform is None:
        return batch
    seed_torch(world, plan.seed, step, "transform", world.rank)
    views = []
    with region("data"), torch.no_grad():
        for view in batch.views:
            shape = view.shape  # Before a transform that works in place can change it.
            with explained(f"`transform` failed on a batch of shape {tuple(shape)}"):
                made = plan.transform(view)
            _check(made, shape)
            # The copy has the type and the layout that the networks were tuned for.
            views.append(torch.empty_like(view).copy_(made))
    return replace(batch, views=views)


def _check(made: Any, shape: torch.Size) -> None:
    if not isinstance(made, Tensor):
        found = f"a {type(made).__name__}"
    elif made.shape != shape or not made.is_floating_point():
        found = f"a {made.dtype} tensor of shape {tuple(made.shape)}"
    else:
        return
    raise UserError(
        f"`transform` returned {found}. It must return a floating-point tensor of the shape that "
        f"it was given, {tuple(shape)}."
    )
