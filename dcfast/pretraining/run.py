"""One run, from its settings to its encoder."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from dcfast.artifacts.atomic import write_json
from dcfast.artifacts.claim import claim, exclusive
from dcfast.artifacts.encoder_file import save_encoder
from dcfast.artifacts.metrics import seconds_spent
from dcfast.artifacts.run_folder import RunFolder, read_json
from dcfast.config import Config
from dcfast.data import GrowingViews, open_data, training_loader
from dcfast.engine.loop import train
from dcfast.engine.plan import Plan
from dcfast.engine.speed import check_speed
from dcfast.errors import UserError
from dcfast.models.fit import check_encoder
from dcfast.models.spec import EncoderSpec
from dcfast.pretraining.monitor import Monitor
from dcfast.pretraining.scores import RunScores
from dcfast.pretraining.task import PretrainTask
from dcfast.runtime.kernels import require_kernels
from dcfast.runtime.world import World
from dcfast.targets.stage import given_target, provide_target
from dcfast.targets.statistics import report
from dcfast_kernels import ColoringTarget
from dcfast_loaders import Dataset, Loader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A run whose settings, data and folder have passed every check."""

    config: Config
    world: World
    folder: RunFolder
    spec: EncoderSpec
    data: Dataset
    loader: Loader
    given_target: ColoringTarget | None

    def target(self) -> ColoringTarget:
        return provide_target(
            self.config, self.given_target, self.data.train, self.loader, self.folder, self.world
        )

    def plan(self) -> Plan:
        config, steps = self.config, self.loader.steps_per_epoch
        return Plan(
            name="pretrain",
            total_steps=config.train.epochs * steps,
            warmup_steps=round(config.train.warmup_epochs * steps),
            train=config.train,
            optimizer=config.optimizer,
            checkpoints=self.folder.checkpoints,
            metrics=self.folder.metrics,
            saving=config.checkpoint,
            seed=config.run.seed,
            log_every=config.run.log_every,
            engine=config.engine,
            stop_after_steps=config.run.stop_after_steps,
            static_shapes=True,
            trace=self.folder.trace if config.run.profile else None,
        )


@contextmanager
def open_run(config: Config, world: World) -> Iterator[Run]:
    """Make every check that can fail before anything is written, and then take the run folder."""
    folder, spec = RunFolder(config.run.dir), EncoderSpec.from_config(config)
    check_speed(config.train, config.engine, world)
    require_kernels(config.engine.kernels, world.device)
    check_encoder(config)
    given = given_target(config, folder)
    data = open_data(config)
    with ExitStack() as stack:
        loader = stack.enter_context(
            training_loader(config, data.train, world, views=config.view_count)
        )
        if world.is_main:
            stack.enter_context(exclusive(folder.path))
            claim(folder, config, data.train.fingerprint)
        world.barrier()
        log.info("%d training images from %s.", len(data.train), config.data.root)
        yield Run(config, world, folder, spec, data, loader, given)


def make_target(config: Config, world: World) -> None:
    """Run the target stage alone."""
    if not config.coloring.weight:
        raise UserError("coloring.weight is 0, so this run has no use for a target.")
    with open_run(config, world) as run:
        report(run.target())
        log.info("The target is %s.", run.folder.target)


def pretrain(config: Config, world: World) -> dict[str, Any]:
    """Start the run or resume it, and return its summary."""
    with open_run(config, world) as run:
        if run.folder.is_finished():
            log.info("%s has already finished, and is left as it is.", run.folder.path)
            return read_json(run.folder.summary)
        target = run.target() if config.coloring.weight else None
        statistics = report(target) if target and world.is_main else None
        task = PretrainTask(config, target, world)
        scores = RunScores(config, run.spec, run.data, run.folder, world)
        before = scores.before_training(task.encoder)

        plan = run.plan()
        monitor = Monitor(config, run.data, plan, world)
        with (
            GrowingViews(config, run.loader, world) as batches,
            train(task, batches, plan, world, [monitor]) as learner,
        ):
            weights = learner.weights("encoder.")
        if world.is_main:
            save_encoder(
                run.folder.encoder,
                weights,
                run.spec,
                step=learner.step,
                total_steps=plan.total_steps,
            )
        summary = {
            "finished": learner.step == plan.total_steps,
            "step": learner.step,
            "total_steps": plan.total_steps,
            **scores.after_training(run.spec.restore(weights)),
            **before,
            "world_size": learner.backend.world_size,
            "zero_stage": learner.backend.zero_stage,
            "target": statistics,
            "seconds": _report_time(run.folder),
        }
        if world.is_main:
            write_json(run.folder.summary, summary)
        state = "Finished" if summary["finished"] else f"Stopped after step {learner.step}"
        log.info("%s. The encoder is %s.", state, run.folder.encoder)
        return summary


def _report_time(folder: RunFolder) -> dict[str, float]:
    target, pretrain = seconds_spent(folder.target_metrics), seconds_spent(folder.metrics)
    if target:
        share = 100 * target / (target + pretrain)
        log.info("The target stage took %.0f s, which is %.1f%% of the training.", target, share)
    return {"target": target, "pretrain": pretrain}
