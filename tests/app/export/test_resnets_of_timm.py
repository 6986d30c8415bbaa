"""A ResNet that timm built goes to torchvision and detectron2, if they compute the same."""

import json

import pytest
import torch
import torchvision
import yaml
from safetensors import safe_open
from safetensors.torch import load_file

from dcfast.export.detectron2_file import detectron2_settings
from dcfast.runs.encoder_file import load_encoder_file
from support.evaluating import refusal, write_encoder
from support.runs import dcfast


def export(source, form, out):
    return dcfast("export", source, "--format", form, "--out", out)


@pytest.mark.parametrize("name", ["timm/resnet18", "resnet34", "resnext50_32x4d"])
@torch.no_grad()
def test_torchvision_loads_it_strictly_and_gives_its_features(name, tmp_path):
    # Small images set `small_stem`, which changes nothing in timm's ResNets.
    source, out = write_encoder(tmp_path / "encoder", name, small_stem=True), tmp_path / "out"
    assert export(source, "torchvision", out).code == 0
    with safe_open(out, "pt") as file:
        arguments = json.loads(file.metadata()["dcfast"])["torchvision"]
    assert arguments == {"name": name.removeprefix("timm/")}
    model = torchvision.models.get_model(**arguments).eval()
    model.fc = torch.nn.Identity()
    model.load_state_dict(load_file(out))
    images = torch.randn(2, 3, 64, 48)
    torch.testing.assert_close(model(images), load_encoder_file(source).network(images))


def test_detectron2_is_told_its_shape(tmp_path):
    source = write_encoder(tmp_path / "encoder", "resnet34")
    assert export(source, "detectron2", tmp_path / "out.pkl").code == 0
    resnet = yaml.safe_load((tmp_path / "out.yaml").read_text())["MODEL"]["RESNETS"]
    assert (resnet["DEPTH"], resnet["RES2_OUT_CHANNELS"]) == (34, 64)

    spec, keys = load_encoder_file(source).spec, ("DEPTH", "NUM_GROUPS", "WIDTH_PER_GROUP")
    for name, shape in {"wide_resnet50_2": [50, 1, 128], "resnext101_32x8d": [101, 32, 8]}.items():
        with torch.device("meta"):
            settings = detectron2_settings(torchvision.models.get_model(name), spec)
        assert [settings[f"MODEL.RESNETS.{key}"] for key in keys] == shape
        assert settings["MODEL.RESNETS.RES2_OUT_CHANNELS"] == 256


def test_one_that_would_load_and_compute_something_else_is_refused(tmp_path):
    source = write_encoder(tmp_path / "encoder", "resnetblur18")
    plain = torchvision.models.resnet18()
    plain.fc = torch.nn.Identity()
    plain.load_state_dict(load_file(source))
    for form in ("torchvision", "detectron2"):
        assert "compute something else" in refusal(export(source, form, tmp_path / "out"))
    assert list(tmp_path.iterdir()) == [source]
    assert export(source, "timm", tmp_path / "out").code == 0


def test_one_of_another_shape_is_refused(tmp_path):
    source = write_encoder(tmp_path / "encoder", "test_resnet")
    assert "--format timm" in refusal(export(source, "torchvision", tmp_path / "out"))
