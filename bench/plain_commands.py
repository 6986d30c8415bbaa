"""What a user would write in place of each command, with timm, torchvision and scikit-learn.

usage: plain_commands.py COMMAND MODEL SIDE IMAGES OUT. MODEL is a timm name, or `small`.
"""

import sys
from pathlib import Path


def network(name, classes=0):
    import timm
    from torch import nn

    if name != "small":
        size = {"img_size": side} if "vit" in name else {}
        return timm.create_model(name, num_classes=classes, **size).eval()
    layers = []
    for inputs, outputs in [(3, 32), (32, 64), (64, 128), (128, 512)]:
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs)]
        layers.append(nn.ReLU(inplace=True))
    head = nn.Linear(512, classes) if classes else nn.Identity()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head).eval()


def outputs(model, folder):
    import os

    import torch
    from timm.data import create_transform
    from torchvision.datasets import ImageFolder

    data = ImageFolder(folder, create_transform(side, interpolation="bicubic", crop_pct=1.0))
    loader = torch.utils.data.DataLoader(data, 64, num_workers=len(os.sched_getaffinity(0)))
    with torch.inference_mode():
        return torch.cat([model(images) for images, _ in loader]), data


def embed():
    import numpy as np

    features, data = outputs(network(name), images)
    np.savez(out, features=features, paths=[path for path, _ in data.samples])


def predict():
    scores, data = outputs(network(name, 10), images)
    rows = zip(data.samples, *scores.softmax(1).max(1), strict=True)
    out.write_text("".join(f"{path},{label},{chance}\n" for (path, _), chance, label in rows))


def classify(classifier):
    model = network(name)
    (bank, train), (queries, val) = (outputs(model, images / split) for split in ("train", "val"))
    out.write_text(str(classifier.fit(bank, train.targets).score(queries, val.targets)))


def knn():
    from sklearn.neighbors import KNeighborsClassifier

    classify(KNeighborsClassifier(20, metric="cosine", weights="distance"))


def linear():
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    classify(make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)))


def onnx():
    import torch

    blank, batch = torch.zeros(2, 3, side, side), {0: torch.export.Dim("batch")}
    torch.onnx.export(network(name), (blank,), out, dynamic_shapes=(batch,), verbose=False)


if __name__ == "__main__":
    command, name, side, images, out = sys.argv[1:]
    side, images, out = int(side), Path(images), Path(out)
    {job.__name__: job for job in (embed, predict, knn, linear, onnx)}[command]()
