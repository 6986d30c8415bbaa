"""Models of timm and transformers with random weights, saved as those libraries save them."""

import json

import timm
import torch
from timm.models._hub import save_for_hf
from torch import nn

VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
VIT |= {"image_size": 32, "initializer_range": 0.2}
STAGES = {"hidden_sizes": [8, 16, 24], "depths": [1, 1, 1]}
TRANSFORMERS = {
    "Dinov2Model": VIT,
    "Dinov2WithRegistersModel": VIT | {"num_register_tokens": 4},
    "ViTForImageClassification": VIT | {"intermediate_size": 32},
    "ViTMAEModel": VIT | {"intermediate_size": 32},
    "ResNetForImageClassification": STAGES | {"embedding_size": 8},
    "ConvNextModel": STAGES | {"num_stages": 3, "patch_size": 2},
    "SwinModel": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
}


def scrambled(model, seed=0):
    """In eval mode, with no two tensors alike, so that a swap or a skipped layer shows."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def timm_folder(folder, name, *, card=None, **arguments):
    """The saved model without its classifier. `card` goes into its configuration."""
    model = scrambled(timm.create_model(name, **arguments))
    save_for_hf(model, str(folder), safe_serialization=True)
    config = json.loads((folder / "config.json").read_text())
    config["pretrained_cfg"] |= card or {}
    (folder / "config.json").write_text(json.dumps(config | {"model_args": arguments}))
    model.reset_classifier(0)
    return model


def transformers_model(name, **changes):
    import transformers

    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return scrambled(kind(kind.config_class(**TRANSFORMERS[name] | changes)))


def transformers_features(model, images, **options):
    """What the model's own classifier reads, or would."""
    if hasattr(model, "classifier"):
        kept, model.classifier = model.classifier, nn.Flatten()
        features = model(images, **options).logits
        model.classifier = kept
        return features
    return model(images, **options).pooler_output
