"""Muon against its formula in float64, against torch's, and in every ZeRO stage."""

import math

import pytest
import torch
from torch import nn

from dcfast.engine.loop import train
from dcfast.engine.muon import orthogonalised
from dcfast.engine.optimizers import encoder_parameters
from dcfast.engine.settings import OptimizerSettings
from dcfast.runtime.world import World
from dcfast_kernels import reference
from support.ranks import run_ranks
from support.runs import largest_gap, this_world
from support.toy import ToyBatches, ToyTask, toy_plan, toy_views

ROWS, STEPS, POISONED = 256, 6, 4
MUON = {"name": "muon", "lr": 0.02, "weight_decay": 0.1, "momentum": 0.8, "betas": (0.7, 0.9)}
MUON |= {"encoder_lr_scale": 2.0}


class ConvolutionTask(ToyTask):
    """A tall matrix, a wide convolution and a head, in sizes that no ranks divide evenly."""

    def __init__(self, world, layout=torch.contiguous_format):
        super().__init__(world)
        self.encoder = nn.Sequential(
            nn.Linear(7, 50, bias=False),
            nn.Unflatten(1, (2, 5, 5)),
            nn.Conv2d(2, 7, 3, stride=3, bias=False),
            nn.Flatten(),
            nn.BatchNorm1d(7),
        ).to(memory_format=layout)
        self.network = nn.Sequential(nn.Tanh(), nn.Linear(7, 5, bias=False))

    def forward(self, first, second):
        return super().forward(self.encoder(first), self.encoder(second))


def by_formula(matrix, rounds=5):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(rounds):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def by_hand():
    task = ConvolutionTask(World()).double()
    momenta = {task.encoder[0].weight: 0, task.encoder[2].weight: 0}
    groups = [
        {"params": task.encoder[4].parameters(), "weight_decay": 0},
        {"params": task.network.parameters(), "weight_decay": 0.1},
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.7, 0.9))
    for step in (step for step in range(STEPS) if step + 1 != POISONED):
        lr = 0.02 * (1 + math.cos(math.pi * step / STEPS)) / 2
        adamw.param_groups[0]["lr"], adamw.param_groups[1]["lr"] = 2 * lr, lr
        task.zero_grad()
        outputs = task(*(view.double() for view in toy_views(step, ROWS)))
        reference.whitening_loss(*outputs.values()).backward()
        adamw.step()
        for weight in momenta:
            momenta[weight] = 0.8 * momenta[weight] + weight.grad
            update = by_formula((weight.grad + 0.8 * momenta[weight]).flatten(1))
            update *= 0.2 * math.sqrt(max(update.shape))
            weight.data -= 2 * lr * (update.view_as(weight) + 0.1 * weight.data)
    return task.state_dict()


def by_engine(folder, stages, layout=torch.contiguous_format):
    world, results = this_world(), []
    for stage in stages:
        if stage == 3:
            pytest.MonkeyPatch().setattr("dcfast.engine.zero.PERSISTENT_VALUES", 0)
        plan = toy_plan(folder / str(stage), STEPS, stage=stage, **MUON)
        task, batches = ConvolutionTask(world, layout), ToyBatches(ROWS, world, [POISONED])
        with train(task, batches, plan, world) as trainer:
            results.append(trainer.weights())
    return results


@pytest.mark.parametrize("rounds", [1, 3, 5])
def test_the_iteration_is_its_formula_on_each_singular_value(rounds):
    torch.manual_seed(0)
    shapes = [(16, 200), (90, 16), (16, 16), (1, 9), (64, 576)]
    matrices = [torch.randn(shape) * torch.logspace(0, -3, shape[1]) for shape in shapes]
    for found, matrix in zip(orthogonalised(matrices, rounds), matrices, strict=True):
        expected = by_formula(matrix, rounds)
        assert (found - expected).norm() < 1e-3 * expected.norm()


def test_a_gradient_of_low_rank_or_of_zeros_stays_bounded():
    torch.manual_seed(0)
    low = torch.randn(256, 2) @ torch.randn(2, 300)
    evened, zeros = orthogonalised([low, torch.zeros(5, 9)], 5)
    assert (evened - by_formula(low)).norm() < 1e-2
    assert not zeros.any()


def test_a_program_s_coarser_products_change_nothing_and_are_kept(device):
    torch.manual_seed(0)
    matrix = (torch.randn(64, 1) @ torch.randn(1, 96) + 1e-3 * torch.randn(64, 96)).to(device)
    (expected,) = orthogonalised([matrix], 5)
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(orthogonalised([matrix], 5)[0], expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_muon_finds_the_encoder_inside_a_detector():
    parts = nn.ModuleDict({"encoder": nn.Linear(2, 2), "pyramid": nn.Linear(2, 2)})
    task = nn.ModuleDict({"detector": nn.ModuleDict({"backbone": parts})})
    found = encoder_parameters(task, OptimizerSettings(name="muon"))
    assert found == set(parts.encoder.parameters())


def test_a_step_is_that_of_torch_s_muon_to_its_bf16():
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros(24, 80))
    weight.grad = torch.randn(24, 80)
    expected = -0.2 * math.sqrt(80) * orthogonalised([weight.grad], 5)[0]
    torch.optim.Muon([weight], lr=1, adjust_lr_fn="match_rms_adamw").step()
    assert (weight - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_one_process_follows_the_formula_and_skips_a_nan(tmp_path, layout):
    assert largest_gap(by_engine(tmp_path, [0], layout)[0], by_hand()) < 1e-4
    assert largest_gap(ConvolutionTask(World()).state_dict(), by_hand()) > 1e-2


def test_every_stage_follows_the_formula(tmp_path):
    for rank in run_ranks(by_engine, 3, tmp_path, range(4)):
        for weights in rank:
            assert largest_gap(weights, by_hand()) < 1e-4
