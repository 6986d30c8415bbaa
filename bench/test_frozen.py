"""DINOv2-small's frozen pass, beside timm's own and beside its matrix products alone."""

import pytest
import timm
import torch

from dcfast.models.frozen import frozen
from dcfast.models.timm_backbone import build_timm
from dcfast.runtime.process import keep_freed_memory
from dcfast_kernels.torch_products import onednn_is_faster, onednn_linear
from turns import in_turns

NAME, SIDE, IMAGES, TURNS = "vit_small_patch14_dinov2", 224, 8, 7


def products_of(model):
    """Every product of timm's pass, with no bias, by the faster library."""
    tokens, heads = model.pos_embed.shape[1], model.blocks[0].attn.num_heads
    filters = model.patch_embed.proj.weight.flatten(1)
    weights = [part.weight for part in model.modules() if isinstance(part, torch.nn.Linear)]
    rows = {n: torch.randn(IMAGES * tokens, n) for w in [filters, *weights] for n in w.shape}
    outputs = {n: torch.empty_like(values) for n, values in rows.items()}
    q, k, v, mixed = torch.randn(4, IMAGES * heads, tokens, model.embed_dim // heads)
    scores = torch.empty(IMAGES * heads, tokens, tokens)

    def run():
        for weight in [filters, *weights]:
            if onednn_is_faster():
                onednn_linear(rows[weight.shape[1]], weight)
            else:
                torch.mm(rows[weight.shape[1]], weight.T, out=outputs[len(weight)])
        for _ in model.blocks:
            torch.bmm(torch.bmm(q, k.mT, out=scores), v, out=mixed)

    return run


@pytest.mark.parametrize("implementation", ["dcfast", "timm", "its products alone"])
@torch.no_grad()
def test_dinov2(measure, implementation):
    keep_freed_memory()
    images = torch.randn(IMAGES, SIDE, SIDE, 3).permute(0, 3, 1, 2)
    ours = frozen(build_timm(NAME, SIDE, 3, small_stem=False).eval())
    plain = timm.create_model(NAME, img_size=SIDE, num_classes=0).eval()
    ways = {"dcfast": lambda: ours(images), "timm": lambda: plain(images)}
    run, note = (ways | {"its products alone": products_of(plain)})[implementation], ""
    if implementation != "dcfast":
        note = in_turns(ways["dcfast"], run, TURNS)
    measure(
        run,
        subject=f"DINOv2-small's pass, {IMAGES} images of {SIDE}×{SIDE}",
        implementation=implementation,
        items=IMAGES,
        unit="images",
        peer=implementation != "dcfast",
        memory=False,
        note=note,
    )
