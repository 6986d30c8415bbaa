"""One run, from its settings to its encoder."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from dcfast.artifacts.files import write_json
from dcfast.artifacts.metrics import seconds_spent
from dcfast.config import Config
from dcfast.config.keys import bound_settings
from dcfast.config.loading import read_json
from dcfast.data import list_data
from dcfast.engine.loggers import Logger, check_loggers, open_loggers
from dcfast.engine.loop import train
from dcfast.engine.plan import Plan
from dcfast.engine.speed import check_speed
from dcfast.engine.task import Tensors
from dcfast.engine.trainer import under
from dcfast.errors import UserError
from dcfast.loading import GrowingViews, log_precision_for_depth, training_loader
from dcfast.models.spec import EncoderSpec
from dcfast.pixels import log_format
from dcfast.pretraining.comparison import log_comparison
from dcfast.pretraining.defaults import log_expected_time
from dcfast.pretraining.fit import check_encoder
from dcfast.pretraining.memory import check_memory
from dcfast.pretraining.monitor import Monitor
from dcfast.pretraining.resuming import (
    RunInputs,
    bind_folder,
    bind_target,
    resolve_format,
    resolve_settings,
)
from dcfast.pretraining.scores import RunScores
from dcfast.pretraining.task import PretrainTask
from dcfast.pretraining.teacher import open_teacher, teacher_features
from dcfast.runs.encoder_file import StoredEncoder, save_encoder
from dcfast.runs.folder import RunFolder, lock_folder
from dcfast.runtime.launch import require_kernels
from dcfast.runtime.world import World
from dcfast.targets.stage import given_target, provide_target
from dcfast.targets.statistics import report
from dcfast_kernels import ColoringTarget
from dcfast_loaders import Dataset, Loader, check_overlap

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
    initial_weights: Tensors | None
    teacher: StoredEncoder | None
    loggers: Sequence[Logger]

    def target(self) -> ColoringTarget:
        target = provide_target(
            self.config,
            self.given_target,
            self.data.train,
            self.loader,
            self.folder,
            self.world,
            self.loggers,
        )
        if self.world.is_main:
            bind_target(self.folder, target)
        self.world.barrier()
        return target

    def task(self, target: ColoringTarget | None) -> PretrainTask:
        if self.initial_weights:
            source, backbone = self.config.model.weights, self.spec.backbone
            log.info("The encoder starts from the '%s' in %s.", backbone, source)
        features = teacher_features(self.config, self.teacher, self.data.train, self.world)
        return PretrainTask(self.config, target, self.world, self.initial_weights, features)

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
            loggers=self.loggers,
            trace=self.folder.trace if config.run.profile else None,
        )


@contextmanager
def open_run(
    config: Config,
    world: World,
    *,
    flagged: Collection[str] = (),
    pretrains: bool = True,
    data: Dataset | None = None,
    loggers: Sequence[Logger] = (),
) -> Iterator[Run]:
    """Make every check that can fail before anything is written, and then take the run folder."""
    config, weights = resolve_settings(config, flagged)
    check_speed(config.train, config.engine, world)
    require_kernels(config.engine.kernels, world.device)
    check_loggers(config.run.loggers)
    folder = RunFolder(config.run.dir)
    data = list_data(config, data, began_in_format=folder.began_in_format())
    config = resolve_format(config, weights, data)
    log_format(config.pixel_format)
    log_precision_for_depth(config)
    spec = config.encoder_spec
    log.info("For the scores and for use, each image is %s.", spec.fit_in_words)
    data = data.with_format(spec.format)
    start = weights.tensors_for(config) if weights else None
    check_encoder(config)
    given = given_target(config, folder)
    if not folder.is_finished():
        builds = bool(config.coloring.weight) and given is None and not folder.target.exists()
        check_memory(config, world, builds_target=builds, pretrains=pretrains)
    check_overlap(data)
    teacher = open_teacher(config, data.train) if pretrains else None
    with ExitStack() as stack:
        loader = stack.enter_context(
            training_loader(config, data.train, world, views=config.view_count)
        )
        world.barrier()  # Every rank has read the folder before one changes it.
        if world.is_main:
            stack.enter_context(lock_folder(folder.path))
            inputs = RunInputs(config, data, weights.digest if weights else None)
            bind_folder(inputs, weights, given)
            if not folder.is_finished():
                named = open_loggers(config.run.loggers, folder.path, bound_settings(config))
                loggers = [*stack.enter_context(named), *loggers]
        world.barrier()
        yield Run(config, world, folder, spec, data, loader, given, start, teacher, loggers)


def make_target(config: Config, world: World, flagged: Collection[str] = ()) -> None:
    """Run the target stage alone."""
    if not config.coloring.weight:
        raise UserError("coloring.weight is 0, so this run has no use for a target.")
    with open_run(config, world, flagged=flagged, pretrains=False) as run:
        report(run.target())
        log.info("The target is %s.", run.folder.target)


def pretrain(
    config: Config,
    world: World,
    flagged: Collection[str] = (),
    *,
    data: Dataset | None = None,
    loggers: Sequence[Logger] = (),
) -> dict[str, Any]:
    """Start the run or resume it, and return its summary."""
    with open_run(config, world, flagged=flagged, data=data, loggers=loggers) as run:
        config = run.config
        if run.folder.is_finished():
            if run.folder.encoder.exists():
                log.info("%s has already finished, and is left as it is.", run.folder.path)
            elif world.is_main:
                _restore_encoder(run)
            summary = read_json(run.folder.summary)
            if comparison := summary.get("comparison"):
                log_comparison(comparison, summary["knn"]["images"], summary["knn"]["scored_on"])
            return summary
        if config.model.weights and not run.folder.has_pretrained() and world.is_main:
            log_expected_time(config, run.teacher.spec if run.teacher else None, run.data, world)
        target = run.target() if config.coloring.weight else None
        statistics = report(target) if target and world.is_main else None
        task = run.task(target)
        if coloring_weight := task.coloring.peak_weight if task.coloring else 0.0:
            log.info("The coloring loss has the weight λ = %g.", coloring_weight)
        scores = RunScores(config, run.spec, run.data, run.folder, world)
        before = scores.before_training(task.encoder, run.loader)

        plan = run.plan()
        with (
            closing(Monitor(config, run.data, plan, world)) as monitor,
            GrowingViews(config, run.loader, world) as batches,
            train(task, batches, plan, world, [monitor]) as trainer,
        ):
            weights = trainer.weights("encoder.")
        if world.is_main:
            save_encoder(
                run.folder.encoder,
                weights,
                run.spec,
                step=trainer.step,
                total_steps=plan.total_steps,
            )
        summary = {
            "finished": trainer.step == plan.total_steps,
            "step": trainer.step,
            "total_steps": plan.total_steps,
            **scores.after_training(run.spec.restore(weights), before),
            "world_size": trainer.backend.world_size,
            "zero_stage": trainer.backend.zero_stage,
            "target": statistics,
            "coloring_weight": coloring_weight,
            "seconds": _report_time(run.folder),
        }
        if world.is_main:
            write_json(run.folder.summary, summary)
        state = "Finished" if summary["finished"] else f"Stopped after step {trainer.step}"
        log.info("%s. The encoder is %s.", state, run.folder.encoder)
        return summary


def _restore_encoder(run: Run) -> None:
    folder, steps = run.folder, run.plan().total_steps
    missing = f"{folder.path} has finished, but {folder.encoder.name} is missing from it"
    if steps not in folder.checkpoints.steps():
        raise UserError(f"{missing}, and so is its last checkpoint. Put either back.")
    weights = under("model/encoder.", folder.checkpoints.load(steps).tensors)
    save_encoder(folder.encoder, weights, run.spec, step=steps, total_steps=steps)
    log.info("%s. It has been written again from the last checkpoint.", missing)


def _report_time(folder: RunFolder) -> dict[str, float]:
    target, pretrain = seconds_spent(folder.target_metrics), seconds_spent(folder.metrics)
    if target:
        share = 100 * target / (target + pretrain)
        log.info("The target stage took %.0f s, which is %.1f%% of the training.", target, share)
    return {"target": target, "pretrain": pretrain}
