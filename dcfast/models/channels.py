"""Weights that were trained on RGB, fitted to another number of channels as timm fits them."""

from copy import deepcopy
from typing import Any, TypeVar, cast

from torch import nn

from dcfast.errors import UserError
from dcfast.models.adapter import Adapted
from dcfast.models.spec import EncoderSpec
from dcfast_loaders import ORDINARY

Network = TypeVar("Network", bound=nn.Module)


def adapt_channels(network: Network, spec: EncoderSpec, channels: int, name: str) -> Network:
    """`network`, which `spec` describes, or a copy of it that takes `channels`.

    One channel gets the sum of the three filters. More get them in turn, scaled to the same sum.
    """
    if channels == spec.channels:
        return network
    if isinstance(network, Adapted) and not spec.is_custom:
        backbone = adapt_channels(network.backbone, spec, channels, name)
        return cast(Network, Adapted(backbone, network.adapter))
    if not (names := _input_layers(network, spec)):
        raise channel_mismatch(name, spec.channels, channels)
    from timm.models import adapt_input_conv  # Importing timm takes a second.

    network = deepcopy(network)
    for layer in names:
        conv: Any = network.get_submodule(layer)
        weight = adapt_input_conv(channels, conv.weight.detach().clone())
        del conv.weight  # It may be a buffer.
        conv.weight, conv.in_channels = nn.Parameter(weight.contiguous()), channels
    # transformers' models compare an image with the number that they were configured for.
    parts: list[Any] = [network.config, *network.modules()] if spec.is_transformers else []
    for part in parts:
        if getattr(part, "num_channels", None) == spec.channels:
            part.num_channels = channels
    return network


def channel_mismatch(name: str, takes: int, given: int) -> UserError:
    choose = f"Choose {takes} of their bands with data.bands, or use" if takes < given else "Use"
    return UserError(
        f"{name} takes {takes} channel{'s' * (takes > 1)}, but these images give {given}. "
        f"{choose} another encoder."
    )


def _input_layers(network: nn.Module, spec: EncoderSpec) -> list[str]:
    """The convolutions that read the image, or none where they cannot be adapted."""
    if spec.is_custom or spec.channels != ORDINARY.channels:
        return []
    convs = {name: m for name, m in network.named_modules() if isinstance(m, nn.Conv2d)}
    named = getattr(network, "pretrained_cfg", {}).get("first_conv") or list(convs)[:1]
    names = [named] if isinstance(named, str) else list(named)
    fit = all(name in convs and convs[name].weight.shape[1] == spec.channels for name in names)
    return names if fit else []
