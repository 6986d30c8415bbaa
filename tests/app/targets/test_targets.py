import math
import shutil

import pytest
import torch

from dcfast.artifacts.metrics import read_metrics
from dcfast.config.parts import Feeding, TargetStage
from dcfast.data import open_data
from dcfast.loading import training_loader
from dcfast.models.collapse import effective_rank
from dcfast.runtime.world import World
from dcfast.targets.build import correlate
from dcfast.targets.statistics import describe
from dcfast.targets.task import VaeTask
from dcfast_kernels import ColoringTarget, reference
from support.runs import dcfast, snapshot, tiny_config, tiny_flags, train_tiny, write_images


def make_target(images, folder, settings=None):
    return dcfast("target", "--cfg", "small_cpu", *tiny_flags(images, folder, settings))


def test_the_stage_runs_alone_and_says_what_made_the_target(images, finished_run, tmp_path):
    outcome = make_target(images, tmp_path)
    target = ColoringTarget.load(tmp_path / "target.safetensors")
    matrix = target.dense()
    assert f"norm {matrix.norm():.4g}, mean diagonal {matrix.diagonal().mean():.3f}" in outcome.out
    assert "effective rank" in outcome.out
    assert target.provenance["images"] == 64
    assert target.provenance["settings"]["target.epochs"] == 1
    assert torch.equal(matrix, ColoringTarget.load(finished_run / "target.safetensors").dense())
    assert not (tmp_path / "metrics.jsonl").exists()

    # Settings that had no part in the target may still change, and the others may not.
    assert (
        "target.kl_weight" in train_tiny(images, tmp_path, {"target.kl_weight": 1}, fails=True).err
    )
    outcome = train_tiny(images, tmp_path, {"train.epochs": 1})
    assert outcome.code == 0
    assert "target 1/" not in outcome.out


def test_trained_vaes_give_a_target_with_signal(tmp_path):
    images = write_images(tmp_path / "images", train=64)
    outcome = make_target(images, tmp_path, {"target.epochs": 2, "target.lr": 0.03})
    rows = read_metrics(tmp_path / "target_metrics.jsonl")
    assert rows[-1]["reconstruction"] < 0.7 * rows[0]["reconstruction"]
    assert "no signal" not in outcome.out


def test_a_target_with_no_signal_is_reported(images, tmp_path):
    ColoringTarget(torch.zeros(20, 20)).save(tmp_path / "E.safetensors")
    outcome = train_tiny(images, tmp_path / "run", {"coloring.target": tmp_path / "E.safetensors"})
    assert "warning: The target carries no signal" in outcome.out


def test_signal_is_told_from_chance():
    first, other = torch.randn(2, 500, 30, generator=torch.Generator().manual_seed(0))
    shared = first[:, :1]
    for views, auto, expected in [
        ((first, other), False, False),
        ((first + shared, other + shared), False, True),
        ((first,), True, False),
        ((first + shared,), True, True),
    ]:
        target = ColoringTarget(reference.correlation(*views))
        assert describe(target, 500, auto=auto)["has_signal"] == expected


def test_effective_rank_by_hand():
    assert effective_rank(torch.eye(5)) == pytest.approx(5)
    assert effective_rank(torch.diag(torch.tensor([2.0, -1, 1, 0]))) == pytest.approx(math.sqrt(8))
    assert effective_rank(torch.zeros(3, 3)) == 0


def test_e_covers_every_image_once(images, tmp_path):
    # With views that draw nothing at random, a sample's latents are known beforehand.
    plain = {"views.flip": 0, "views.jitter": 0, "views.gray": 0, "views.crop_scale": "1,1"}
    config = tiny_config(images, tmp_path, plain | {"train.batch_size": 24})
    whole = tiny_config(images, tmp_path, plain | {"train.batch_size": 64})
    split, world = open_data(config.data).train, World()
    vaes = VaeTask(TargetStage.of(config), world).eval()
    (batch,) = training_loader(Feeding.of(whole), split, world, views=2).epoch(config.target.epochs)
    expected = reference.correlation(*(z.double() for z in vaes.latents(batch.views)))
    found = correlate(
        vaes,
        TargetStage.of(config),
        split,
        training_loader(Feeding.of(config), split, world, views=2),
        world,
    )
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=0)


def test_a_target_can_be_stored_as_factors(images, tmp_path):
    train_tiny(images, tmp_path, {"target.rank": 3})
    target = ColoringTarget.load(tmp_path / "target.safetensors")
    assert target.rank == 3
    assert 0 < target.truncation_error < 1
    recorded = target.provenance["statistics"]["effective_rank"]
    assert recorded == pytest.approx(effective_rank(target.dense()), rel=1e-4)


def test_a_built_target_is_factored_unasked_and_a_given_one_never(images, tmp_path):
    wide = {"coloring.width": 256}
    assert "stored whole" in make_target(images, tmp_path / "a", wide | {"target.rank": 0}).out
    path = tmp_path / "a/target.safetensors"
    whole = ColoringTarget.load(path).dense()

    outcome = make_target(images, tmp_path / "b", wide)
    target = ColoringTarget.load(tmp_path / "b/target.safetensors")
    assert f"stored as factors of rank {target.rank}," in outcome.out
    assert (target.dense() - whole).norm() < 1e-3 * whole.norm()

    train_tiny(images, tmp_path / "c", wide | {"coloring.target": path, "train.epochs": 1})
    given = ColoringTarget.load(tmp_path / "c/target.safetensors")
    assert given.rank is None
    assert torch.equal(given.dense(), whole)


def test_a_run_keeps_to_the_target_that_it_started_with(images, finished_run, tmp_path):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    ColoringTarget(torch.eye(20)).save(tmp_path / "other.safetensors")
    before = snapshot(folder)
    outcome = train_tiny(
        images, folder, {"coloring.target": tmp_path / "other.safetensors"}, fails=True
    )
    assert "holds a different run: its target is not the one in coloring.target" in outcome.err
    assert snapshot(folder) == before

    for name in ("target.safetensors", "summary.json"):
        (folder / name).unlink()
    assert "a new one would change the run" in train_tiny(images, folder, fails=True).err
