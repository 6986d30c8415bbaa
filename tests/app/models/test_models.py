import pytest
import torch
import torchvision
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

from dcfast.config import load_config
from dcfast.errors import UserError
from dcfast.models.backbone import Tap
from dcfast.models.resnet import ResNet
from dcfast.models.small import Conv, SmallNet
from dcfast.models.vae import Vae


@pytest.fixture(scope="module")
def encoders():
    resnets = {name: ResNet(name, 3, small_stem=False).eval() for name in ("resnet18", "resnet50")}
    return resnets | {"small": SmallNet(3).eval()}


@pytest.mark.parametrize(
    ("name", "wanted", "number", "node"),
    [
        ("resnet18", 1, 1, "relu"),
        ("resnet18", 10, 10, "layer3.0.relu"),
        ("resnet18", "layer3.0.conv1", 10, "layer3.0.relu"),
        ("resnet18", None, 16, "layer4.1.relu"),
        ("resnet18", "17", 17, "layer4.1.relu_1"),
        ("resnet18", "layer2", 9, "layer2.1.relu_1"),
        ("resnet50", None, 47, "layer4.2.relu"),
        ("resnet50", "layer1.0.bn2", 3, "layer1.0.relu_1"),
    ],
)
@torch.no_grad()
def test_a_tap_is_torchvision_s_activation(encoders, name, wanted, number, node):
    encoder = encoders[name]
    with torch.device("meta"):
        peer = torchvision.models.get_model(name)
    peer.fc = nn.Identity()
    peer.load_state_dict(encoder.state_dict(), assign=True)
    images = torch.randn(2, 3, 40, 40)
    expected = create_feature_extractor(peer.eval(), [node, "fc"])(images)

    tap = encoder.find_tap(wanted)
    watcher = Tap(encoder, tap)
    features, tapped = encoder(images), watcher.take()
    assert tap.number == number
    torch.testing.assert_close(features, expected["fc"])
    torch.testing.assert_close(tapped, expected[node].mean((2, 3)))
    torch.testing.assert_close(encoder.trunk_to(tap)(images), expected[node])


@pytest.mark.parametrize("wanted", [0, 18, "layer5", "layer4.1.conv"])
def test_a_tap_that_does_not_exist_is_refused(encoders, wanted):
    with pytest.raises(UserError, match="layers 1 to 17"):
        encoders["resnet18"].find_tap(wanted)


@pytest.mark.parametrize(
    ("recipe", "kernel"), [("r18_cifar10", 3), ("r18_tiny", 3), ("r18_in1k", 7)]
)
def test_small_images_get_the_small_stem(recipe, kernel):
    with torch.device("meta"):
        assert load_config(recipe).encoder_spec.build().conv1.kernel_size[0] == kernel


@pytest.mark.parametrize(
    ("name", "depth", "size"),
    [("small", 1, 17), ("small", 4, 32), ("resnet18", 10, 45), ("resnet50", 47, 64)],
)
def test_a_vae_is_as_deep_as_its_tap_and_uses_every_weight(encoders, name, depth, size):
    vae = Vae(encoders[name], encoders[name].find_tap(depth), 6, (3, size, size))
    for half in (vae.encoder, vae.decoder):
        convolutions = [n for n, module in half.named_modules() if isinstance(module, nn.Conv2d)]
        assert sum("downsample" not in name for name in convolutions) == depth
    images, noise = torch.randn(2, 3, size, size), torch.randn(2, 6)
    error, divergence = vae(images, noise)
    mean, log_variance = vae.posterior(images)
    posterior = torch.distributions.Normal(mean.double(), (log_variance.double() / 2).exp())
    expected = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1))
    torch.testing.assert_close(divergence, expected.sum(1).float() / (3 * size**2))
    torch.autograd.grad(error.sum(), list(vae.parameters()))  # Raises for a weight left unused.


@pytest.mark.parametrize("shape", [(4, 4), (3, 2)])
def test_the_product_of_patches_is_a_convolution(shape):
    conv = Conv(5, 7, 3, 2, padding=1, bias=False).bfloat16()
    maps = torch.randn(2, 5, *shape).bfloat16()
    torch.testing.assert_close(conv(maps), nn.Conv2d.forward(conv, maps), atol=0.01, rtol=0.01)
