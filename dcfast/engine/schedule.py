"""The learning rate, as a function of the step alone, so that resuming cannot disturb it."""

import math

from dcfast.engine.plan import Plan

BASE_BATCH_SIZE = 256


def learning_rate(plan: Plan, step: int) -> float:
    """A linear rise, then half a cosine towards zero. `step` counts from 0."""
    batches = plan.train.batch_size / BASE_BATCH_SIZE
    peak = plan.optimizer.lr * batches**plan.optimizer.batch_power
    warmup = plan.effective_warmup_steps
    if step < warmup:
        return peak * (step + 1) / warmup
    if plan.decay_to:
        return peak * plan.decay_to ** ((step - warmup) / max(1, plan.total_steps - warmup - 1))
    return peak * cosine_fall((step - warmup) / (plan.total_steps - warmup))


def cosine_fall(progress: float) -> float:
    """From 1 to 0, as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2
