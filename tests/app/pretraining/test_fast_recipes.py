"""The recipes for speed, and what they brought: smaller views, no heads, and recalibrated norms."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dcfast import api
from dcfast.config import load_config
from dcfast.config.parts import Feeding
from dcfast.models.shallow import GRID, ShallowNet, average_over_grid
from dcfast.pretraining.recalibration import recalibrated
from dcfast.targets.build import power_law
from dcfast_loaders import open_dataset
from support.ranks import run_ranks
from support.runs import (
    assert_refused,
    dcfast,
    flags,
    largest_gap,
    run_jobs,
    tiny_flags,
    train_tiny,
)

SMALLER = {"train.view_size": 20, "train.recalibrate_batchnorm": True}


@pytest.mark.parametrize("size", [(8, 8), (5, 7), (1, 3)], ids=str)
def test_the_grid_holds_the_means_of_equal_areas(size):
    maps = torch.randn(2, 3, *size)
    enlarged = F.interpolate(maps, scale_factor=GRID)
    expected = F.avg_pool2d(enlarged, size).permute(0, 2, 3, 1).flatten(1)
    torch.testing.assert_close(average_over_grid(maps), expected)


@pytest.mark.parametrize("channels", [1, 3, 13])
def test_only_colour_images_get_fixed_filters_and_flat_ones_a_gradient(channels):
    network = ShallowNet(channels)
    images = torch.cat([torch.zeros(1, channels, 17, 40), torch.randn(3, channels, 17, 40)])
    network(images).relu().sum().backward()
    assert network.edges.conv.weight.requires_grad == (channels != 3)
    assert all(weight.grad.isfinite().all() for weight in network.parameters())


def test_the_power_law_is_a_correlation_whose_eigenvalues_fall_as_1_over_n():
    matrix = power_law(256, seed=0).double()
    torch.testing.assert_close(matrix.diagonal(), torch.ones(256).double(), rtol=0, atol=1e-5)
    spectrum = torch.linalg.eigvalsh(matrix).flip(0)
    slope, _ = np.polyfit(np.log(np.arange(1, 257)), spectrum.log(), 1)
    assert slope == pytest.approx(-1, abs=0.05)


def test_views_are_smaller_and_grow_only_to_that_size():
    settings = {"data.image_size": "64,128", "train.view_size": 48, "train.start_size": 24}
    feeding = Feeding.of(load_config("small_cpu", flags(settings | {"train.epochs": 4})))
    assert [spec.size for spec in feeding.view_specs()] == [(48, 96)] * 2
    assert [feeding.size_in_epoch(epoch)[0] for epoch in range(4)] == [24, 32, 40, 48]


def test_recalibrated_norms_hold_the_statistics_of_the_plain_images(images, tmp_path):
    """One batch holds all the images, and the VAEs take the smaller views."""
    train_tiny(images, tmp_path, SMALLER | {"train.batch_size": 64, "optimizer.name": "muon"})
    encoder = api.load_encoder(tmp_path)
    pixels = torch.stack([encoder.preprocess(path) for path in (images / "train").rglob("*.png")])
    first = encoder.blocks[0]
    variance, mean = torch.var_mean(first.conv(pixels), (0, 2, 3))
    torch.testing.assert_close(first.norm.running_mean, mean, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(first.norm.running_var, variance, rtol=1e-4, atol=1e-5)


def test_a_norm_that_its_module_keeps_frozen_is_not_recalibrated(images):
    norm, config = torch.nn.BatchNorm2d(3).eval(), load_config("small_cpu")
    norm.running_mean += 3
    norm.train = lambda mode: norm
    split, cpu = open_dataset(images).train, torch.device("cpu")
    kept = recalibrated(torch.nn.Sequential(norm), Feeding.of(config), split, cpu)
    assert kept[0].running_mean.tolist() == [3] * 3


def test_many_views_with_no_heads_agree_on_two_ranks(images, tmp_path):
    settings = SMALLER | {"optimizer.name": "lars", "eval.knn": False, "target.kind": "power_law"}
    settings |= {"method.correlation": "auto", "method.views": 3, "method.local_views": 2}
    settings |= {"method.layers": 0, "method.width": 512, "run.stop_after_steps": 3}
    settings |= {"coloring.correlation": "auto", "coloring.layers": 0, "coloring.width": 128}
    run_jobs(images, [(tmp_path / "alone", settings)])
    run_ranks(run_jobs, 2, images, [(tmp_path / "two", settings | {"engine.zero_stage": 2})])
    alone, two = (
        api.load_encoder(tmp_path / name / "encoder.safetensors") for name in ("alone", "two")
    )
    assert largest_gap(alone.state_dict(), two.state_dict()) < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method.layers": 0}, "its width must be 512, and not 24"),
        ({"coloring.layers": 0}, "its width must be 128, and not 20"),
        ({"train.view_size": 40}, "train.view_size is 40, which is more than data.image_size"),
        ({"train.view_size": 20, "train.start_size": 24}, "more than train.view_size, 20"),
        ({"method.views": 3, "method.shared": False}, "shared is false, so views must be 2"),
    ],
)
def test_settings_that_do_not_fit_are_refused(images, tmp_path, settings, message):
    words = tiny_flags(images, tmp_path / "run", settings)
    assert_refused(dcfast("train", "--cfg=small_cpu", *words), message)
    assert not (tmp_path / "run").exists()


def test_r18_cifar10_fast_takes_a_step(images, tmp_path):
    settings = {"data.root": images, "run.dir": tmp_path, "train.batch_size": 8, "eval.knn": False}
    settings |= {"model.stem": "standard", "run.stop_after_steps": 1}
    assert dcfast("train", "--cfg=r18_cifar10_fast", *flags(settings)).code == 0
    row = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert row["loss"] > row["whitening"] > 0


@pytest.mark.long
def test_small_fast_learns_on_cifar_and_exports(cifar10_subset, tmp_path):
    """Chance is 10%, and `small_cpu` scores 58.5 after twenty times as long."""
    summary = api.pretrain(cifar10_subset, tmp_path / "run", recipe="small_fast")
    assert summary["knn_top1"] > max(66, summary["knn_top1_untrained"] + 10)
    outcome = dcfast("export", tmp_path / "run", "--format=onnx", "--out", tmp_path / "graph.onnx")
    assert outcome.code == 0, outcome.err
    assert "takes only" not in outcome.out
