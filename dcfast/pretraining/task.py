"""Pre-training as a task for the loop: an encoder, a method, and coloring on top."""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from dcfast.config.parts import Networks
from dcfast.engine.batchnorm import batch_norms, each_view
from dcfast.engine.task import Task, Tensors, Update
from dcfast.methods import METHODS
from dcfast.methods.checks import checked_outputs, checked_terms
from dcfast.methods.coloring import Coloring
from dcfast.methods.method import RunContext
from dcfast.models.backbone import Tap, freeze_stages
from dcfast.runtime.world import World
from dcfast_kernels import ColoringTarget
from dcfast_loaders import Batch, to_device


class PretrainTask(Task):
    def __init__(
        self,
        networks: Networks,
        target: ColoringTarget | None,
        world: World,
        *,
        weights: Tensors | None = None,
        teacher_features: Callable[[], Tensor] = RunContext.teacher_features,
    ) -> None:
        super().__init__()
        # Coloring's heads come last, so one seed starts the rest alike with and without them.
        torch.manual_seed(networks.seed)
        spec = networks.spec
        self.encoder = spec.build(weights)
        run = RunContext(networks.train, networks.kernels, world, teacher_features)
        self.method = METHODS[networks.method.name](self.encoder, networks.method, run)
        self._rows = {name: rows.to(world.device) for name, rows in self.method.rows.items()}
        self._frozen_batchnorm = networks.train.frozen_batchnorm
        twinned = networks.has_twin_encoders
        self.second_encoder = spec.build(weights) if twinned else None
        self._encoders = [self.encoder, *([self.second_encoder] if self.second_encoder else [])]
        for encoder in self._encoders if networks.train.frozen_stages else ():
            with torch.enable_grad():
                freeze_stages(
                    encoder, networks.train.frozen_stages, torch.zeros(1, *spec.image_shape)
                )
        # One count for every pass, since a recomputed block could not tell which pass it is in.
        counts = networks.view_count, networks.method.full_views, networks.method.small_views
        self._stacked_views = 1 if twinned else math.gcd(*counts)
        self.coloring, self._taps = None, []
        if target is not None:
            layer = self.encoder.find_tap(networks.coloring.tap)
            self.coloring = Coloring(
                layer.channels, target, networks.coloring, networks.method, run
            )
            self._taps = [Tap(encoder, layer) for encoder in self._encoders]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for encoder in self._encoders if self._frozen_batchnorm else ():
            for norm in batch_norms(encoder):
                norm.eval()
        return self

    def stacked_views(self) -> dict[nn.Module, int]:
        return dict.fromkeys([self.encoder, self.method], self._stacked_views)

    def inputs(self, batch: Batch, step: int) -> list[Tensor]:
        tables = self._rows.values()
        rows = [table.index_select(0, to_device(batch.indices, table.device)) for table in tables]
        return [*batch.views, *(own.float() if own.is_floating_point() else own for own in rows)]

    def forward(self, *inputs: Tensor) -> Tensors:
        view_count = len(inputs) - len(self._rows)
        views, given = inputs[:view_count], dict(zip(self._rows, inputs[view_count:], strict=True))
        features: list[Tensor] = []
        tapped: list[Tensor] = []
        count = getattr(self.encoder, "stacked_views", 1)
        for first in range(0, len(views), count):
            side = first % len(self._encoders)
            features += each_view(self._encoders[side], views[first : first + count])
            if self.coloring is not None:
                tapped += self._taps[side].take().chunk(count)
        own = checked_outputs(self.method, self.method(features, views), len(views[0]))
        outputs = {"features": features[0].detach(), **given, **own}
        return outputs if self.coloring is None else outputs | self.coloring(tapped)

    def losses(self, outputs: Tensors) -> Tensors:
        terms = checked_terms(self.method, self.method.losses(outputs))
        loss = torch.stack(list(terms.values())).sum()
        if self.coloring is not None:
            terms["coloring"] = self.coloring.loss(outputs)
            loss = loss + self.coloring.weight * terms["coloring"]
        return {"loss": loss, **terms}

    def begin_step(self, progress: float) -> None:
        self.method.begin_step(progress)
        if self.coloring is not None:
            self.coloring.begin_step(progress)

    def end_step(self, update: Update) -> None:
        self.method.end_step(update)
