"""What one step on several ranks may cost in waits, collectives and bytes."""

from contextlib import ExitStack, nullcontext
from unittest.mock import MagicMock, patch

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

from dcfast.config import load_config
from dcfast.engine.trainer import Trainer
from dcfast.methods import METHODS
from dcfast.models.custom import using_module
from dcfast_kernels import ColoringTarget
from support.ranks import run_ranks
from support.runs import endless_plan, flags, task_and_batch, this_world
from support.traffic import count_traffic

# The loop adds one, on the hosts alone, to agree on stopping and saving.
MOST_COLLECTIVES = 65 - 1


def pretend_to_have_streams(stack, counts):
    """On a CPU DeepSpeed skips its handling of streams, and with it its waits for the device."""
    accelerator = type(get_accelerator())
    for name, stand_in in {
        "resolves_data_dependency": lambda _: False,
        "current_stream": lambda *_: MagicMock(),
        "stream": lambda *_: nullcontext(),
        "Event": MagicMock(),
        "synchronize": lambda *_: counts.update(waits=1),
    }.items():
        stack.enter_context(patch.object(accelerator, name, stand_in))
    stack.enter_context(patch.object(torch.Tensor, "record_stream", lambda *_: None))


def count_a_step(recipe, settings):
    world, config = this_world(), load_config(recipe, flags(settings))
    target = ColoringTarget.from_factors(*torch.randn(2, config.coloring.width, 2))
    task, batch = task_and_batch(config, target, world)
    weights = sum(parameter.nbytes for parameter in task.parameters())
    sent_before_the_end = []
    with Trainer(task, endless_plan(config), world, None) as trainer, ExitStack() as stack:
        trainer.train_step(batch)
        counts = stack.enter_context(count_traffic())
        pretend_to_have_streams(stack, counts)
        first = next(task.parameters())
        first.register_hook(lambda _: sent_before_the_end.append(counts["bytes"]))
        trainer.train_step(batch)
    return {
        "waits": counts["waits"],
        "collectives": counts["collectives"],
        "copies": counts["bytes"] / weights,
        "copies sent during the backward pass": sent_before_the_end[0] / weights,
    }


def count_steps(recipe, variants):
    return [count_a_step(recipe, settings) for settings in variants]


@pytest.mark.parametrize("width", [256, pytest.param(4096, marks=pytest.mark.long)])
def test_the_imagenet_recipe_keeps_to_its_budget(width):
    assert load_config("r18_in1k").engine.zero_stage == 2
    settings = {"method.width": width, "coloring.width": width, "train.batch_size": 4}
    variants = [settings | {"engine.zero_stage": stage} for stage in (1, 2)]
    for rank in run_ranks(count_steps, 2, "r18_in1k", variants):
        for step in rank:
            print(step)
            assert step["waits"] == 0
            assert 52 < step["collectives"] <= MOST_COLLECTIVES
            assert 2 <= step["copies"] <= 2.1
            assert step["copies sent during the backward pass"] > 0.5


def test_no_method_waits_on_several_ranks():
    small = {"train.batch_size": 8, "method.width": 4, "method.hidden_width": 8}
    small |= {"coloring.width": 4}
    variants = [small | {"method.name": name, "engine.zero_stage": 2} for name in METHODS]
    variants.append(small | {"engine.zero_stage": 0})
    variants.append(small | {"method.name": "distill", "coloring.weight": 0.01})
    steps = run_ranks(count_steps, 2, "small_cpu", variants)[0]
    assert [step["waits"] for step in steps] == [0] * len(variants)


class Branching(nn.Module):
    """On the first rank, its last layer is never called."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1))
        self.tail = nn.Conv2d(4, 4, 9, padding=4)

    def forward(self, images):
        maps = self.body(images)
        return (self.tail(maps) if this_world().rank else maps).mean((2, 3))


def collectives_in_order():
    """Those of a step, in every stage, and then for a module that branches."""
    small = {"train.batch_size": 8, "method.width": 4, "coloring.weight": 0}
    orders = []
    with using_module(Branching()) as branching:
        for stage, backbone in [*((stage, "small") for stage in range(4)), (2, branching)]:
            settings = small | {"engine.zero_stage": stage, "model.backbone": backbone}
            config = load_config("small_cpu", flags(settings))
            task, batch = task_and_batch(config, None, this_world())
            with Trainer(task, endless_plan(config), this_world(), None) as trainer:
                with count_traffic(order := []):
                    trainer.train_step(batch)
                orders.append(order)
    return orders


def test_every_rank_starts_the_same_collectives_in_one_order_on_one_group():
    """That is NCCL's condition for not deadlocking."""
    first, second = run_ranks(collectives_in_order, 2)
    assert first == second
    assert len({group for order in first for group, _, _ in order}) == 1
    gathers = [[name for _, name, _ in order if "allgather" in name] for order in first]
    assert "_allgather_base_" in gathers[1]
