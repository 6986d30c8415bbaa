"""An encoder gives its stages' feature maps with its pooled features."""

import pytest
import timm
import torch
import torchvision
from torch import nn

import dcfast as api
from dcfast.models.custom import as_encoder
from dcfast.models.resnet import ResNet
from dcfast.models.timm_backbone import build_timm
from support.evaluating import write_encoder
from support.weights import scrambled

IMAGES = torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
SHAPE = tuple(IMAGES.shape[1:])


def stages_of(encoder):
    """The maps, once it is clear that one pass gave them and the usual features."""
    passes = []
    first = next(module for module in encoder.modules() if isinstance(module, nn.Conv2d))
    hook = first.register_forward_hook(lambda *_: passes.append(1))
    features, maps = encoder.eval().forward_stages(IMAGES)
    hook.remove()
    assert len(passes) == 1
    torch.testing.assert_close(features, encoder(IMAGES))
    assert all(stage.requires_grad for stage in maps)
    return maps


def peer_stages(name, weights, **arguments):
    peer = timm.create_model(name, features_only=True, **arguments).eval()
    missing = peer.load_state_dict(weights, strict=False).missing_keys
    assert not missing
    return peer(IMAGES)


def test_our_resnet_s_stages_are_timm_s():
    encoder = scrambled(ResNet("resnet18", 3, small_stem=False))
    torch.testing.assert_close(stages_of(encoder), peer_stages("resnet18", encoder.state_dict()))


def test_the_small_encoder_s_stages_are_its_blocks(tmp_path):
    encoder = api.load_encoder(write_encoder(tmp_path / "encoder"))
    expected = [encoder.blocks[:end](IMAGES) for end in (1, 2, 3, 4)]
    torch.testing.assert_close(stages_of(encoder), expected)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_resnet", {}),
        ("test_efficientnet", {}),
        ("test_vit", {"out_indices": 6}),
        ("dla46_c", {"out_indices": range(6)}),
    ],
)
def test_timm_s_stages_are_those_of_features_only(name, arguments):
    encoder = scrambled(build_timm(name, SHAPE[1:], 3, small_stem=False))
    if name == "test_vit":
        weights = {f"model.{key}": tensor for key, tensor in encoder.state_dict().items()}
        expected = peer_stages(name, weights, img_size=SHAPE[1:], **arguments)
    else:
        expected = peer_stages(name, encoder.state_dict(), **arguments)
    torch.testing.assert_close(stages_of(encoder), expected)


def test_swin_s_maps_have_their_channels_first():
    name = 'swin_tiny_patch4_window7_224 {"depths": [1, 1, 1, 1], "embed_dim": 24}'
    maps = stages_of(build_timm(name, SHAPE[1:], 3, small_stem=False))
    assert [stage.shape for stage in maps] == [(2, 24 << n, 16 >> n, 24 >> n) for n in range(4)]


def test_a_timm_module_from_python_gives_timm_s_stages():
    module = scrambled(timm.create_model("test_vit", num_classes=0))
    expected = module.forward_intermediates(IMAGES, intermediates_only=True)
    torch.testing.assert_close(stages_of(as_encoder(module, SHAPE)), expected)
    # Inside another module, its blocks are found by running it.
    torch.testing.assert_close(stages_of(as_encoder(nn.Sequential(module), SHAPE)), expected)


def test_a_user_s_module_gives_its_last_map_of_each_size():
    module = scrambled(torchvision.models.resnet18(num_classes=8))
    expected = peer_stages("resnet18", module.state_dict())
    torch.testing.assert_close(stages_of(as_encoder(module, SHAPE)), expected)


def test_a_module_without_maps_says_so():
    encoder = as_encoder(nn.Sequential(nn.Flatten(), nn.Linear(IMAGES[0].numel(), 4)), SHAPE)
    with pytest.raises(api.UserError, match="No part of this module gives feature maps"):
        encoder.forward_stages(IMAGES)
