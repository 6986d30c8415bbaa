"""Activation checkpointing: keep each block's input, and redo the block in the backward pass."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from dcfast.errors import UserError
from dcfast.models.backbone import Backbone
from dcfast.models.small import ConvBlock


def recompute_blocks(network: nn.Module) -> None:
    """Change the blocks in place. A wrapper module would rename the weights in a checkpoint."""
    from dcfast.models.resnet import BLOCKS  # torchvision takes a second to import.

    for block in network.modules():
        if isinstance(block, (*BLOCKS, ConvBlock)):
            recomputed = partial(checkpoint, block.forward, use_reentrant=False)
            block.forward = recomputed  # type: ignore[method-assign]
        elif isinstance(block, Backbone) and callable(
            timm_switch := getattr(block, "set_grad_checkpointing", None)
        ):
            try:
                timm_switch()
            except AssertionError:
                raise UserError(
                    f"timm cannot recompute a {type(block).__name__}'s blocks. Use "
                    "train.micro_batch_size in place of train.activation_checkpointing."
                ) from None
