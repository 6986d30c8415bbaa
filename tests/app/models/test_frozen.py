"""The faster copy of a frozen network, against the network itself in float64."""

import threading
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dcfast.models.adapter import Pooled, choose_blocks
from dcfast.models.custom import as_encoder
from dcfast.models.frozen import frozen, in_streams
from dcfast.models.winograd import WinogradConv
from dcfast.runs.encoder_file import load_encoder_file
from dcfast_kernels import torch_products
from support.evaluating import write_encoder


@pytest.fixture(autouse=True)
def on_avx2(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(torch_products, "onednn_is_faster", lambda: False)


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
    assert fast[0].filters.cache_info().currsize == (
        shape != (2, 5, 1) and layout == torch.channels_last
    )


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


@pytest.mark.parametrize(
    ("arguments", "is_shorter"),
    [
        ("", True),
        (' {"reg_tokens": 2, "init_values": 0.5}', True),
        (' {"global_pool": "avg"}', False),
    ],
)
def test_a_transformer_leaves_out_only_what_nothing_reads(tmp_path, arguments, is_shorter):
    file = write_encoder(tmp_path / "encoder", f"test_vit{arguments}", size=64)
    encoder, images, flops = load_encoder_file(file).network, torch.randn(3, 3, 64, 64), []
    fast = frozen(encoder)
    for network in (fast, encoder):
        with FlopCounterMode(display=False) as counter:
            network(images)
        flops.append(counter.get_total_flops())
    assert (flops[0] < 0.95 * flops[1]) == is_shorter
    assert error(fast, encoder, images) < 1e-5
    torch.testing.assert_close(fast.forward_stages(images), encoder.forward_stages(images))


@pytest.fixture(params=[3, 20])
def threads(request):
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(1)


def batches_of(*sizes):
    return [(torch.tensor([n]), torch.randn(size, 3, 32, 32)) for n, size in enumerate(sizes)]


def noting_threads(monkeypatch, kind):
    runners, forward = set(), kind.forward

    def noted(self, images):
        runners.add((threading.current_thread(), torch.get_num_threads()))
        return forward(self, images)

    monkeypatch.setattr(kind, "forward", noted)
    return runners


@pytest.mark.parametrize("backbone", ["small", "test_vit"])
@torch.no_grad()
def test_streams_give_each_batch_its_own_outputs_in_order(tmp_path, backbone, threads, monkeypatch):
    encoder = load_encoder_file(write_encoder(tmp_path / "encoder", backbone)).network
    network = Pooled(encoder, choose_blocks(encoder, torch.zeros(1, 3, 32, 32)))
    batches, runners = batches_of(7, 1, 12, 2), noting_threads(monkeypatch, Pooled)
    found = list(in_streams(frozen(network), batches))
    assert torch.get_num_threads() == threads
    assert {(runner.is_alive(), own) for runner, own in runners} == {
        (False, {3: 1, 20: 4}[threads])
    }
    torch.set_num_threads(1)
    expected = [(n, network(images)) for n, images in batches]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_one_image_gets_every_thread(tmp_path, threads, monkeypatch):
    encoder = load_encoder_file(write_encoder(tmp_path / "encoder")).network
    runners = noting_threads(monkeypatch, type(encoder))
    list(in_streams(encoder, batches_of(1)))
    assert runners == {(threading.current_thread(), threads)}


def test_a_user_s_hook_sees_every_token_of_every_batch_in_order(tmp_path, threads):
    encoder, seen = load_encoder_file(write_encoder(tmp_path / "encoder", "test_vit")).network, []
    encoder.blocks[-1].register_forward_hook(lambda *call: seen.append(call[2]))
    batches = batches_of(6, 3)
    list(in_streams(frozen(encoder), batches))
    for _, images in batches:
        encoder(images)
    torch.testing.assert_close(seen[:2], seen[2:])


def test_a_stream_s_error_reaches_the_caller_with_its_threads_restored(tmp_path, threads):
    encoder = load_encoder_file(write_encoder(tmp_path / "encoder")).network
    with pytest.raises(RuntimeError, match="channels"):
        list(in_streams(encoder, [(torch.tensor([0]), torch.zeros(4, 5, 32, 32))]))
    assert torch.get_num_threads() == threads


def test_a_user_s_module_is_called_by_the_user_s_thread_alone(threads, monkeypatch):
    module = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten())
    runners = noting_threads(monkeypatch, nn.Flatten)
    assert len(list(in_streams(as_encoder(module, (3, 32, 32)), batches_of(6, 6)))) == 2
    assert runners == {(threading.current_thread(), threads)}
