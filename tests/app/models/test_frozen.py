"""The faster copy of a frozen network, against the network itself in float64."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from dcfast.models.adapter import Pooled, choose_blocks
from dcfast.models.frozen import WinogradConv, frozen
from dcfast.runs.encoder_file import load_encoder_file
from support.evaluating import write_encoder


@pytest.fixture(autouse=True)
def on_avx2(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")


@torch.no_grad()
def error(fast, network, images):
    expected = deepcopy(network).double()(images.double())
    return (fast(images) - expected).norm() / expected.norm()


@pytest.mark.parametrize("shape", [(16, 4, 4), (3, 13, 30), (5, 56, 56), (2, 5, 1)], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_convolution_by_tiles_is_the_plain_one(shape, layout):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(64, 70, 3, padding=1)).eval()
    fast, images = frozen(network), torch.randn(shape[0], 64, *shape[1:]).to(memory_format=layout)
    assert error(fast, network, images) < 1e-5
    assert ("_filters" in vars(fast[0])) == (shape != (2, 5, 1) and layout == torch.channels_last)


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}],
    ids=str,
)
def test_any_other_convolution_is_left_alone(options):
    assert type(frozen(nn.Conv2d(64, 64, 3, **{"padding": 1} | options))) is nn.Conv2d


@pytest.mark.parametrize("backbone", ["small", "shallow", "resnet18", "resnet50", "test_resnet"])
def test_an_encoder_keeps_every_stage_and_is_not_changed(tmp_path, backbone):
    encoder = load_encoder_file(write_encoder(tmp_path / "encoder", backbone, size=64)).network
    images, before = torch.randn(4, 64, 64, 3).permute(0, 3, 1, 2), deepcopy(encoder)
    network = Pooled(encoder, choose_blocks(encoder, images[:1]))
    fast = frozen(network)
    assert error(fast, network, images) < 1e-5
    assert list(map(type, encoder.modules())) == list(map(type, before.modules()))
    torch.testing.assert_close(encoder.state_dict(), before.state_dict(), rtol=0, atol=0)
    if backbone == "resnet18":
        kinds = list(map(type, fast.modules()))
        assert (kinds.count(WinogradConv), kinds.count(nn.BatchNorm2d)) == (13, 0)


def test_the_small_encoder_keeps_its_folded_norms_in_bf16(tmp_path):
    encoder = load_encoder_file(write_encoder(tmp_path / "encoder")).network
    in_bf16 = torch.autocast("cpu", torch.bfloat16)(frozen(encoder))
    assert error(in_bf16, encoder, torch.randn(4, 3, 32, 32)) < 0.02
