"""Finding out, before a run starts, whether its encoder fits its views and its tap."""

import torch
from torch import Tensor

from dcfast.config.parts import Feeding, local_size
from dcfast.errors import UserError
from dcfast.methods.coloring import ColoringSettings
from dcfast.models.backbone import Backbone, Layer, Tap
from dcfast.models.recompute import recompute_blocks
from dcfast.models.sizes import area, as_flag
from dcfast.models.spec import BUILT_IN, EncoderSpec
from dcfast_kernels.augment import sides


@torch.no_grad()
def check_encoder(feeding: Feeding, coloring: ColoringSettings) -> None:
    spec, train = feeding.spec, feeding.train
    if spec.is_custom:  # Building it tries it.
        encoder = spec.build()
        if coloring.weight:
            encoder.find_tap(coloring.tap)
        if train.activation_checkpointing:
            raise UserError(
                "dcfast does not know your module's blocks, so it cannot recompute them. Use "
                "train.micro_batch_size in place of train.activation_checkpointing."
            )
        return
    if spec.backbone in BUILT_IN:  # These take any size, so need not be tried.
        with torch.device("meta"):
            spec.build().find_tap(coloring.tap)
        return
    sizes = {spec.image_size, *map(feeding.size_in_epoch, range(train.epochs))}
    if feeding.local_views:
        sizes |= {local_size(size) for size in sizes}
    try:
        encoder = spec.build().eval()
        for size in sizes:
            encoder(torch.zeros(1, spec.channels, *sides(size)))
        if coloring.weight:
            blank = torch.zeros(1, *spec.image_shape)
            layer = encoder.find_tap(coloring.tap)
            cut = encoder.trunk_to(layer)(blank)
            tap = Tap(encoder, layer)
            encoder(blank)
            if not cut.shape[1] == tap.take().shape[1] == layer.channels:
                raise ValueError(f"its stage {layer.name} cannot be tapped")
        if train.activation_checkpointing:
            recompute_blocks(encoder)
            if coloring.weight:
                _require_tap_when_recomputed(encoder, layer, blank)
    # Each family of timm's models has its own way to refuse a size or an argument.
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        listed = " and ".join(map(as_flag, sorted(sizes, key=area)))
        raise UserError(
            f"{spec.architecture} does not fit this run, whose views are {listed} pixels: "
            f"{reason}. Choose another model.backbone or data.image_size."
        ) from None


def require_unit_scale(spec: EncoderSpec) -> None:
    """Only of a new encoder: one that has been trained needs the statistics that it has known."""
    for key, statistics in {"data.mean": spec.mean, "data.std": spec.std}.items():
        if not all(0 <= value <= 1 for value in statistics):
            raise UserError(
                f"{key} cannot be {list(statistics)}. Pixels run from 0 to 1 here, so divide "
                "statistics of 0 to 255 by 255."
            )


def _require_tap_when_recomputed(encoder: Backbone, layer: Layer, images: Tensor) -> None:
    """Some of timm's models recompute a stage's blocks one by one, and never call the stage."""
    calls = []
    encoder.get_submodule(layer.source).register_forward_hook(lambda *_: calls.append(layer))
    encoder(images)
    if not calls:
        raise UserError(
            f"With train.activation_checkpointing, timm skips the stage {layer.name} that coloring "
            "reads. Use train.micro_batch_size in its place."
        )
