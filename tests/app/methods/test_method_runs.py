"""Every method through the loop: on several ranks, resumed, and with the paper's ablations."""

import json

import pytest
import torch
from safetensors.torch import load_file

from dcfast.artifacts.metrics import read_metrics
from dcfast.config import load_config
from dcfast.methods import METHODS
from dcfast_kernels import ColoringTarget
from support.ranks import run_ranks
from support.runs import dcfast, largest_gap, last_checkpoint, run_jobs, tiny_config, train_tiny

SMALL = {"width": 8, "hidden_width": 20, "predictor_width": 12, "prototypes": 10, "local_views": 1}
TRANSFORMER = {"model.backbone": "test_vit"}
# Its last norms see 16 values, so at the full rate it magnifies rounding 500 times in five steps.
CONVNET = {"model.backbone": "test_efficientnet", "optimizer.lr": 0.03}
# These keep more than their trained weights between steps. To save time, only they get a second
# ZeRO stage, and are resumed on two ranks as well as on one.
STATEFUL = {"byol", "dino", "distill", "moco", "swav", "transformer"}


def small(name):
    read = METHODS.settings(name).model_fields
    return {"method.name": name} | {f"method.{k}": v for k, v in SMALL.items() if k in read}


@pytest.fixture(scope="module")
def base(finished_run):
    return {
        "coloring.target": finished_run / "target.safetensors",
        "coloring.weight": 0.01,
        "optimizer.name": "lars",
        "eval.knn": False,
    }


CASES = {
    **{name: (small(name), (2, 3) if name in STATEFUL else (3,)) for name in METHODS},
    "twins": (small("barlow") | {"method.shared": False, "method.local_views": 0}, (3,)),
    "transformer": (small("dino") | TRANSFORMER, (1, 3)),
    "timm-convnet": (small("byol") | CONVNET, (3,)),
    "micro-batches": (small("dino") | {"train.micro_batch_size": 8}, (2,)),
}


@pytest.fixture(scope="module")
def runs(images, base, tmp_path_factory):
    """Five steps of each case alone and on two ranks, whole and stopped after the third."""
    folder = tmp_path_factory.mktemp("methods")
    alone, together = [], []
    for case, (settings, stages) in CASES.items():
        for name, steps in [("whole", 5), ("parts", 3), ("parts", 5)]:
            job = base | settings | {"run.stop_after_steps": steps}
            if case == "distill":
                job["method.teacher"] = base["coloring.target"].parent
            alone.append((folder / f"{case}-{name}", job))
            for stage in stages if name == "whole" else stages[-1:] * (case in STATEFUL):
                together.append(
                    (folder / f"{case}-{name}-{stage}", job | {"engine.zero_stage": stage})
                )
    run_jobs(images, alone)
    run_ranks(run_jobs, 2, images, together)
    return folder


def weights(folder):
    return {k: v for k, v in last_checkpoint(folder).items() if k.startswith("model/")}


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_under_zero_match_one_process(runs, case):
    alone = runs / f"{case}-whole"
    expected = [row["loss"] for row in read_metrics(alone / "metrics.jsonl")]
    assert len(expected) == 5
    for stage in CASES[case][1]:
        folder = runs / f"{case}-whole-{stage}"
        assert largest_gap(weights(folder), weights(alone)) < 1e-4
        losses = [row["loss"] for row in read_metrics(folder / "metrics.jsonl")]
        assert losses == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_ends_on_the_same_bits(runs, case):
    for layout in ["", f"-{CASES[case][1][-1]}"] if case in STATEFUL else [""]:
        ends = [last_checkpoint(runs / f"{case}-{name}{layout}") for name in ("whole", "parts")]
        assert largest_gap(*ends) == 0


def test_the_teacher_and_the_centre_move_and_are_stored(runs):
    checkpoints = sorted((runs / "dino-parts" / "checkpoints").iterdir())
    early, late = map(load_file, checkpoints)
    for name in ("centre", "teacher.network.1.0.weight", "prototypes.weight"):
        assert not torch.equal(early[f"model/method.{name}"], late[f"model/method.{name}"])


@pytest.mark.parametrize(
    ("name", "width", "weight"),
    [("simclr", 128, 5e-6), ("byol", 256, 2e-6), ("simsiam", 2048, 2e-7)],
)
def test_a_switch_brings_the_method_s_heads_and_keeps_the_recipe(name, width, weight):
    recipe, config = load_config("r18_in1k"), load_config("r18_in1k", ["--method.name", name])
    assert (config.train, config.data) == (recipe.train, recipe.data)
    assert (config.method.width, config.coloring.weight) == (width, weight)


def test_another_method_s_key_is_refused_by_name(images, tmp_path):
    outcome = train_tiny(
        images, tmp_path / "run", {"method.name": "simclr", "method.alpha": 1}, fails=True
    )
    assert "alpha is a setting of barlow, but the method is simclr" in outcome.err
    assert not (tmp_path / "run").exists()


def test_another_method_cannot_take_over_a_run(images, finished_run):
    outcome = train_tiny(images, finished_run, {"method.name": "simclr"}, fails=True)
    assert "method.name is barlow there and simclr here" in outcome.err


def test_wmse_fits_its_width_to_a_small_batch_unless_it_is_given(images, tmp_path):
    config = load_config("small_cpu", ["--method.name=wmse", "--train.batch_size=32"])
    assert (config.method.width, config.view_count) == (16, 4)
    outcome = train_tiny(images, tmp_path, {"method.name": "wmse", "method.width": 9}, fails=True)
    assert "twice as many samples" in outcome.err


def test_a_transformer_builds_its_target_trains_and_is_reported(images, finished_run, tmp_path):
    run = tmp_path / "run"
    assert train_tiny(images, run, small("dino") | TRANSFORMER).code == 0
    assert json.loads((run / "summary.json").read_text())["knn_top1"] > 50
    assert all(row["coloring"] > 0 for row in read_metrics(run / "metrics.jsonl"))
    assert dcfast("report", finished_run, run, "--out", tmp_path / "report.html").code == 0


def test_twins_train_an_encoder_each(runs):
    stored = weights(runs / "twins-whole")
    first, second = (
        stored[f"model/{n}.blocks.1.norm.weight"] for n in ("encoder", "second_encoder")
    )
    assert min((first - 1).abs().max(), (second - 1).abs().max(), (first - second).abs().max()) > 0


def test_the_auto_correlation_variant_has_two_views_and_a_symmetric_target(images, tmp_path):
    settings = {"method.correlation": "auto", "coloring.correlation": "auto"}
    assert tiny_config(images, tmp_path, settings).view_count == 2
    assert train_tiny(images, tmp_path, settings).code == 0
    matrix = ColoringTarget.load(tmp_path / "target.safetensors").dense()
    torch.testing.assert_close(matrix, matrix.T)


def test_a_decaying_weight_follows_a_cosine(images, base, tmp_path):
    assert train_tiny(images, tmp_path, base | {"coloring.decay": True}).code == 0
    rows = read_metrics(tmp_path / "metrics.jsonl")
    found = [(row["loss"] - row["whitening"]) / row["coloring"] for row in rows]
    assert [found[0], found[4], found[6]] == pytest.approx([0.01, 0.005, 0.0014645], rel=1e-2)
