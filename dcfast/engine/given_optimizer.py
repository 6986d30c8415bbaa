"""An optimiser from the user's program, of which nothing is assumed.

It may take norms or shapes, so every rank steps whole tensors. It may count on the host, so the
host decides whether a step is taken, and no CUDA graph holds it.
"""

import inspect
import logging
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from dcfast.artifacts.checkpoints import Checkpoint
from dcfast.engine.backend import Shard, StepBackend
from dcfast.engine.callables import explained
from dcfast.engine.gradients import seed_torch
from dcfast.engine.nested_state import StateCodec, Unstorable
from dcfast.engine.optimizers import encoder_parameters, parameter_groups
from dcfast.engine.plan import Plan, peak_learning_rate
from dcfast.engine.task import Tensors
from dcfast.errors import UserError
from dcfast.runtime.world import World

log = logging.getLogger(__name__)

PREFIX = "optimizer/"


class GivenOptimizer:
    def __init__(self, network: nn.Module, decayed: set[str], plan: Plan, world: World) -> None:
        self._plan, self._world = plan, world
        self._codec = StateCodec(dict(network.named_parameters()), world.device, PREFIX)
        self.rate = torch.zeros((), device=world.device)  # Only LARS would read it.
        self._step, self._has_stepped = 0, False
        self.inner = _build(network, decayed, plan)
        self._name = type(self.inner).__name__
        # As under torch's schedulers, a rate that the maker chose for a group is that group's peak.
        peak, slower = peak_learning_rate(plan), encoder_parameters(network, plan.optimizer)
        self._lr_shares = [
            _own_rate(group, peak) / peak * self._encoder_scale(group, slower)
            for group in self.inner.param_groups
        ]
        decays = [group.get("weight_decay") or 0 for group in self.inner.param_groups]
        log.info(
            "%s steps whole tensors, with a peak learning rate of %g and %s.",
            self._name,
            peak * max(self._lr_shares),
            f"a weight decay of {max(decays)}"
            if "weight_decay" in self.inner.defaults
            else "no setting for weight decay",
        )

    def load(self, shards: dict[str, Shard], start: Checkpoint | None) -> None:
        if start is None:
            return
        self._step = start.step
        stored = self._codec.unpack(start.tensors)
        if "own" in stored:
            self.inner.load_state_dict(stored["own"])
        # In place, since torch's `load_state_dict` casts every tensor to its parameter's type, and
        # parts a wrapper from the groups that it shares with the optimiser inside it.
        for member, held in zip(_family(self.inner), stored["members"], strict=True):
            member.state.update(held["state"])
            vars(member).update(held["attributes"])
            for group, values in zip(member.param_groups, held["groups"], strict=True):
                group.update(values)

    def set_rate(self, lr: float) -> float:
        for group, share in zip(self.inner.param_groups, self._lr_shares, strict=True):
            group["lr"] = lr * share
        return lr * max(self._lr_shares)

    def step(self, backend: StepBackend, taken: Tensor) -> None:
        self._step += 1
        if not taken:
            for shard in backend.shards:
                shard.holder.grad = None
            return
        # One seed for all ranks, or an optimiser that adds noise would part their weights.
        seed_torch(self._world, self._plan.seed, self._step, "optimizer")
        with explained(f"{self._name} failed in its step"):
            backend.step()
        if not self._has_stepped:  # Or state that cannot be stored is found at a checkpoint.
            self._has_stepped = True
            self.state()

    def state(self) -> Tensors:
        # A class that has its own `state_dict` knows how to store the objects that we cannot.
        has_own = type(self.inner).state_dict is not Optimizer.state_dict
        members = [
            {
                "state": self._storable(member.state) if has_own else dict(member.state),
                "groups": [self._storable(group, "params") for group in member.param_groups],
                "attributes": self._storable(_attributes(member), *self._aliases(member)),
            }
            for member in _family(self.inner)
        ]
        own = {"own": self.inner.state_dict()} if has_own else {}
        try:
            return self._codec.pack({"members": members, **own})
        except Unstorable as error:
            raise UserError(
                f"{self._name} keeps a {error} in its state, which no checkpoint can hold. Keep "
                "tensors, numbers and text there, or give it a state_dict that returns only those."
            ) from None

    def _aliases(self, member: Optimizer) -> list[str]:
        """The attributes that lead to groups or state. A copy there would miss the schedule."""
        family = _family(self.inner)
        live = {id(part) for one in family for part in (one.state, *one.param_groups)}

        def is_live(value: Any) -> bool:
            return id(value) in live

        return [
            name
            for name, value in _attributes(member).items()
            if any(map(is_live, tree_leaves(value, is_live)))
        ]

    def _storable(self, entries: dict[Any, Any], *left_out: str) -> dict[Any, Any]:
        """The rest, such as functions and modules, is made anew with the optimiser."""
        return {
            key: value
            for key, value in entries.items()
            if not (isinstance(key, str) and key in left_out) and self._codec.can_pack(value)
        }

    def _encoder_scale(self, group: dict[str, Any], slower: set[Tensor]) -> float:
        kinds = {parameter in slower for parameter in group["params"]}
        if len(kinds) > 1:
            raise UserError(
                f"{self._name} has the encoder and the heads in one group, so the encoder cannot "
                "have its own rate. Keep the groups apart, or set optimizer.encoder_lr_scale to 1."
            )
        return self._plan.optimizer.encoder_lr_scale if True in kinds else 1.0


def _build(network: nn.Module, decayed: set[str], plan: Plan) -> Optimizer:
    make = plan.make_optimizer
    assert make is not None
    fixed = getattr(make, "keywords", {})  # Those of a functools.partial.
    kinds = parameter_groups(network, decayed, plan.optimizer)
    groups = [
        {"params": parameters, "weight_decay": plan.optimizer.weight_decay if decays else 0.0}
        for (_, decays), parameters in kinds.items()
    ]
    with explained("`optimizer` failed when it was called with parameter groups and lr"):
        optimizer = make(groups, lr=fixed.get("lr", peak_learning_rate(plan)))
    if not isinstance(optimizer, Optimizer):
        raise UserError(
            f"`optimizer` returned a {type(optimizer).__name__}, and no torch.optim.Optimizer."
        )
    # A group's decay would otherwise replace, in silence, one that the maker was given.
    asked = optimizer.defaults.get("weight_decay")
    if asked is not None and ("weight_decay" in fixed or asked not in _usual_decays(optimizer)):
        matrices = {network.get_parameter(name) for name in decayed}
        for group in optimizer.param_groups:
            if matrices.issuperset(group["params"]):
                group["weight_decay"] = asked
    return optimizer


def _own_rate(group: dict[str, Any], otherwise: float) -> float:
    return otherwise if group.get("lr") is None else float(group["lr"])


def _usual_decays(optimizer: Optimizer) -> list[Any]:
    """The weight decays that it may have where none was asked for."""
    usual: list[Any] = []
    for member in _family(optimizer):
        for kind in type(member).__mro__:
            with suppress(KeyError, ValueError):
                usual.append(inspect.signature(kind).parameters["weight_decay"].default)
    return usual or [0]


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    """What its class keeps beside torch's own, such as a count of steps."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in ("state", "param_groups", "defaults") and not name.startswith("_optimizer_")
    }


def _family(optimizer: Optimizer) -> list[Optimizer]:
    """An optimiser, and those that it wraps."""
    family = [optimizer]
    for member in family:
        for value in tree_leaves(_attributes(member)):
            if isinstance(value, Optimizer) and value not in family:
                family.append(value)
    return family
