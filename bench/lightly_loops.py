"""Barlow Twins and FastSiam as lightly's examples train them, on an encoder of dcfast's.

The heads, the losses, the loader and the batch are those of the examples. Their SGD gets momentum
and a cosine schedule. The crops and flips are the recipe's, since lightly's own suit long runs.
"""

import torch
from lightly.data import LightlyDataset
from lightly.loss import BarlowTwinsLoss, NegativeCosineSimilarity
from lightly.models.modules import (
    BarlowTwinsProjectionHead,
    SimSiamPredictionHead,
    SimSiamProjectionHead,
)
from lightly.transforms import FastSiamTransform
from torch import nn
from torch.utils.data import DataLoader, Subset

BATCH_SIZE = 256


class BarlowTwins(nn.Module):
    views = 2

    def __init__(self, encoder):
        super().__init__()
        head = BarlowTwinsProjectionHead(encoder.feature_width, 2048, 2048)
        self.network, self.loss = nn.Sequential(encoder, head), BarlowTwinsLoss()

    def forward(self, views):
        return self.loss(*map(self.network, views))


class FastSiam(nn.Module):
    views = 4

    def __init__(self, encoder):
        super().__init__()
        head = SimSiamProjectionHead(encoder.feature_width, 512, 128)
        self.network = nn.Sequential(encoder, head)
        self.predictor, self.loss = SimSiamPredictionHead(128, 64, 128), NegativeCosineSimilarity()

    def forward(self, views):
        embeddings = [self.network(view) for view in views]
        total = sum(embeddings).detach()
        means_of_others = [(total - own.detach()) / (len(views) - 1) for own in embeddings]
        losses = map(self.loss, map(self.predictor, embeddings), means_of_others)
        return sum(losses) / len(views)


def train(method, config, split, *, epochs, lr):
    """The trained encoder. `split` is some of the images in a folder of classes."""
    torch.manual_seed(config.run.seed)
    encoder, views = config.encoder_spec.build(), config.views
    model = method(encoder).to(memory_format=torch.channels_last)
    transform = FastSiamTransform(
        num_views=method.views,
        input_size=config.train.view_size or config.data.image_size,
        min_scale=views.crop_scale[0],
        hf_prob=views.flip,
        gaussian_blur=0.0,
        normalize={"mean": list(config.data.mean), "std": list(config.data.std)},
    )
    folder = LightlyDataset(str(split.path), transform=transform)
    loader = DataLoader(
        Subset(folder, split.rows.tolist()), BATCH_SIZE, shuffle=True, drop_last=True
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for _ in range(epochs):
        for batch, _, _ in loader:
            model([view.to(memory_format=torch.channels_last) for view in batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return encoder
