"""Any rank count and any ZeRO stage against one plain process, through the real engine."""

import shutil

import pytest
import torch

from dcfast.config import load_config
from dcfast.config.parts import Networks
from dcfast.pretraining.run import make_target
from dcfast.pretraining.task import PretrainTask
from dcfast.runtime.world import World
from dcfast_kernels import ColoringTarget
from support.ranks import run_ranks
from support.runs import largest_gap, last_checkpoint, run_jobs, tiny_config

STAGES = (0, 1, 2, 3)
LARS, SGD = {"optimizer.name": "lars"}, {"optimizer.name": "sgd"}
FIVE_STEPS = {"run.stop_after_steps": 5, "train.epochs": 3, "eval.knn": False}
CASES = {
    "lars": LARS,
    "sgd": SGD,
    "micro-batches": LARS | {"train.micro_batch_size": 8},
    "recomputed": LARS | {"train.activation_checkpointing": True},
    # AdamW magnifies rounding. After one step, its first moment is the gradient times 1 − β₁.
    "adamw": {"run.stop_after_steps": 1, "optimizer.loss_scale": 10},
}


def stored(folder, prefix="model/"):
    return {k: v for k, v in last_checkpoint(folder).items() if k.startswith(prefix)}


@pytest.fixture(scope="module")
def base(finished_run):
    return FIVE_STEPS | {"coloring.target": finished_run / "target.safetensors"}


@pytest.mark.parametrize(
    ("ranks", "stages_by_case"),
    [
        (2, {"lars": STAGES, "sgd": STAGES, "adamw": (0, 2, 3), "recomputed": (2, 3)}),
        (3, {"micro-batches": STAGES}),  # Shares of a batch, and of a tensor, are uneven.
        (4, {"lars": STAGES}),
    ],
    ids=["2 ranks", "3 ranks", "4 ranks"],
)
def test_stages_reach_the_weights_of_one_process(images, base, tmp_path, ranks, stages_by_case):
    plain = {"train.activation_checkpointing": False}
    run_jobs(images, [(tmp_path / case, base | CASES[case] | plain) for case in stages_by_case])
    runs = [(case, stage) for case, stages in stages_by_case.items() for stage in stages]
    jobs = [
        (tmp_path / f"{case}-{stage}", base | CASES[case] | {"engine.zero_stage": stage})
        for case, stage in runs
    ]
    summaries = run_ranks(run_jobs, ranks, images, jobs)[0]
    for (case, stage), (folder, _), summary in zip(runs, jobs, summaries, strict=True):
        assert (summary["world_size"], summary["zero_stage"]) == (ranks, stage)
        prefix = "exp_avg/" if case == "adamw" else "model/"
        gap = largest_gap(stored(folder, prefix), stored(tmp_path / case, prefix))
        assert gap < 1e-4, (case, stage)


@pytest.mark.parametrize("optimizer", [LARS, SGD], ids=["lars", "sgd"])
def test_five_steps_move_the_weights_far_more_than_the_tolerance(images, base, tmp_path, optimizer):
    run_jobs(images, [(tmp_path, base | optimizer)])
    start = PretrainTask(
        Networks.of(tiny_config(images, tmp_path)), None, World()
    ).named_parameters()
    end = stored(tmp_path)
    assert max((end[f"model/{name}"] - weight).abs().max() for name, weight in start) > 1e-3


def test_a_run_resumes_on_another_rank_count_and_stage(images, base, tmp_path):
    def until(step, stage=0):
        return base | LARS | {"run.stop_after_steps": step, "engine.zero_stage": stage}

    run_jobs(images, [(tmp_path / "whole", until(8)), (tmp_path / "up", until(3))])
    run_ranks(
        run_jobs, 2, images, [(tmp_path / "up", until(8, 2)), (tmp_path / "down", until(3, 3))]
    )
    shutil.copytree(tmp_path / "down", tmp_path / "across")
    run_jobs(images, [(tmp_path / "down", until(8))])
    run_ranks(run_jobs, 3, images, [(tmp_path / "across", until(8, 1))])
    for name in ("up", "down", "across"):
        assert largest_gap(stored(tmp_path / name), stored(tmp_path / "whole")) < 1e-4, name


def test_muon_and_adamw_resume_on_the_same_bits_under_zero(images, base, tmp_path):
    """Muon leaves the heads and the norms to AdamW."""
    base = base | {"optimizer.name": "muon"}
    jobs = [
        (
            tmp_path / f"{name}{stage}",
            base | {"run.stop_after_steps": step, "engine.zero_stage": stage},
        )
        for stage in (2, 3)
        for name, step in [("whole", 3), ("parts", 2), ("parts", 3)]
    ]
    run_ranks(run_jobs, 2, images, jobs, False)
    for stage in (2, 3):
        ends = [last_checkpoint(tmp_path / f"{name}{stage}") for name in ("whole", "parts")]
        assert largest_gap(*ends) == 0


def test_the_target_stage_gives_one_process_s_target(images, tmp_path):
    # 64 images leave 4 over, so the last batch of E's pass is short.
    settings = {"train.batch_size": 20}
    run_jobs(images, [(tmp_path / "alone", settings)], work=make_target)
    jobs = [(tmp_path / str(stage), settings | {"engine.zero_stage": stage}) for stage in (1, 3)]
    run_ranks(run_jobs, 2, images, jobs, True, make_target)
    expected, *found = (
        ColoringTarget.load(tmp_path / name / "target.safetensors").dense()
        for name in ("alone", "1", "3")
    )
    for matrix in found:
        torch.testing.assert_close(matrix, expected, atol=1e-4, rtol=0)


def check_the_recipe(images, folder, width, optimizer, layouts):
    """`small_cpu` with its own ReLUs, batch and schedule, and heads of the given width."""
    generator = torch.Generator().manual_seed(0)
    factors = torch.randn(2, width, 8, generator=generator) / 5
    ColoringTarget.from_factors(*factors).save(folder / "E.safetensors")
    recipe = load_config("small_cpu").train
    settings = optimizer | FIVE_STEPS | {f"train.{key}": value for key, value in recipe if value}
    settings |= {"method.width": width, "coloring.width": width}
    settings |= {"coloring.target": folder / "E.safetensors", "data.loader": "folder"}
    run_jobs(images, [(folder / "alone", settings)], smooth=False)
    for ranks, stages in layouts.items():
        jobs = [(folder / f"{ranks}-{s}", settings | {"engine.zero_stage": s}) for s in stages]
        run_ranks(run_jobs, ranks, images, jobs, False)
        for run, _ in jobs:
            gap = largest_gap(stored(run), stored(folder / "alone"))
            print(f"width {width}, {optimizer}, ranks-stage {run.name}: {gap:.1e}")
            assert gap < 1e-4
            shutil.rmtree(run)


def test_the_recipe_matches_under_stage_3(cifar10_subset, tmp_path):
    check_the_recipe(cifar10_subset, tmp_path, 512, LARS, {2: (3,)})


@pytest.mark.long
@pytest.mark.parametrize("optimizer", [LARS, SGD], ids=["lars", "sgd"])
@pytest.mark.parametrize("width", [512, 4096])
def test_the_recipe_matches_in_every_layout(cifar10_subset, tmp_path, width, optimizer):
    check_the_recipe(cifar10_subset, tmp_path, width, optimizer, {2: STAGES, 4: STAGES})
