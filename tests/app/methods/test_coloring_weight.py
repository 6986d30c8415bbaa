"""The default λ keeps coloring's share, and a λ that is given is used as it is."""

import json

import pytest
import torch

from dcfast.artifacts.metrics import read_metrics
from dcfast.config import load_config, to_toml
from dcfast.config.parts import Networks
from dcfast.pretraining.task import PretrainTask
from dcfast.runtime.world import World
from dcfast_kernels import ColoringTarget
from support.runs import assert_refused, flags, train_tiny

# The mean square of E's entries in `small_cpu` on CIFAR-10.
TUNED = 0.108


def target_of(width, mean_square):
    signs = torch.randn(2, width, 1, generator=torch.Generator().manual_seed(0)).sign()
    return ColoringTarget.from_factors(signs[0] * mean_square**0.5, signs[1])


def task_of(width, mean_square, settings=None):
    settings = {"coloring.width": width, "train.batch_size": 128, **(settings or {})}
    config = load_config("small_cpu", flags(settings))
    return PretrainTask(Networks.of(config), target_of(width, mean_square), World())


def first_shares(width, mean_square, settings=None):
    """Coloring beside the method: in the first loss, and in the first layer's gradient."""
    task = task_of(width, mean_square, settings)
    draws = torch.randn(3, 128, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    terms = task.losses(task(*(draws[0] + draws[1:])))
    coloring = task.coloring.weight * terms["coloring"]
    parts = coloring, terms["loss"] - coloring
    weight = next(p for p in task.encoder.parameters() if p.ndim == 4 and p.requires_grad)
    gradients = [torch.autograd.grad(part, weight, retain_graph=True)[0].norm() for part in parts]
    return (parts[0] / parts[1]).item(), (gradients[0] / gradients[1]).item()


@pytest.mark.parametrize("name", ["barlow", "simclr"])
@pytest.mark.parametrize("mean_square", [TUNED, 4 * TUNED])
@pytest.mark.parametrize(("width", "head"), [(128, 128), (2048, 2048), (128, 1024)])
def test_the_share_of_the_loss_holds_at_any_width_and_for_a_stronger_target(
    name, width, head, mean_square
):
    tuned, _ = first_shares(512, TUNED, {"method.name": name, "method.width": 512})
    share, _ = first_shares(width, mean_square, {"method.name": name, "method.width": head})
    assert 1 / 1.5 < share / tuned < 1.5


@pytest.mark.parametrize("mean_square", [0, TUNED / 50])
@pytest.mark.parametrize("width", [128, 1024])
def test_the_share_of_the_gradient_holds_for_a_weaker_target(width, mean_square):
    share = first_shares(width, mean_square, {"method.width": width})[1]
    assert 1 / 2 < share / first_shares(512, TUNED)[1] < 2


def test_small_cpu_stays_where_it_was_tuned():
    assert task_of(512, TUNED).coloring.peak_weight == pytest.approx(5e-4, rel=0.01)


def test_a_weight_that_is_given_is_not_scaled_even_if_it_is_the_default(tmp_path):
    assert task_of(64, 0.5, {"coloring.weight": 5e-4}).coloring.peak_weight == 5e-4
    path, record = tmp_path / "mine.toml", to_toml(load_config("small_cpu"))
    path.write_text(record, encoding="utf-8")
    assert load_config(str(path)).coloring.scale_weight
    assert not load_config(str(path), ["--coloring.weight=0.0005"]).coloring.scale_weight
    path.write_text(record.replace("\nweight = 0.0005", "\nweight = 0.5"), encoding="utf-8")
    assert not load_config(str(path)).coloring.scale_weight


def test_the_weight_in_use_is_reported_and_lasts_through_resuming(images, tmp_path):
    settings = {"eval.knn": False}
    train_tiny(images, tmp_path, settings | {"run.stop_after_steps": 3})
    fixed = train_tiny(images, tmp_path, settings | {"coloring.weight": 5e-4}, fails=True)
    assert_refused(fixed, "coloring.scale_weight is True there and False here")
    resumed = train_tiny(images, tmp_path, settings)
    weight = json.loads((tmp_path / "summary.json").read_text())["coloring_weight"]
    assert f"λ = {weight:g}." in resumed.out
    rows = read_metrics(tmp_path / "metrics.jsonl")
    used = [(row["loss"] - row["whitening"]) / row["coloring"] for row in rows]
    assert used == pytest.approx([weight] * 8, rel=1e-3)
