"""A model's own configuration is followed, and a name means one thing."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

import dcfast as api
from dcfast.runs.weights import open_weights
from dcfast.settings import weights_source
from support.evaluating import scored
from support.export_docs import make_transform
from support.runs import dcfast, train_tiny
from support.weights import timm_folder

STILL = {"coloring.weight": 0, "eval.knn": False, "optimizer.lr": 1e-12, "train.epochs": 1}
STILL |= {"train.frozen_batchnorm": True}
NOISE = Image.fromarray(np.random.RandomState(0).randint(64, 192, (90, 130, 3), np.uint8))


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("timm/resnet18.a1_in1k", "resnet18.a1_in1k"),
        ("hf-hub:timm/resnet18.a1_in1k", "resnet18.a1_in1k"),
        ("hf_hub:timm/resnet18.newer_tag", "hf-hub:timm/resnet18.newer_tag"),
        ("facebook/dinov2-small", "hf-hub:facebook/dinov2-small"),
        ("hf-hub:here/model", "hf-hub:here/model"),
        ("module:Mine", "module:Mine"),
        ("resnet50", Path("resnet50")),
        ("resnet18.pth", Path("resnet18.pth")),
        ("here/gone", Path("here/gone")),
        ("runs/gone", Path("runs/gone")),
        ("gone/last.ckpt", Path("gone/last.ckpt")),
        ("./gone/model", Path("gone/model")),
        ("local-dir:here", Path("here")),
    ],
)
def test_what_a_name_means(text, meaning, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("here").mkdir(), Path("resnet50").mkdir()
    source = weights_source(text)
    assert source == (meaning if isinstance(meaning, str) else tmp_path / meaning)
    assert weights_source(str(source)) == source


def test_a_run_keeps_the_configuration_s_statistics_and_arguments(images, tmp_path):
    half = {"mean": [0.5] * 3, "std": [0.5] * 3}
    model = timm_folder(tmp_path / "model", "resnet18", card=half, output_stride=16, num_classes=5)
    train_tiny(images, tmp_path / "run", STILL | {"model.weights": tmp_path / "model"})
    out, batch = tmp_path / "out.safetensors", torch.randn(2, 3, 32, 32)
    assert dcfast("export", tmp_path / "run", "--format", "timm", "--out", out).code == 0
    with safe_open(out, "pt") as file:
        assert json.loads(file.metadata()["dcfast"])["timm"]["output_stride"] == 16
    for source in ("run", "model/model.safetensors"):
        encoder = api.load_encoder(tmp_path / source)
        torch.testing.assert_close(encoder(batch), model(batch))
        assert encoder.preprocess(Image.new("RGB", (40, 40), "white")).eq(1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pretrained_cfg": {"std": [0, 0, 0]}}, "its std cannot be 0"),
        ({"pretrained_cfg": {"input_size": "large"}}, "cannot be used"),
        ({"model_args": {"checkpoint_path": "other.pth"}}, "'checkpoint_path' is not an argument"),
        ({"model_args": {"wings": 2}}, "timm cannot build"),
        ({"architecture": "hf-hub:some/one"}, "no model named"),
    ],
)
def test_a_configuration_that_makes_no_sense_is_one_error(tmp_path, change, message):
    timm_folder(tmp_path, "test_resnet")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(api.UserError, match=message):
        open_weights(tmp_path, 32)


@pytest.mark.parametrize(
    ("name", "arguments", "size"),
    [("swin_tiny_patch4_window7_224", {"depths": [1, 1, 1, 1]}, 96), ("test_vit", {}, (48, 96))],
)
def test_weights_for_another_size_are_resized_as_timm_does(tmp_path, name, arguments, size):
    timm_folder(tmp_path, name, **arguments)
    peer = timm.create_model(f"local-dir:{tmp_path}", True, img_size=size, num_classes=0).eval()
    stored = open_weights(tmp_path / "model.safetensors", size)
    batch = torch.randn(2, *stored.spec.image_shape)
    for network in (stored.network, stored.spec.restore(stored.network.state_dict())):
        torch.testing.assert_close(network(batch), peer(batch))


def assert_prepares_as(preprocess, card):
    """Pillow rounds to whole levels. On this noise, another filter or crop is much further."""
    keys = ("input_size", "interpolation", "crop_mode", "crop_pct", "mean", "std")
    theirs = timm.data.create_transform(**{key: card[key] for key in keys})(NOISE)
    assert (preprocess(NOISE) - theirs).abs().mean() * 255 * max(card["std"]) < 0.5


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_timm_s_interpolation_and_crop_mode_are_followed(tmp_path, mode, interpolation):
    card = {"interpolation": interpolation, "crop_mode": mode, "crop_pct": 0.92}
    card |= {"input_size": [3, 64, 64], "mean": [0.4] * 3, "std": [0.3] * 3}
    timm_folder(tmp_path, "test_resnet", card=card)
    settings = {"data.fit": "crop"} if mode == "center" else {}
    assert_prepares_as(api.load_encoder(tmp_path, settings=settings).preprocess, card)
    if mode != "center":
        out = tmp_path / "out.safetensors"
        assert dcfast("export", tmp_path, "--format", "timm", "--out", out).code == 0
        assert_prepares_as(api.load_encoder(out).preprocess, card)
        with safe_open(out, "pt") as file:
            record = json.loads(file.metadata()["dcfast"])
        assert_prepares_as(make_transform(record["spec"]), card)
        assert_prepares_as(make_transform(record["spec"]), record["timm"]["pretrained_cfg_overlay"])


def test_weights_by_name_bring_their_interpolation_to_an_evaluation(images, tmp_path, monkeypatch):
    create, name = timm.create_model, "resnet18.tv_in1k"
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **k: create(name, **k))
    card = timm.get_pretrained_cfg(name).to_dict()
    assert card["interpolation"] == "bilinear"
    assert_prepares_as(api.load_encoder(name, settings={"data.fit": "crop"}).preprocess, card)
    scored("linear", name, tmp_path, {"data.root": images, "data.image_size": 32, "eval.steps": 1})
    assert "head.weight" in load_file(tmp_path / "linear.safetensors")
    with safe_open(tmp_path / "linear.safetensors", "pt") as file:
        assert json.loads(file.metadata()["dcfast"])["spec"]["interpolation"] == "bilinear"
