"""Pre-training as a task for the loop: an encoder, a method, and coloring on top."""

import torch
from torch import Tensor

from dcfast.config import Config
from dcfast.engine.task import Task, Tensors
from dcfast.methods.barlow import Barlow
from dcfast.methods.coloring import Coloring
from dcfast.models.spec import EncoderSpec
from dcfast.runtime.world import World
from dcfast_kernels import ColoringTarget


def view_count(config: Config) -> int:
    coloring = config.coloring.view_count if config.coloring.weight else 0
    return max(config.method.view_count, coloring)


class PretrainTask(Task):
    def __init__(self, config: Config, target: ColoringTarget | None, world: World) -> None:
        super().__init__()
        # Coloring's heads come last, so one seed starts the rest alike with and without them.
        torch.manual_seed(config.run.seed)
        self.encoder = EncoderSpec.from_config(config).build()
        self.method = Barlow(self.encoder.feature_width, config, world)
        self.coloring = None
        if target is not None:
            tap = self.encoder.find_tap(config.coloring.tap)
            self.coloring = Coloring(tap, target, config, world)

    def forward(self, *views: Tensor) -> Tensors:
        # One view at a time, so that each has BatchNorm statistics of its own.
        if self.coloring is None:
            features, outputs = tuple(self.encoder(view) for view in views), {}
        else:
            pairs = [self.encoder.forward_with_tap(view, self.coloring.tap) for view in views]
            features, tapped = zip(*pairs, strict=True)
            outputs = self.coloring(tapped)
        return {"features": features[0].detach(), **self.method(features), **outputs}

    def losses(self, outputs: Tensors) -> Tensors:
        terms = self.method.losses(outputs)
        loss = torch.stack(list(terms.values())).sum()
        if self.coloring is not None:
            terms["coloring"] = self.coloring.loss(outputs)
            loss = loss + self.coloring.weight * terms["coloring"]
        return {"loss": loss, **terms}
