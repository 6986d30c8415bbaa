"""The fast way to run a frozen network on a CPU. Its outputs are the same, to rounding."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from copy import deepcopy
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from dcfast.models.backbone import Backbone
from dcfast.models.onednn import FrozenLinear
from dcfast.models.traced import CustomBackbone
from dcfast.models.winograd import WinogradConv, is_plain_conv

# Streams take turns to run Python, so further cores go to each stream's operators.
MOST_STREAMS = 8


@torch.no_grad()
def frozen(network: nn.Module) -> nn.Module:
    """A faster copy of a network in eval mode, which shares the tensors that it keeps."""
    has_convolutions = any(map(is_plain_conv, network.modules()))
    if getattr(network, "is_frozen_copy", False) or not has_convolutions or _is_watched(network):
        return network
    copy: Any = _sharing_tensors(network)
    is_ours = _is_ours(network)
    for module in list(copy.modules()):
        if is_ours and isinstance(module, Backbone):
            module.is_frozen_copy = True
            if module.norms_follow_convolutions:
                _fold_norms(module)
        if WinogradConv.suits(module):
            WinogradConv.adopt(module)
        if FrozenLinear.suits(module):
            module.__class__ = FrozenLinear
    copy.is_frozen_copy = True
    return copy


def in_streams(
    network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]
) -> Generator[tuple[Tensor, Tensor], None, None]:
    """Each batch's outputs, in order, from threads that each take a part of it.

    The threads of one operator spin until the last is done, and any of them may have lost its core
    to a worker that decodes. Streams never wait for one another.
    """
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        return
    batches, threads = chain([first], batches), torch.get_num_threads()
    most = min(MOST_STREAMS, len(first[1]))
    # The most streams that leave no core idle.
    streams = max(range(1, most + 1), key=lambda count: (threads // count * count, count))
    if streams == 1 or not _is_ours(network) or _is_watched(network):
        yield from ((indices, network(images)) for indices, images in batches)
        return
    own, is_over = threading.local(), threading.Event()

    def leave_if_over(*_: Any) -> None:
        if is_over.is_set():  # Or Ctrl-C would wait for the rest of a large network's pass.
            raise CancelledError

    @torch.no_grad()
    def run(images: Tensor) -> Tensor:
        if not hasattr(own, "network"):  # A pass may put hooks on its network.
            torch.set_num_threads(threads // streams)
            own.network = _sharing_tensors(network)
            for module in own.network.modules():
                module.register_forward_pre_hook(leave_if_over)
        return own.network(images)

    begun: deque[tuple[Tensor, list[Future[Tensor]]]] = deque()

    def oldest() -> tuple[Tensor, Tensor]:
        indices, parts = begun.popleft()
        return indices, torch.cat([part.result() for part in parts])

    pool = ThreadPoolExecutor(streams, "dcfast-stream")
    torch.set_num_threads(threads // streams)
    try:
        for indices, images in batches:
            begun.append((indices, [pool.submit(run, part) for part in images.chunk(streams)]))
            if len(begun) > 1:
                yield oldest()
        while begun:
            yield oldest()
    finally:
        is_over.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _is_ours(network: nn.Module) -> bool:
    """A user's module may keep state or read its parts, and ONNX Runtime has its own threads."""
    backbones = [module for module in network.modules() if isinstance(module, Backbone)]
    return bool(backbones) and not any(isinstance(each, CustomBackbone) for each in backbones)


def _is_watched(network: nn.Module) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())


def _sharing_tensors(network: nn.Module) -> nn.Module:
    tensors = chain(network.parameters(), network.buffers())
    return deepcopy(network, {id(tensor): tensor for tensor in tensors})


def _fold_norms(encoder: nn.Module) -> None:
    for parent in list(encoder.modules()):
        children: list[tuple[str, Any]] = list(parent.named_children())
        for (_, conv), (name, norm) in pairwise(children):
            if is_plain_conv(conv) and isinstance(norm, nn.BatchNorm2d) and norm.affine:
                statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
                weight, bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)  # type: ignore[arg-type]
                del conv.weight  # It may be a buffer.
                conv.weight = nn.Parameter(weight.to(memory_format=torch.channels_last), False)
                conv.bias = bias
                setattr(parent, name, nn.Identity())
