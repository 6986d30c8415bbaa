"""The layers that run in oneDNN, on any processor that has it, against float64."""

from copy import deepcopy
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from dcfast.models.frozen import frozen
from dcfast.models.onednn import FrozenLinear, scores_by_class
from dcfast.runs.encoder_file import load_encoder_file
from dcfast_kernels import torch_products
from support.evaluating import write_encoder

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def onednn(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch_products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(torch_products, "SMALLEST_FOR_ONEDNN", 1)
    monkeypatch.setattr(torch_products, "onednn_linear", Mock(wraps=torch_products.onednn_linear))
    return torch_products.onednn_linear


def frozen_layer(bias=True):
    layer = nn.Linear(24, 10, bias)
    return layer, frozen(nn.Sequential(nn.Conv2d(1, 1, 1), layer))[1]


def assert_near(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", [(), (5,), (3, 5), (2, 3, 5)], ids=str)
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_a_frozen_layer_takes_rows_of_any_shape_with_gaps(onednn, shape, bias):
    (layer, fast), rows = frozen_layer(bias), torch.randn(*shape, 48)[..., ::2]
    assert_near(fast(rows), deepcopy(layer).double()(rows.double()))
    assert (onednn.call_count, type(layer)) == (1, nn.Linear)


def test_gradients_autocast_and_the_user_s_switch_keep_torch_s_own_way(onednn, monkeypatch):
    (_, fast), rows = frozen_layer(), torch.randn(5, 24)
    assert fast(rows).requires_grad
    with torch.no_grad():
        assert torch.autocast("cpu", torch.bfloat16)(fast)(rows).dtype == torch.bfloat16
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        fast(rows)
    onednn.assert_not_called()


def test_a_weight_of_a_special_kind_keeps_its_layer():
    class Special(torch.Tensor):
        pass

    layer = nn.Linear(4, 4)
    assert FrozenLinear.suits(layer)
    layer.weight = nn.Parameter(torch.zeros(4, 4).as_subclass(Special))
    assert not FrozenLinear.suits(layer)


@torch.no_grad()
def test_a_transformer_keeps_its_features(tmp_path, onednn):
    encoder = load_encoder_file(write_encoder(tmp_path / "encoder", "test_vit", size=64)).network
    images = torch.randn(3, 3, 64, 64)
    assert_near(frozen(encoder)(images), deepcopy(encoder).double()(images.double()))
    assert onednn.call_count == 4 * len(encoder.blocks)


def test_a_probe_s_scores_and_their_gradient(onednn):
    weight, features, given = torch.randn(7, 24, requires_grad=True), *torch.randn(2, 24, 24)
    scores = scores_by_class(weight, features)
    scores.backward(given[:7])
    assert_near(scores, weight.double() @ features.double().T)
    assert_near(weight.grad, given[:7].double() @ features.double())
    assert onednn.call_count == 2
