"""Starting from weights, learning from a teacher, and the recipe that dcfast chooses itself."""

import json
import os
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy import stats

import dcfast as api
from dcfast.artifacts.metrics import read_metrics
from dcfast.pretraining import teacher as teachers
from dcfast.pretraining.comparison import compare
from dcfast.pretraining.resolve import Program, choose_settings
from dcfast.runs.weights import open_weights
from dcfast.runtime.world import World
from support.runs import (
    assert_refused,
    dcfast,
    flags,
    largest_gap,
    last_checkpoint,
    snapshot,
    train_tiny,
    write_images,
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DCFAST_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def distill(finished_run, tmp_path):
    teacher = shutil.copy(finished_run / "encoder.safetensors", tmp_path / "teacher.safetensors")
    return {"method.name": "distill", "method.teacher": teacher, "eval.knn": False}


def test_the_targets_are_the_teacher_s_features_standardised(images, distill, tmp_path):
    mild = {"views.crop_scale": "0.8,1", "views.jitter": 0, "views.gray": 0, "optimizer.lr": 0.03}
    train_tiny(images, tmp_path / "run", distill | mild | {"train.epochs": 6})
    features = api.embed(distill["method.teacher"], images / "train")[0]
    varied = features.std(0) > 0.2 * features.std(0).mean()
    found = load_file(tmp_path / "run/teacher_features.safetensors")["values"].float().numpy()
    # The teacher's features are kept in float16 before they are standardised.
    np.testing.assert_allclose(found[:, varied], stats.zscore(features[:, varied]), atol=0.03)
    losses = [row["distillation"] for row in read_metrics(tmp_path / "run/metrics.jsonl")]
    assert np.mean(losses[-4:]) < 0.7 * losses[0]
    assert dcfast("report", tmp_path / "run", "--out", tmp_path / "report.html").code == 0


def test_the_teacher_sees_each_image_once_whatever_stops_or_moves(
    images, distill, tmp_path, monkeypatch
):
    def store_one_part(*arguments):
        store(*arguments)
        raise OSError(5, "Input/output error")

    store = teachers._store
    with monkeypatch.context() as patch:
        patch.setattr("dcfast.evaluation.features.MAX_BATCH", 24)
        patch.setattr(teachers, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(teachers, "_store", store_one_part)
        train_tiny(images, tmp_path / "run", distill, fails=True)
    assert (
        "24 images are in its cache, and 40 are left"
        in train_tiny(images, tmp_path / "run", distill).out
    )

    moved = shutil.copytree(images, tmp_path / "moved")
    shutil.copy(images / "val/class0/0.png", moved / "train/class0/0.png")
    shutil.copy(images / "train/class1/0.png", moved / "train/class1/1.png")  # A twin is cached.
    shutil.rmtree(moved / "val")
    assert (
        "63 images are in its cache, and 1 are left"
        in train_tiny(moved, tmp_path / "b", distill).out
    )
    other = distill | {"method.teacher_size": 24}
    assert "0 images are in its cache" in train_tiny(images, tmp_path / "c", other).out


def test_a_run_resumes_with_neither_its_teacher_nor_the_cache(images, distill, tmp_path):
    train_tiny(images, tmp_path / "whole", distill)
    train_tiny(images, tmp_path / "parts", distill | {"run.stop_after_steps": 3})
    distill["method.teacher"].unlink()
    shutil.rmtree(tmp_path / "cache")
    train_tiny(images, tmp_path / "parts", distill)
    assert largest_gap(*(last_checkpoint(tmp_path / name) for name in ("whole", "parts"))) == 0


def test_other_teacher_features_are_refused(images, distill, tmp_path):
    train_tiny(images, tmp_path / "run", distill | {"run.stop_after_steps": 3})
    train_tiny(images, tmp_path / "other", distill | {"method.teacher_size": 24})
    shutil.copy(tmp_path / "other/teacher_features.safetensors", tmp_path / "run")
    outcome = train_tiny(images, tmp_path / "run", distill, fails=True)
    assert_refused(outcome, "is not the file that the run began with")


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
@pytest.mark.parametrize("library", ["torchvision", "timm"])
def test_a_plain_state_dict_gives_its_model_s_features(tmp_path, library, suffix):
    model = (
        torchvision.models.resnet18() if library == "torchvision" else timm.create_model("resnet34")
    )
    path = tmp_path / f"weights{suffix}"
    if suffix == ".pth":
        torch.save({"state_dict": {f"module.{k}": v for k, v in model.state_dict().items()}}, path)
    else:
        save_file(model.state_dict(), path)
    model.fc, batch = torch.nn.Identity(), torch.randn(2, 3, 32, 32)
    opened = open_weights(path, 32)
    assert not opened.spec.small_stem
    torch.testing.assert_close(opened.network(batch), model.eval()(batch))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer1.0.conv1.weight": None}, "layer1.0.conv1.weight is missing"),
        ({"extra.weight": torch.ones(1)}, "the encoder has no extra.weight"),
        ({"bn1.bias": torch.ones(3)}, "bn1.bias has the shape (3,), where (64,) is needed"),
    ],
    ids=["missing", "unknown", "shape"],
)
def test_a_key_that_does_not_fit_is_an_error(images, tmp_path, change, message):
    weights = torchvision.models.resnet18().state_dict() | change
    save_file({k: v for k, v in weights.items() if v is not None}, tmp_path / "w.safetensors")
    settings = {"model.weights": tmp_path / "w.safetensors", "model.backbone": "resnet18"}
    assert_refused(train_tiny(images, tmp_path / "run", settings, fails=True), message)
    assert not (tmp_path / "run").exists()


def test_a_checkpoint_that_holds_code_is_refused_and_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"state_dict": MakesAFolder()}, tmp_path / "weights.pth")
    with pytest.raises(api.UserError, match="holds more than tensors"):
        open_weights(tmp_path / "weights.pth", 32)
    assert not (tmp_path / "made").exists()


def test_pretrained_weights_move_a_tenth_as_fast_and_can_keep_their_statistics(
    images, finished_run, distill, tmp_path
):
    start = load_file(finished_run / "encoder.safetensors")
    settings = distill | {"model.weights": finished_run, "run.stop_after_steps": 1}
    settings |= {"optimizer.weight_decay": 0, "train.frozen_batchnorm": True}
    train_tiny(images, tmp_path / "run", settings)
    end, (row,) = (
        load_file(tmp_path / "run/encoder.safetensors"),
        read_metrics(tmp_path / "run/metrics.jsonl"),
    )
    # AdamW's first step moves a weight by its learning rate.
    moved = (end["blocks.2.conv.weight"] - start["blocks.2.conv.weight"]).abs().max()
    assert moved == pytest.approx(0.1 * row["lr"], rel=0.01)
    assert all(torch.equal(end[name], start[name]) for name in start if "running" in name)


@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (2, 0), (4, 0), (5, 0), (6, 0), (30, 8)])
def test_the_verdict_on_knn_agrees_with_mcnemar_s_exact_test(gained, lost):
    before = [0] * gained + [1] * lost + [1] * 200
    after = [1] * gained + [0] * lost + [1] * 200
    differs = gained > 0 and stats.binomtest(gained, gained + lost).pvalue < 0.05
    found = compare({"knn": before}, {"knn": after})
    assert found["verdict"] == ("better" if differs else "no better")
    assert found["knn"]["gain"] == pytest.approx(100 * (gained - lost) / len(before))
    assert found["knn"]["interval"][0] < found["knn"]["gain"] < found["knn"]["interval"][1]
    reverse = compare({"knn": after}, {"knn": before})
    assert reverse["verdict"] == ("worse" if differs else "no better")


def test_the_interval_covers_the_luck_of_the_labels_that_were_drawn():
    random = np.random.RandomState(0)

    def hits():
        table = random.rand(8, 600) < random.normal(0.8, 0.05, (8, 1))
        return {"few_labels": table.mean(0), "few_labels_by_draw": table.mean(1)}

    verdicts = [compare(hits(), hits())["verdict"] for _ in range(400)]
    assert 0.93 < verdicts.count("no better") / 400 < 0.99


def test_a_run_that_learns_nothing_says_so(images, finished_run, distill, tmp_path):
    settings = distill | {"model.weights": finished_run, "optimizer.encoder_lr_scale": 0}
    settings |= {"train.frozen_batchnorm": True, "eval.knn": True}
    assert "is no better than" in train_tiny(images, tmp_path / "run", settings).out
    comparison = json.loads((tmp_path / "run/summary.json").read_text())["comparison"]
    assert [comparison[name]["gain"] for name in ("knn", "few_labels")] == [0, 0]
    assert comparison["knn"]["start"] == api.evaluate("knn", finished_run, out=tmp_path)["top1"]
    assert "is no better than" in train_tiny(images, tmp_path / "run", settings).out
    assert dcfast("report", tmp_path / "run", "--out", tmp_path / "page.html").code == 0
    assert "is no better than" in (tmp_path / "page.html").read_text()


def test_no_output_may_replace_a_file_of_the_run(images, distill, tmp_path):
    run = tmp_path / "run"
    train_tiny(images, run, distill | {"model.weights": distill["method.teacher"]})
    before = snapshot(run)
    for path in filter(Path.is_file, run.rglob("*")):
        assert dcfast("report", run, "--out", path, "--force").code != 0, path
    assert snapshot(run) == before


def test_the_cache_keeps_each_precision_apart(images, distill, tmp_path):
    for precision in ("bf16", "fp32"):
        settings = distill | {"train.precision": precision, "run.stop_after_steps": 1}
        assert (
            ": 0 images are in its cache" in train_tiny(images, tmp_path / precision, settings).out
        )


def chosen(flags, world=None):
    return choose_settings(None, flags, Program(), world or World()).model_dump()


def test_the_default_follows_the_folder_s_whole_name_and_the_given_length(images, tmp_path):
    root = shutil.copytree(images, tmp_path / "photos.v2")
    tables = chosen({"data.root": str(root), "train.epochs": 2})
    assert (tables["run"]["dir"], tables["train"]["warmup_epochs"]) == (
        Path("runs/photos.v2").absolute(),
        0.2,
    )


@pytest.mark.parametrize(("side", "size"), [(32, 96), (64, 128), (150, 144), (400, 224)])
def test_large_images_keep_the_size_that_the_weights_know(tmp_path, side, size):
    root = write_images(tmp_path / "images", classes=2, train=2, val=1, size=side)
    assert chosen({"data.root": str(root)})["data"]["image_size"] == size


@pytest.mark.parametrize(("count", "scale"), [(120, 0.012), (500, 0.1), (1100, 0.4)])
def test_few_images_move_the_encoder_more_slowly(tmp_path, count, scale):
    root = write_images(tmp_path / "images", classes=2, train=count // 2, val=1, size=8)
    tables = chosen({"data.root": str(root)})
    assert tables["optimizer"]["encoder_lr_scale"] == scale


@pytest.mark.parametrize(("rank", "size", "epochs"), [(256, 128, 6), (0, 160, 15)])
def test_an_adapter_shortens_the_schedule(tmp_path, rank, size, epochs):
    root = write_images(tmp_path / "images", classes=2, train=300, val=1, size=80)
    tables = chosen({"data.root": str(root), "adapter.rank": rank})
    assert (tables["data"]["image_size"], tables["train"]["epochs"]) == (size, epochs)
    assert bool(tables["train"]["frozen_stages"]) == bool(rank)


def test_transparency_is_no_band_that_needs_every_stage_trained(tmp_path):
    root = write_images(tmp_path / "images", classes=2, train=2, val=1)
    Image.new("RGBA", (32, 32)).save(root / "train/class0/clear.png")
    assert chosen({"data.root": str(root)})["train"]["frozen_stages"] == 0.6


@pytest.mark.parametrize("ranks", [1, 8])
def test_gpus_take_the_schedule_of_one_cpu(images, ranks):
    gpus = World(size=ranks, device=torch.device("cuda", 0))
    cpu, gpu = (chosen({"data.root": str(images)}, w) for w in (World(), gpus))
    for tables in (cpu, gpu):
        del tables["train"]["precision"]
    assert (gpu["train"], gpu["optimizer"]) == (cpu["train"], cpu["optimizer"])


@pytest.mark.parametrize(
    ("teacher", "side", "size"),
    [
        ("vit_small_patch14_dinov2.lvd142m", 150, 154),
        ("vit_small_patch16_224.dino", 150, 144),
        ("vit_small_patch32_224.augreg_in21k", 32, 128),
        ("swin_tiny_patch4_window7_224.ms_in1k", 150, 160),
        ("resnet18.a1_in1k", 150, 150),
    ],
)
def test_the_teacher_s_size_is_a_whole_number_of_its_own_patches(tmp_path, teacher, side, size):
    root = write_images(tmp_path / "images", classes=2, train=2, val=1, size=side)
    tables = chosen({"data.root": str(root), "method.teacher": teacher})
    assert tables["method"]["teacher_size"] == size


@pytest.mark.parametrize(("right", "verdict"), [(55, "better"), (69, "no better"), (90, "worse")])
def test_the_verdict_answers_to_the_start_at_its_own_size(right, verdict):
    def hits(count):
        return [1] * count + [0] * (100 - count)

    start = {"knn": hits(50), "own_size_knn": hits(right)}
    assert compare(start, {"knn": hits(70)})["verdict"] == verdict


def test_weights_that_are_given_as_a_backbone_are_pointed_to_their_setting(images, tmp_path):
    outcome = train_tiny(images, tmp_path, {"model.backbone": "resnet18.a1_in1k"}, fails=True)
    assert "give it as model.weights" in outcome.err


def test_with_no_recipe_the_choices_are_logged_stored_and_resumed(
    images, finished_run, distill, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    local = {"model.weights": finished_run, "method.teacher": distill["method.teacher"]}
    words = ["train", *flags({"data.root": images, "data.workers": 0, **local})]
    first = dcfast(*words, "--run.stop_after_steps", 2)
    assert first.code == 0, first.err
    stored = tomllib.loads((tmp_path / "runs" / images.name / "config.toml").read_text())
    for section, name in [("data", "image_size"), ("train", "batch_size"), ("train", "epochs")]:
        assert f"{section}.{name} = {stored[section][name]}" in first.out
    assert "Expect this run to take about" in first.out
    # Another machine would choose otherwise.
    monkeypatch.setattr("dcfast.pretraining.defaults._choose", None)
    assert "resuming after step 2" in dcfast(*words, "--run.stop_after_steps", 3).out


def test_with_no_network_it_says_how_to_give_local_weights(images, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    outcome = dcfast("train", "--data.root", images, "--run.dir", tmp_path / "run")
    assert_refused(outcome, "--model.weights FILE", "huggingface.co/timm/resnet18.a1_in1k")
    assert not (tmp_path / "run").exists()


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m"])
def test_timm_s_weights_by_name_and_as_the_hub_s_file_give_timm_s_features(name, tmp_path):
    from huggingface_hub import hf_hub_download

    size = {"img_size": 56} if "vit" in name else {}
    peer = timm.create_model(name, pretrained=True, num_classes=0, **size).eval()
    file = shutil.copy(hf_hub_download(f"timm/{name}", "model.safetensors"), tmp_path)
    batch = torch.randn(2, 3, 56, 56)
    for source in (name, tmp_path / file):
        torch.testing.assert_close(open_weights(source, 56).network(batch), peer(batch))


@pytest.mark.pretrained
def test_the_default_command_runs_and_exports_to_torchvision(tmp_path):
    images = write_images(tmp_path / "images", classes=2, train=4, val=2)
    outcome = dcfast("train", "--data.root", images, "--run.dir", tmp_path / "run")
    assert outcome.code == 0, outcome.err
    assert "linear probe, 5 labels a class" in outcome.out
    comparison = json.loads((tmp_path / "run/summary.json").read_text())["comparison"]
    settings = {"data.eval_crop": 1.0}
    alone = api.evaluate("knn", "resnet18.a1_in1k", data=images, settings=settings, out=tmp_path)
    assert alone["settings"]["data.image_size"] == 224
    own_size = comparison["own_size_knn"]
    assert (own_size["start"], own_size["end"]) == (alone["top1"], comparison["knn"]["end"])
    teacher = json.loads((tmp_path / "run/summary.json").read_text())["encoders"]["teacher"]
    assert (teacher["image_size"], round(teacher["megabytes"])) == (224, 87)
    out = tmp_path / "r18.safetensors"
    assert dcfast("export", tmp_path / "run", "--format", "torchvision", "--out", out).code == 0
    misfit = torchvision.models.resnet18().load_state_dict(load_file(out), strict=False)
    assert (misfit.missing_keys, misfit.unexpected_keys) == (["fc.weight", "fc.bias"], [])
