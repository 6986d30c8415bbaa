"""The training loop: resume, step, log, save, and stop when asked."""

import errno
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from dcfast.artifacts.checkpoints import Checkpoint
from dcfast.engine.plan import Plan
from dcfast.engine.profile import Profiler, region
from dcfast.engine.reporter import Measures, Reporter, StepResult, bring_to_host
from dcfast.engine.task import Batches, Task
from dcfast.engine.trainer import Trainer
from dcfast.errors import UserError
from dcfast.runtime.signals import Interrupted, StopRequest
from dcfast.runtime.world import World
from dcfast_loaders import StuckWorkerError

log = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 10
# However rare the log lines are, a run that has gone wrong is noticed within this many steps.
MAX_UNREAD_STEPS = 200

Callback = Callable[[Trainer, StepResult], Measures]
"""Called on every rank after each step. What it returns is logged."""


def train(
    task: Task, batches: Batches, plan: Plan, world: World, callbacks: Sequence[Callback] = ()
) -> Trainer:
    """Train from the newest checkpoint to the plan's last step, which is then checkpointed."""
    with _explained(plan):
        trainer = Trainer(task, plan, world, _starting_point(plan, world))
        if plan.zero_stage < plan.engine.zero_stage:
            log.info(
                "ZeRO stage %d would hand your optimiser flat slices, so stage 0 is used.",
                plan.engine.zero_stage,
            )
        elif trainer.backend.zero_stage < plan.zero_stage:
            log.info("One GPU has nothing to shard, so DeepSpeed's engine is left out.")
        log.info(
            "%s: %d steps of %d images on %d × %s, ZeRO stage %d, %s%s.",
            plan.name,
            plan.total_steps,
            plan.train.batch_size,
            trainer.backend.world_size,
            world.device.type,
            trainer.backend.zero_stage,
            trainer.speed.summary,
            f", resuming after step {trainer.step}" if trainer.step else "",
        )
        _run(trainer, batches, plan, world, callbacks)
    return trainer


def _run(
    trainer: Trainer, batches: Batches, plan: Plan, world: World, callbacks: Sequence[Callback]
) -> None:
    skips, saved_at = 0, time.monotonic()
    unread: list[StepResult] = []
    reporter = Reporter(plan, world, trainer.step, batches.steps_per_epoch)
    profiler = Profiler(plan.trace if world.is_main else None, plan.last_step - trainer.step)
    with StopRequest() as stop, reporter, profiler:
        upcoming = _remaining(batches, trainer.step, plan.last_step)
        batch = next(upcoming, None)
        while batch is not None:
            result = trainer.train_step(batch)
            step = result.step
            unread.append(result)
            measures = _run_callbacks(callbacks, trainer, result, world)
            reporter.advance(step)
            # Before the ranks confer, so that none is in the next step if a worker here is stuck.
            # That error comes only after a stop signal, which ends the loop below.
            with suppress(StuckWorkerError):
                batch = next(upcoming, None)

            # Clocks and signals differ between ranks, which must all act on the same step.
            overdue = time.monotonic() - saved_at >= plan.saving.every_minutes * 60
            signal_number, is_time = world.all_reduce_max(stop.signal_number, int(overdue))
            is_step = plan.saving.every_steps and step % plan.saving.every_steps == 0
            saves = signal_number or is_time or is_step or step == plan.last_step
            logs = any(measures) or plan.logs(step)
            if logs or saves or len(unread) == MAX_UNREAD_STEPS:
                bring_to_host(unread)
                for earlier in unread:
                    skips = _count_skips(plan, earlier, skips)
                    if logs and earlier is result:
                        reporter.record(result, measures)
                    elif earlier.fault:
                        reporter.record_skip(earlier)
                unread.clear()
            # A row must be on the disk before any checkpoint that follows it.
            reporter.flush(wait=bool(saves))
            profiler.step()
            if saves:
                _save(trainer, plan, world)
                saved_at = time.monotonic()
            if signal_number:
                log.info("Stopped and saved at step %d. The same command resumes.", step)
                raise Interrupted(signal_number)
    # A signal during the last save came too late for the loop, but must not be swallowed.
    if signal_number := world.all_reduce_max(stop.signal_number)[0]:
        raise Interrupted(signal_number)


def _run_callbacks(
    callbacks: Sequence[Callback], trainer: Trainer, result: StepResult, world: World
) -> list[Measures]:
    try:
        return [callback(trainer, result) for callback in callbacks]
    except StuckWorkerError:
        if world.size > 1:  # The others wait in the callback's collectives, and cannot save.
            raise
        return []


def _starting_point(plan: Plan, world: World) -> Checkpoint | None:
    checkpoint = plan.checkpoints.newest_whole() if world.is_main else None
    (step,) = world.all_reduce_max(checkpoint.step if checkpoint else 0)
    return plan.checkpoints.load(step) if step and not world.is_main else checkpoint


def _remaining(batches: Batches, step: int, last_step: int) -> Iterator[Any]:
    batches_left: Iterator[Any] = iter(())
    for coming in range(step, last_step):
        epoch, place = divmod(coming, batches.steps_per_epoch)
        with region("data"):
            if coming == step or place == 0:
                batches_left = batches.epoch(epoch, place)
            batch = next(batches_left)
        yield batch


def _save(trainer: Trainer, plan: Plan, world: World) -> None:
    checkpoint = trainer.checkpoint()
    if world.is_main:
        plan.checkpoints.save(checkpoint, keep=plan.saving.keep)
    world.barrier()


def _count_skips(plan: Plan, result: StepResult, skips: int) -> int:
    """The number of steps in a row that have been skipped, given that before this one."""
    if not result.fault:
        return 0
    if skips + 1 >= MAX_SKIPS_IN_A_ROW:
        raise UserError(
            f"{skips + 1} steps in a row were not finite, and at step {result.step} it was "
            f"{result.fault}. The usual cause is too high a learning rate. {_last_good(plan)}"
        )
    log.warning("Step %d is skipped, because %s is not finite.", result.step, result.fault)
    return skips + 1


@contextmanager
def _explained(plan: Plan) -> Iterator[None]:
    """Say what to do when the machine runs out of something."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU ran out of memory. Try --train.activation_checkpointing true, a "
            "--train.micro_batch_size under the batch size, or a higher --engine.zero_stage."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"The disk is full, so {error.filename or plan.metrics} could not be written "
            f"({error.strerror}). {_last_good(plan)} Free some space and run the same command."
        ) from None


def _last_good(plan: Plan) -> str:
    steps = plan.checkpoints.steps()
    if not steps:
        return "There is no checkpoint yet."
    return f"The last good checkpoint, {plan.checkpoints.path(steps[0])}, is kept."
