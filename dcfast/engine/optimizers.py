"""SGD and AdamW from torch, and LARS and Muon as changes to the gradients that SGD then follows.

ZeRO hands an optimiser flat slices that span many tensors, so one that takes norms itself is
silently wrong there. These two are elementwise, and the rest is done outside them.
"""

import re
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import Tensor, nn

from dcfast.artifacts.checkpoints import Checkpoint
from dcfast.engine.backend import Shard, StepBackend
from dcfast.engine.muon import Muon, SgdAndAdamW
from dcfast.engine.settings import OptimizerSettings
from dcfast.engine.task import Tensors
from dcfast.runtime.world import World

SLOTS = {
    "lars": ("momentum_buffer",),
    "sgd": ("momentum_buffer",),
    "adamw": ("exp_avg", "exp_avg_sq"),
    "muon": ("momentum_buffer",),
}
IN_ENCODER = re.compile(r"(\w*|detector\.backbone\.)encoder\.")
LARS_EPSILON = 1e-8
# A GPU takes less time over this many values than the host does to launch the work.
SMALL_TENSOR = 1 << 19


def decayed_names(network: nn.Module, settings: OptimizerSettings) -> set[str]:
    """The parameters that get weight decay and LARS's own rate: no bias, norm or embedding."""
    exempt = [
        f"{path}.{pattern}".removeprefix(".")
        for path, module in network.named_modules()
        if hasattr(module, "no_weight_decay") and not settings.decay_embeddings
        for pattern in module.no_weight_decay()
    ]
    return {
        name
        for name, parameter in network.named_parameters()
        if parameter.ndim > 1 and not any(fnmatchcase(name, pattern) for pattern in exempt)
    }


def encoder_parameters(network: nn.Module, settings: OptimizerSettings) -> set[Tensor]:
    """The encoder's parameters, where they are not stepped as the heads' are."""
    are_apart = settings.encoder_lr_scale != 1 or settings.name == "muon"
    return {
        parameter
        for name, parameter in network.named_parameters()
        if are_apart and IN_ENCODER.match(name)
    }


def parameter_groups(
    network: nn.Module, decayed: set[str], settings: OptimizerSettings
) -> dict[tuple[bool, bool], list[Tensor]]:
    """The trained parameters, by whether they have the encoder's rate and whether they decay."""
    slower = encoder_parameters(network, settings)
    groups: dict[tuple[bool, bool], list[Tensor]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            groups.setdefault((parameter in slower, name in decayed), []).append(parameter)
    return groups


class FusedOptimizer:
    """It reads its rates, and whether to step at all, on the device, and so never waits."""

    def __init__(
        self, network: nn.Module, decayed: set[str], settings: OptimizerSettings, world: World
    ) -> None:
        self._settings, self._world = settings, world
        self._shards: dict[str, Shard] = {}
        self._rates = torch.zeros(2, device=world.device)  # The heads', and the encoder's.
        self._lr_scales = self._rates.new_tensor([1, settings.encoder_lr_scale])
        # Heads are left to AdamW. They scored no better under Muon, and wide ones cost it dear.
        encoder = encoder_parameters(network, settings) if settings.name == "muon" else set()
        self._by_muon = {name for name in decayed if network.get_parameter(name) in encoder}
        self._muon: Muon | None = None
        # LARS decays the gradients itself, so it needs one group, and ZeRO one gather of weights.
        if settings.name == "lars" or not (settings.weight_decay or self._by_muon):
            decayed = set()
        kinds = parameter_groups(network, decayed, settings)
        groups = [
            {
                "params": parameters,
                "lr": self._rates[int(is_slower)],
                "weight_decay": settings.weight_decay if decays else 0.0,
                "by_muon": decays and is_slower and bool(self._by_muon),
            }
            for (is_slower, decays), parameters in kinds.items()
        ]
        betas = settings.betas or (settings.momentum, 0.999)
        self.inner: torch.optim.Optimizer
        if settings.name == "muon":
            self.inner = SgdAndAdamW(groups, betas)
        elif settings.name == "adamw":
            self.inner = torch.optim.AdamW(groups, betas=betas, fused=True)
        else:
            self.inner = torch.optim.SGD(groups, momentum=settings.momentum, fused=True)

    @property
    def rate(self) -> Tensor:
        """The heads' learning rate in this step."""
        return self._rates[0]

    def load(self, shards: dict[str, Shard], start: Checkpoint | None) -> None:
        """torch would make this state at the first step, which is too late to load it."""
        self._shards = shards
        for name, shard in shards.items():
            state = self.inner.state[shard.holder]
            state["step"] = self._rates.new_tensor(start.updates if start else 0)
            for slot in self._slots(name):
                held = self._held(shard, slot)
                if start:
                    held.copy_(shard.share_of(start.tensors[f"{slot}/{name}"]))
        momenta = [
            (shard, self._held(shard, "momentum_buffer"))
            for name, shard in shards.items()
            if name in self._by_muon
        ]
        self._muon = Muon(momenta, self._settings, self._world) if momenta else None

    def _held(self, shard: Shard, slot: str) -> Tensor:
        """This rank's part of a parameter's state. Where it has none, the holder is another's."""
        state, own = self.inner.state[shard.holder], shard.within(shard.holder)
        if not own.numel() and self._by_muon:
            return own
        if slot not in state:
            state[slot] = torch.zeros_like(shard.holder)
        return shard.within(state[slot])

    def _slots(self, name: str) -> tuple[str, ...]:
        is_left_to_adamw = self._settings.name == "muon" and name not in self._by_muon
        return SLOTS["adamw" if is_left_to_adamw else self._settings.name]

    def set_rate(self, lr: float) -> float:
        """Return the rate to log."""
        torch.mul(self._lr_scales, lr, out=self._rates)
        return lr

    def step(self, backend: StepBackend, taken: Tensor) -> None:
        if self._muon:
            self._muon.apply(taken)
        # torch's fused optimisers read this on the device, as they do for a gradient scaler.
        self.inner.found_inf = (~taken).float()  # type: ignore[attr-defined]
        backend.step()

    def state(self) -> Tensors:
        """A CPU copy, of whole tensors. Every rank must call it."""
        tensors = {}
        for name, shard in self._shards.items():
            for slot in self._slots(name):
                part = self._held(shard, slot)
                tensors[f"{slot}/{name}"] = shard.assemble(part, self._world).to("cpu", copy=True)
        return tensors


class Lars:
    """Turns gradients into LARS's steps, in place. `weights` may be slices of tensors."""

    def __init__(self, weights: list[Tensor], settings: OptimizerSettings) -> None:
        self._weights, self._settings = weights, settings
        # torch multiplies a list of tensors by as many numbers on the device with a launch for
        # each. So the small tensors' numbers are spread to their shapes, which takes two for all.
        self._small = [n for n, weight in enumerate(weights) if weight.numel() <= SMALL_TENSOR]
        self._large = [n for n, weight in enumerate(weights) if weight.numel() > SMALL_TENSOR]
        sizes = [weights[n].numel() for n in self._small]
        owners = torch.from_numpy(np.repeat(self._small, sizes).astype(np.int32))
        self._owners = owners.to(weights[0].device)
        self._spread = weights[0].new_empty(len(owners))
        self._factors = [
            part.as_strided(weights[n].shape, weights[n].stride())
            for n, part in zip(self._small, self._spread.split(sizes), strict=True)
        ]

    def apply(
        self, gradients: list[Tensor], weight_norm: Tensor, gradient_norm: Tensor, lr: Tensor
    ) -> None:
        """The norms are those of the whole tensors."""
        settings = self._settings
        trust = weight_norm / (gradient_norm + settings.weight_decay * weight_norm + LARS_EPSILON)
        trust *= settings.eta
        if settings.clip:
            trust = (trust / lr).clamp(max=1)
        trust = trust.where((weight_norm > 0) & (gradient_norm > 0), 1.0)
        torch._foreach_add_(gradients, self._weights, alpha=settings.weight_decay)
        if self._small:
            torch.index_select(trust, 0, self._owners, out=self._spread)
            torch._foreach_mul_([gradients[n] for n in self._small], self._factors)
        for n in self._large:
            gradients[n] *= trust[n]
