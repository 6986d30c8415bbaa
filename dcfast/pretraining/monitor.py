"""The watcher of a pre-training run: signs of collapse, online probes and TensorBoard."""

import logging

from torch import Tensor

from dcfast.config import Config
from dcfast.engine.learner import Learner
from dcfast.engine.plan import Plan
from dcfast.engine.step_result import StepResult
from dcfast.pretraining.collapse import MOST_ROWS, collapse_signs, collapse_warning
from dcfast.pretraining.curves import Curves
from dcfast.pretraining.online import OnlineProbes
from dcfast.runtime.world import World
from dcfast_loaders import Dataset

log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, config: Config, data: Dataset, plan: Plan, world: World) -> None:
        self._plan, self._world = plan, world
        self._probes = OnlineProbes(config, data, plan.total_steps, world)
        self._curves = Curves(config.run.dir / "tensorboard")
        self._collapsed = False

    def __call__(self, learner: Learner, result: StepResult) -> dict[str, float]:
        step = result.step
        probes = self._probes.is_due(step)
        if not (probes or self._plan.logs(step)):
            return {}
        measures = {} if result.fault else self._signs(learner.outputs["features"], step)
        if probes:
            measures |= self._probes.score(learner)
        if self._world.is_main:
            self._curves.add(step, {"lr": result.rate, **result.terms, **measures})
        return measures

    def _signs(self, features: Tensor, step: int) -> dict[str, float]:
        """Of the batch's first rows, which are the same on any number of ranks."""
        world = self._world
        rows = world.gather_rows(features[: len(range(world.rank, MOST_ROWS, world.size))].float())
        signs = collapse_signs(rows)
        warning = collapse_warning(signs, rows.shape)
        if warning and not self._collapsed:
            log.warning("Step %d: %s", step, warning)
        self._collapsed = warning is not None
        return signs
