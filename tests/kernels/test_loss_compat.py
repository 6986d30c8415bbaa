"""The drop-in losses against lightly's own, and the examples in the docs."""

import inspect
import re
from pathlib import Path

import lightly.loss
import pytest
import torch
from loss_cases import SHAPES, factors, relative_error, value_and_gradient, views

from dcfast_kernels import ColoringLoss, WhiteningLoss, compat, reference

DOCS = Path(__file__).parents[2] / "docs" / "kernels.md"


def assert_same(ours, theirs, z1, z2):
    actual, expected = (value_and_gradient(loss, z1, z2) for loss in (ours, theirs))
    assert max(map(relative_error, actual, expected)) < 1e-5


@pytest.mark.parametrize("side", SHAPES)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("BarlowTwinsLoss", ()),
        ("BarlowTwinsLoss", (0.02, True)),
        ("VICRegLoss", ()),
        ("VICRegLoss", (3.0, 11.0, 0.5, True, 0.01)),
    ],
)
def test_equals_lightly(device, name, arguments, side):
    ours, theirs = (getattr(module, name)(*arguments) for module in (compat, lightly.loss))
    assert_same(ours, theirs, *views(*SHAPES[side], device))


def test_vicreg_with_inner_dimensions_equals_lightly(device):
    z1, z2 = (z.view(10, 2, 3, 20) for z in views(10, 120, device))
    assert_same(compat.VICRegLoss(), lightly.loss.VICRegLoss(), z1, z2)


@pytest.mark.parametrize("library", [compat, lightly.loss], ids=["ours", "lightly"])
def test_bad_arguments_raise_what_lightly_raises(library, monkeypatch):
    for first, second in [((1, 6), (1, 6)), ((3, 6), (3, 5)), ((3, 2, 6), (4, 2, 6))]:
        with pytest.raises(AssertionError):
            library.VICRegLoss()(torch.ones(first), torch.ones(second))
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    for loss in (library.BarlowTwinsLoss, library.VICRegLoss):
        loss(gather_distributed=False)
        with pytest.raises(ValueError, match="gather_distributed"):
            loss(gather_distributed=True)


def defaults(function):
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", ["BarlowTwinsLoss", "VICRegLoss"])
def test_signatures_equal_lightlys(name):
    ours, theirs = getattr(compat, name), getattr(lightly.loss, name)
    assert defaults(ours) == defaults(theirs)
    assert defaults(ours.forward) == defaults(theirs.forward)


def test_solo_learns_keywords(device):
    assert_same(
        lambda a, b: compat.barlow_loss_func(z1=a, z2=b, lamb=0.02, scale_loss=0.1),
        lambda a, b: 0.1 * lightly.loss.BarlowTwinsLoss(0.02)(a, b),
        *views(12, 30, device),
    )
    weights = {"sim_loss_weight": 2.0, "var_loss_weight": 3.0, "cov_loss_weight": 4.0}
    assert_same(
        lambda a, b: compat.vicreg_loss_func(z1=a, z2=b, **weights),
        lightly.loss.VICRegLoss(2.0, 6.0, 4.0),
        *views(12, 30, device),
    )


def test_modules_pass_on_their_settings(device):
    u, v = factors(30, device)
    z1, z2 = views(12, 30, device)
    assert_same(
        WhiteningLoss(alpha=0.1, eps=0.2),
        lambda a, b: reference.whitening_loss(a, b, alpha=0.1, eps=0.2),
        z1,
        z2,
    )
    assert_same(
        ColoringLoss(u @ v.T, eps=0.2),
        lambda a, b: reference.coloring_loss(a, b, target=u @ v.T, eps=0.2),
        z1,
        z2,
    )


def test_a_modules_target_follows_its_device_but_not_its_dtype():
    model = torch.nn.Sequential(ColoringLoss(torch.eye(4) / 3)).half()
    assert torch.equal(model[0].target.dense(), torch.eye(4) / 3)
    assert model.to("meta")[0].target.device.type == "meta"


@pytest.mark.parametrize("heading", ["A plain PyTorch loop", "A lightly loop"])
def test_the_documented_loop_learns(heading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", DOCS.read_text("utf-8"), re.S)[1]
    losses = []
    torch.manual_seed(0)
    exec(code, {"print": losses.append})
    assert losses[-1] < 0.7 * losses[0]
