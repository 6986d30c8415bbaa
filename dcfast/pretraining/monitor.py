"""Watching a pre-training run: signs of collapse, which need no labels, and the online probes."""

import logging
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from dcfast.engine.plan import Plan
from dcfast.engine.reporter import Measures, StepResult
from dcfast.engine.trainer import Trainer
from dcfast.models.collapse import MOST_ROWS, collapse_signs, collapse_warning
from dcfast.pretraining.online import OnlineProbes
from dcfast.pretraining.task import PretrainTask
from dcfast.runtime.world import World

log = logging.getLogger(__name__)

LEAST_SHARPNESS = 0.02


class Monitor:
    def __init__(self, probes: OnlineProbes, plan: Plan, world: World) -> None:
        self._probes, self._plan, self._world = probes, plan, world
        # A spectrum takes as long as several steps on a GPU, so one rank finds it in a thread.
        self._thread = ThreadPoolExecutor(1, "dcfast-monitor")
        self._collapsed = False

    def close(self) -> None:
        self._thread.shutdown()

    def __call__(self, trainer: Trainer, result: StepResult) -> Measures:
        step, world = result.step, self._world
        probed = self._probes.is_due(step)
        if not (probed or self._plan.logs(step)):
            return {}
        scores = self._probes.score(trainer) if probed else {}
        # The batch's first rows, which are the same on any number of ranks.
        count = min(MOST_ROWS, self._plan.train.batch_size)
        own = trainer.outputs["features"][: len(range(world.rank, count, world.size))]
        rows = world.all_gather_batch(own.float(), count)
        assert isinstance(trainer.task, PretrainTask)
        targets = trainer.task.method.soft_targets(trainer.outputs)
        sharpness = None if targets is None else world.mean_of_rows(target_sharpness(targets))
        if not world.is_main or result.fault:
            return scores
        signs = {} if sharpness is None else {"target_sharpness": float(sharpness)}
        # A copy, since a graph writes the next step's features over these.
        return self._thread.submit(self._judge, step, rows.to("cpu", copy=True), signs, scores)

    def _judge(
        self, step: int, rows: Tensor, signs: dict[str, float], scores: Mapping[str, float]
    ) -> Mapping[str, float]:
        signs = collapse_signs(rows) | signs
        warning = collapse_warning(signs, rows.shape)
        # A transformer's targets start flat, and sharpen as the learning rate rises.
        if not warning and step > self._plan.effective_warmup_steps:
            warning = uniformity_warning(signs)
        if warning and not self._collapsed:
            log.warning("Step %d: %s", step, warning)
        self._collapsed = warning is not None
        return {**signs, **scores}


def target_sharpness(targets: Tensor) -> Tensor:
    """For each sample of (samples, views, prototypes): 0 if uniform, and 1 if one-hot."""
    return 1 - torch.special.entr(targets).sum(2).mean(1) / math.log(targets.shape[2])


def uniformity_warning(signs: Mapping[str, float]) -> str | None:
    """Uniform targets teach nothing, however varied the features still look."""
    if signs.get("target_sharpness", 1) >= LEAST_SHARPNESS:
        return None
    return (
        "The targets have collapsed: every image gets nearly the uniform distribution over the "
        f"prototypes (sharpness {signs['target_sharpness']:.2g}). Lower method.target_temperature."
    )
