"""One run, from its settings to its encoder."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from dcfast.adapting.fit import Fitted
from dcfast.artifacts.files import write_json
from dcfast.artifacts.metrics import seconds_spent
from dcfast.config.loading import read_json
from dcfast.engine.loggers import Logger, check_loggers, open_loggers
from dcfast.engine.loop import train
from dcfast.engine.plan import Plan
from dcfast.engine.speed import check_speed
from dcfast.engine.task import Tensors
from dcfast.engine.trainer import under
from dcfast.errors import UserError
from dcfast.evaluation.labelled import why_unscorable
from dcfast.loading import GrowingViews, log_precision_for_depth, training_loader
from dcfast.pixels import adopt_format
from dcfast.pretraining.adaptation import Adaptation
from dcfast.pretraining.checks import check_encoder, require_unit_scale
from dcfast.pretraining.comparison import log_comparison
from dcfast.pretraining.estimate import log_expected_time
from dcfast.pretraining.memory import check_memory
from dcfast.pretraining.monitor import Monitor
from dcfast.pretraining.online import OnlineProbes
from dcfast.pretraining.recalibration import recalibrated
from dcfast.pretraining.resolve import ResolvedRun
from dcfast.pretraining.rivals import open_rivals
from dcfast.pretraining.scores import RunScores
from dcfast.pretraining.task import PretrainTask
from dcfast.pretraining.teacher import open_teachers, store_features, stored_targets
from dcfast.runs.binding import bind_folder, bind_target
from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runs.folder import RunFolder, lock_folder
from dcfast.runtime.launch import require_kernels
from dcfast.runtime.world import World
from dcfast.targets.stage import given_target, provide_target
from dcfast.targets.statistics import report
from dcfast_kernels import ColoringTarget
from dcfast_loaders import Loader, check_overlap

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Opened:
    """What a run works with, once it has passed every check and holds its folder."""

    loader: Loader
    given_target: ColoringTarget | None
    weights: Tensors | None
    teachers: Sequence[StoredEncoder]
    loggers: Sequence[Logger]


@contextmanager
def open_run(run: ResolvedRun, world: World, *, pretrains: bool) -> Iterator[Opened]:
    """Make every check that can fail before anything is written, and then take the run folder."""
    stepping, feeding, state, folder = run.stepping, run.feeding, run.state, run.folder
    coloring = run.networks.coloring
    check_speed(stepping.train, stepping.engine, world)
    require_kernels(stepping.engine.kernels, world.device)
    check_loggers(stepping.run.loggers)
    adopt_format(run.spec.pixel_format)
    log_precision_for_depth(feeding)
    log.info("For the scores and for use, each image is %s.", run.spec.fit_in_words)
    weights = run.start.tensors_for(run.spec.channels) if run.start else None
    if not (run.start or state.binding_record):
        require_unit_scale(run.spec)
    check_encoder(feeding, coloring)
    given = given_target(run.target_stage, folder)
    if stepping.train.epochs and not state.is_finished:
        builds = bool(coloring.weight) and given is None and not folder.target.exists()
        check_memory(
            run.networks, run.target_stage, world, builds_target=builds, pretrains=pretrains
        )
    check_overlap(run.data)
    teachers, loggers = [], run.program.loggers
    if pretrains:
        teachers = open_teachers(run.networks, run.program.teacher, run.data.train, state)
    with ExitStack() as stack:
        loader = stack.enter_context(training_loader(feeding, run.data.train, world))
        world.barrier()  # Every rank has read the folder before one changes it.
        if world.is_main:
            stack.enter_context(lock_folder(folder.path))
            binding = run.binding
            bind_folder(folder, binding, run.first_encoder(), given)
            if not state.is_finished:
                names, settings = stepping.run.loggers, binding.bound_settings
                loggers = stack.enter_context(open_loggers(names, folder.path, settings, loggers))
        world.barrier()
        yield Opened(loader, given, weights, teachers, loggers)


def make_target(run: ResolvedRun, world: World) -> None:
    """Run the target stage alone."""
    if not run.networks.coloring.weight:
        raise UserError("coloring.weight is 0, so this run has no use for a target.")
    with open_run(run, world, pretrains=False) as opened:
        report(_target(run, opened, world))
        log.info("The target is %s.", run.folder.target)


def pretrain(run: ResolvedRun, world: World) -> dict[str, Any]:
    """Start the run or resume it, and return its summary."""
    with open_run(run, world, pretrains=True) as opened:
        plan, folder = _plan(run, opened), run.folder
        if folder.is_finished():
            return _finished(run, opened, plan, world)
        scores = _scores(run, opened.teachers, world)
        if run.start:
            log.info(
                "The encoder starts from the '%s' in %s.", run.spec.architecture, run.start.source
            )
        if run.start and not run.state.has_pretrained and world.is_main:
            log_expected_time(scores, opened.teachers, run.adapter)
        colors = run.networks.coloring.weight and plan.total_steps
        target = _target(run, opened, world) if colors else None
        statistics = report(target) if target and world.is_main else None
        if opened.teachers:
            store_features(opened.teachers, run.data.train, run.feeding, run.state, world)
        fitted = _first_adapter(run, opened, plan, world)

        task = _task(run, opened, target, fitted, world) if plan.total_steps else None
        start = task.encoder if task else run.spec.build(opened.weights).eval()
        own = run.start.encoder.adapter if run.start else None
        before = scores.before_training(start, opened.loader, own=own, solved=fitted)
        if task:
            fitted = None  # It holds the features of every image.
            weights, step, engine = _train(run, opened, task, plan, world)
            result, fitted = _result(run, weights, step, plan, world)
        else:
            result = StoredEncoder(start, run.spec, adapter=fitted.adapter if fitted else None)
            engine = {"world_size": world.size, "zero_stage": 0}
        if world.is_main:
            result.save(folder.encoder)

        record = folder.read_record()
        assert record is not None
        summary = {
            "finished": result.step == result.total_steps,
            "step": result.step,
            "total_steps": result.total_steps,
            **scores.after_training(result, before, fitted),
            "adapter": record.adapter,
            **engine,
            "target": statistics,
            "coloring_weight": task.coloring.peak_weight if task and task.coloring else 0.0,
        }
        log_comparison(summary)
        summary["seconds"] = _report_time(folder) | record.seconds
        if world.is_main:
            write_json(folder.summary, summary)
        state = "Finished" if summary["finished"] else f"Stopped after step {result.step}"
        log.info("%s. The encoder is %s.", state, folder.encoder)
        return summary


def _first_adapter(run: ResolvedRun, opened: Opened, plan: Plan, world: World) -> Fitted | None:
    """Weights that know something are adapted before the first step, as well as after the last."""
    has_begun = run.state.has_weights and plan.total_steps
    if has_begun or not (run.adapter.rank and run.start):
        return None
    return Adaptation(run, world).of_start(run.spec.build(opened.weights))


def _train(
    run: ResolvedRun, opened: Opened, task: PretrainTask, plan: Plan, world: World
) -> tuple[Tensors, int, dict[str, int]]:
    """The encoder's weights, the step that they are from, and what trained them."""
    probes = OnlineProbes(run.config.eval, run.feeding, run.data, plan.total_steps, world)
    with (
        closing(Monitor(probes, plan, world)) as monitor,
        GrowingViews(run.feeding, opened.loader, world) as batches,
        train(task, batches, plan, world, [monitor]) as trainer,
    ):
        weights = trainer.weights("encoder.")
    engine = {"world_size": trainer.backend.world_size, "zero_stage": trainer.backend.zero_stage}
    return weights, trainer.step, engine


def _result(
    run: ResolvedRun, weights: Tensors, step: int, plan: Plan, world: World
) -> tuple[StoredEncoder, Fitted | None]:
    network = run.spec.restore(weights)
    if run.feeding.train.recalibrate_batchnorm and plan.total_steps:
        network = recalibrated(network, run.feeding, run.data.train, world.device)
    fitted = Adaptation(run, world).of_result(network) if run.adapter.rank else None
    adapter = fitted.adapter if fitted else None
    return StoredEncoder(network, run.spec, step, plan.total_steps, adapter), fitted


def _target(run: ResolvedRun, opened: Opened, world: World) -> ColoringTarget:
    target = provide_target(
        run.target_stage,
        given=opened.given_target,
        split=run.data.train,
        loader=opened.loader,
        folder=run.folder,
        world=world,
        loggers=opened.loggers,
    )
    if world.is_main and not run.state.is_finished:
        bind_target(run.folder, target)
    world.barrier()
    return target


def _task(
    run: ResolvedRun,
    opened: Opened,
    target: ColoringTarget | None,
    first: Fitted | None,
    world: World,
) -> PretrainTask:
    features = partial(stored_targets, run.folder)
    task = PretrainTask(
        run.networks, target, world, weights=opened.weights, teacher_features=features
    )
    if first:
        own = first.sample.values[:, : task.encoder.feature_width]
        task.method.start_from(own, first.sample.indices)
    if task.coloring and task.coloring.peak_weight:
        log.info("The coloring loss has the weight λ = %g.", task.coloring.peak_weight)
    return task


def _plan(run: ResolvedRun, opened: Opened) -> Plan:
    stepping, steps = run.stepping, opened.loader.steps_per_epoch
    return stepping.plan(
        name="pretrain",
        total_steps=stepping.train.epochs * steps,
        warmup_steps=round(stepping.train.warmup_epochs * steps),
        checkpoints=run.folder.checkpoints,
        metrics=run.folder.metrics,
        static_shapes=True,
        loggers=opened.loggers,
        trace=run.folder.trace if stepping.run.profile else None,
        transform=run.program.transform,
        make_optimizer=run.program.optimizer,
    )


def _scores(run: ResolvedRun, teachers: Sequence[StoredEncoder], world: World) -> RunScores:
    # They are scored once, before the first step.
    needs_rivals = run.config.eval.knn and not (run.state.has_weights or why_unscorable(run.data))
    return RunScores(
        networks=run.networks,
        data=run.data,
        folder=run.folder,
        world=world,
        feeding=run.feeding,
        is_wanted=run.config.eval.knn,
        holds_out=run.config.data.hold_out,
        has_start=run.start is not None,
        rivals=open_rivals(run, teachers, world) if needs_rivals else {},
    )


def _finished(run: ResolvedRun, opened: Opened, plan: Plan, world: World) -> dict[str, Any]:
    is_there = run.folder.encoder.exists()
    world.barrier()
    if is_there:
        log.info("%s has already finished, and is left as it is.", run.folder.path)
    else:
        _restore_encoder(run, opened, plan, world)
    summary = read_json(run.folder.summary)
    log_comparison(summary)
    return summary


def _restore_encoder(run: ResolvedRun, opened: Opened, plan: Plan, world: World) -> None:
    folder, steps, weights = run.folder, plan.total_steps, opened.weights
    missing = f"{folder.path} has finished, but {folder.encoder.name} is missing from it"
    if steps and steps not in folder.checkpoints.steps():
        raise UserError(f"{missing}, and so is its last checkpoint. Put either back.")
    if steps or weights is None:
        weights = under("model/encoder.", folder.checkpoints.load(steps).tensors)
    result, _ = _result(run, weights, steps, plan, world)
    if world.is_main:
        result.save(folder.encoder)
    log.info("%s. It has been written again.", missing)


def _report_time(folder: RunFolder) -> dict[str, float]:
    target, pretrain = seconds_spent(folder.target_metrics), seconds_spent(folder.metrics)
    if target:
        share = 100 * target / (target + pretrain)
        log.info("The target stage took %.0f s, which is %.1f%% of the training.", target, share)
    return {"target": target, "pretrain": pretrain}
