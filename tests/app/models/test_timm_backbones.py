import json

import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from dcfast.models.backbone import Tap
from dcfast.models.timm_backbone import build_timm
from dcfast.models.vae import Vae
from dcfast.runs.encoder_file import open_encoder
from support.runs import dcfast, train_tiny


@pytest.mark.parametrize(
    "name", ["test_vit", "test_resnet", "test_convnext", "test_efficientnet", "test_mambaout"]
)
def test_a_tap_is_timm_s_own_stage_and_its_vae_uses_every_weight(name):
    encoder = build_timm(name, 64, 3, small_stem=True).eval()
    layer, images = encoder.find_tap(None), torch.randn(2, 3, 64, 64)
    vae = Vae(encoder, layer, 6, (3, 64, 64))
    error, _ = vae(images, torch.randn(2, 6))
    torch.autograd.grad(error.sum(), list(vae.parameters()))  # Raises for a weight left unused.

    _, (expected,) = encoder.forward_intermediates(images, indices=[layer.number - 1])
    tap = Tap(encoder, layer)
    assert encoder(images).shape == (2, encoder.feature_width)
    torch.testing.assert_close(tap.take(), expected.mean((2, 3)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.backbone": "resnet_18"}, "such as 'resnet18'"),
        ({"model.backbone": "hf-hub:timm/resnet18.a1_in1k"}, "the name of a timm model"),
        ({"model.backbone": "test_vit", "coloring.tap": 7}, "layers 1 to 6"),
        (
            {
                "model.backbone": "test_vit",
                "model.stem": "standard",
                "data.image_size": 16,
                "coloring.tap": "x",
            },
            "coloring.tap",
        ),
        ({"model.backbone": "gmlp_ti16_224", "train.start_size": 16}, "does not fit this run"),
    ],
)
def test_an_encoder_that_does_not_fit_is_refused_before_any_work(
    images, tmp_path, settings, message
):
    outcome = train_tiny(images, tmp_path / "run", settings, fails=True)
    assert (outcome.code, message in outcome.err) == (1, True), outcome.err
    assert not (tmp_path / "run").exists()


def test_an_exported_transformer_opens_in_plain_timm(images, tmp_path):
    run, out = tmp_path / "run", tmp_path / "vit.safetensors"
    settings = {"model.backbone": "test_vit", "train.activation_checkpointing": True}
    train_tiny(images, run, settings)
    assert dcfast("export", run, "--format", "timm", "--out", out).code == 0
    with safe_open(out, "pt") as file:
        plain = timm.create_model(**json.loads(file.metadata()["dcfast"])["timm"]).eval()
    plain.load_state_dict(load_file(out))
    batch = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(plain(batch), open_encoder(run).network(batch))
    refused = dcfast("export", run, "--format", "torchvision", "--out", tmp_path / "other")
    assert "no model that can hold" in refused.err
