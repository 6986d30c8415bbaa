"""A module from a program is protected if it has been trained, and may also teach."""

import json
import re
from ast import literal_eval
from copy import deepcopy

import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file
from torch import nn

import dcfast
from dcfast.pretraining.given_module import has_learnt
from dcfast.runs.folder import RunFolder
from support.runs import TINY, largest_gap

QUICK = {"train.epochs": 2, "data.image_size": 32, "data.workers": 0, "method.teacher_size": 32}


class Net(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        first, second = nn.Conv2d(3, 16, 3, 2), nn.Conv2d(16, 24, 3, 2)
        self.layers = nn.Sequential(first, norm(16), nn.ReLU(), second, norm(24), nn.ReLU())

    def forward(self, images):
        return self.layers(images).mean((2, 3))


def trained(norm=nn.BatchNorm2d):
    """By plain torch, to tell an image's mean colour."""
    torch.manual_seed(0)
    network = Net(norm)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(60):
        colours = torch.randn(16, 3)
        images = colours[..., None, None] + torch.randn(16, 3, 8, 8)
        (network(images) - colours.repeat(1, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return network


def after_a_trial_pass():
    network = Net()
    network(torch.randn(4, 3, 16, 16))
    return network


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (trained, True),
        (lambda: trained(nn.Identity), True),
        (Net, False),
        (after_a_trial_pass, False),
        (lambda: nn.Sequential(nn.LazyConv2d(32, 3), nn.LazyBatchNorm2d()), False),
        (lambda: torchvision.models.resnet18(zero_init_residual=True), False),
        (torchvision.models.squeezenet1_1, False),
        (lambda: timm.create_model("test_vit"), False),
        (lambda: timm.create_model("test_convnext"), False),
    ],
)
def test_a_trained_module_is_told_from_a_new_one(build, expected):
    assert has_learnt(build()) == expected


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_small_patch14_dinov2.lvd142m"])
def test_real_weights_are_told_by_their_layers_alone(name):
    network = timm.create_model(name, pretrained=True)
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d | nn.LayerNorm):
            nn.init.ones_(norm.weight)
    assert has_learnt(network)


def test_a_trained_module_gets_what_its_weights_would_as_a_file(images, finished_run, tmp_path):
    module, given = trained(), {"settings": QUICK, "teacher": finished_run}
    start = deepcopy(module.state_dict())
    summary = dcfast.pretrain(images, tmp_path / "module", model=module, **given)
    dcfast.pretrain(
        images,
        tmp_path / "file",
        teacher=finished_run,
        settings=QUICK | {"model.weights": finished_run, "adapter.rank": 0},
    )
    ours, theirs = (RunFolder(tmp_path / name).read_config() for name in ("module", "file"))
    assert (ours.train, ours.optimizer, ours.views) == (
        theirs.train,
        theirs.optimizer,
        theirs.views,
    )
    assert (ours.train.frozen_batchnorm, ours.optimizer.encoder_lr_scale < 0.1) == (True, True)
    assert largest_gap(load_file(tmp_path / "module/initial_encoder.safetensors"), start) == 0
    assert 0 < largest_gap(module.state_dict(), start) < 0.01
    assert {"few_labels", "own_size_knn"} <= summary["comparison"].keys()


def test_a_new_instance_resumes_a_trained_module_s_run(images, finished_run, tmp_path):
    settings = QUICK | {"eval.knn": False}
    whole, resumed = trained(), Net()
    dcfast.pretrain(images, tmp_path / "a", model=whole, teacher=finished_run, settings=settings)
    stop = settings | {"run.stop_after_steps": 2}
    dcfast.pretrain(images, tmp_path / "b", model=trained(), teacher=finished_run, settings=stop)
    moved = (tmp_path / "b").rename(tmp_path / "moved")
    dcfast.pretrain(images, moved, model=resumed, teacher=finished_run, settings=settings)
    assert largest_gap(resumed.state_dict(), whole.state_dict()) == 0


def test_a_new_module_learns_at_the_full_rate_and_its_start_is_kept(images, tmp_path):
    module = Net()
    start = deepcopy(module.state_dict())
    settings = TINY | {"coloring.weight": 0, "eval.knn": False}
    for steps in (2, 0):
        stop = {"run.stop_after_steps": steps}
        dcfast.pretrain(
            images, tmp_path, recipe="small_cpu", model=module, settings=settings | stop
        )
    assert RunFolder(tmp_path).read_config().optimizer.encoder_lr_scale == 1
    assert largest_gap(load_file(tmp_path / "initial_encoder.safetensors"), start) == 0


class Stop(Exception):
    pass


def failing_once_at(call):
    calls = 0

    def transform(images):
        nonlocal calls
        calls += 1
        if calls == call:
            raise Stop
        return images

    return transform


@pytest.mark.parametrize(
    ("first", "second", "call", "scale"),
    [(trained, Net, 1, 1), (Net, trained, 1, 0.1), (Net, Net, 5, 1)],
)
def test_a_run_that_failed_unsaved_starts_from_the_module_of_its_next_call(
    images, tmp_path, first, second, call, scale
):
    # E is bound to the normalisation, which a trained module would otherwise bring.
    settings = TINY | {"eval.knn": False, "model.stem": "standard"}
    settings |= {"data.mean": [0.5] * 3, "data.std": [0.25] * 3}
    given = {"recipe": "small_cpu", "settings": settings, "transform": failing_once_at(call)}
    with pytest.raises(dcfast.UserError, match="Stop"):
        dcfast.pretrain(images, tmp_path, model=first(), **given)
    assert (tmp_path / "target.safetensors").exists()
    module = second()
    start = deepcopy(module.state_dict())
    dcfast.pretrain(images, tmp_path, model=module, **given)
    assert RunFolder(tmp_path).read_config().optimizer.encoder_lr_scale == scale
    assert largest_gap(load_file(tmp_path / "initial_encoder.safetensors"), start) == 0


def test_another_run_s_settings_do_not_bring_its_module(images, tmp_path):
    settings = TINY | {"coloring.weight": 0, "eval.knn": False}
    dcfast.pretrain(images, tmp_path / "a", recipe="small_cpu", model=trained(), settings=settings)
    module = Net()
    start = deepcopy(module.state_dict())
    for steps in (2, 0):
        stop = {"run.stop_after_steps": steps}
        recipe = tmp_path / "a/config.toml"
        dcfast.pretrain(images, tmp_path / "b", recipe=recipe, model=module, settings=stop)
    assert largest_gap(load_file(tmp_path / "b/initial_encoder.safetensors"), start) == 0
    assert RunFolder(tmp_path / "b").read_config().optimizer.encoder_lr_scale == 1


@pytest.mark.parametrize("kind", ["lazy", "dcfast's own"])
def test_other_kinds_of_module_train_with_coloring(images, finished_run, tmp_path, kind):
    lazy = nn.Sequential(Net(), nn.LazyLinear(32))
    module = lazy if kind == "lazy" else dcfast.load_encoder(finished_run)
    settings = TINY | {"eval.knn": False}
    summary = dcfast.pretrain(images, tmp_path, recipe="small_cpu", model=module, settings=settings)
    assert summary["target"] is not None
    assert largest_gap(module.state_dict(), load_file(tmp_path / "encoder.safetensors")) == 0


def test_a_run_takes_only_its_own_teacher_and_goes_on_only_from_python(images, tmp_path):
    def call(teacher, settings, out=tmp_path / "run"):
        settings = TINY | {"eval.knn": False, "method.teacher_size": 32} | settings
        return dcfast.pretrain(
            images, out, recipe="small_distill", teacher=teacher, settings=settings
        )

    call(trained(), {"run.stop_after_steps": 2})
    with pytest.raises(dcfast.UserError, match="another teacher"):
        call(Net(), {})
    assert call(trained(), {})["finished"]
    with pytest.raises(dcfast.UserError, match="Repeat this call") as refusal:
        call(trained(), {"train.epochs": TINY["train.epochs"] + 1})
    out, settings = re.search("out=(.*), and these settings too: (.*)", str(refusal.value)).groups()
    assert call(trained(), literal_eval(settings), literal_eval(out))["finished"]


def test_a_module_that_is_not_finite_is_refused_and_left_as_it_is(images, tmp_path):
    module = trained()
    module.layers[0].weight.data[0, 0, 0, 0] = torch.nan
    with pytest.raises(dcfast.UserError, match=r"not finite, in .*layers\.0\.weight"):
        dcfast.pretrain(images, tmp_path / "run", recipe="small_cpu", model=module, settings=TINY)
    assert not (tmp_path / "run").exists()


def test_a_module_teaches_one_of_its_own_class(images, tmp_path):
    teacher = trained()
    before = deepcopy(teacher.state_dict())
    dcfast.pretrain(images, tmp_path, model=Net(), teacher=teacher, settings=QUICK)
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["method.name"] == "distill"
    assert (teacher.training, largest_gap(teacher.state_dict(), before)) == (True, 0)

    transforms = torchvision.transforms
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    prepare = transforms.Compose([transforms.ToTensor(), normalise])
    pictures = torchvision.datasets.ImageFolder(images / "train", prepare)
    with torch.no_grad():
        expected = teacher.eval()(torch.stack([picture for picture, _ in pictures]))
    deviation = expected.std(0, correction=0)
    varies = deviation > 0.1 * deviation.mean()
    expected = (expected - expected.mean(0)) / deviation
    found = load_file(tmp_path / "teacher_features.safetensors")["values"].float()
    torch.testing.assert_close(found[:, varies], expected[:, varies], atol=0.02, rtol=0)


@pytest.mark.pretrained
def test_imagenet_s_resnet_from_timm_keeps_what_it_knows(real_data, tmp_path):
    module = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    settings = {"train.epochs": 2, "data.image_size": 128, "method.teacher_size": 196}
    summary = dcfast.pretrain(real_data / "photos", tmp_path, model=module, settings=settings)
    comparison = summary["comparison"]
    assert comparison["own_size_knn"]["start"] > 80
    assert comparison["knn"]["gain"] >= -5  # Two of the 40 images.
