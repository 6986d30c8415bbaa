"""What a user would write in place of each command, with timm, torchvision and scikit-learn.

usage: plain_commands.py COMMAND MODEL WEIGHTS SIDE IMAGES OUT. MODEL is a timm name, or `small`.
"""

import json
import sys
from collections import OrderedDict
from pathlib import Path


def network():
    import timm
    from safetensors.torch import load_file
    from torch import nn

    if name == "small":
        model = nn.Sequential(OrderedDict(blocks=nn.Sequential()))
        for inputs, outputs in [(3, 32), (32, 64), (64, 128), (128, 512)]:
            conv, norm = nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs)
            model.blocks.append(
                nn.Sequential(OrderedDict(conv=conv, norm=norm, relu=nn.ReLU(True)))
            )
        model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    else:
        size = {"img_size": side} if "vit" in name else {}
        model = timm.create_model(name, num_classes=0, **size)
    model.load_state_dict(load_file(weights))
    return model.eval()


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

    features, data = outputs(network(), images)
    np.savez(out, features=features, paths=[path for path, _ in data.samples])


def predict():
    from torch import nn

    scores, data = outputs(nn.Sequential(network(), nn.Linear(512, 10)), images)
    rows = zip(data.samples, *scores.softmax(1).max(1), strict=True)
    out.write_text("".join(f"{path},{label},{chance}\n" for (path, _), chance, label in rows))


def classify(classifier):
    model = network()
    (bank, train), (queries, val) = (outputs(model, images / split) for split in ("train", "val"))
    top1 = 100 * classifier.fit(bank, train.targets).score(queries, val.targets)
    out.with_suffix(".json").write_text(json.dumps({"top1": top1}))


def knn():
    from sklearn.neighbors import KNeighborsClassifier

    classify(KNeighborsClassifier(20, metric="cosine", weights="distance"))


def logistic_regression():
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    return Pipeline([("scale", StandardScaler()), ("fit", LogisticRegression(max_iter=1000))])


def linear():
    classify(logistic_regression())


def tuned():
    """As dcfast does, it chooses among eight settings on a tenth of the training images."""
    from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit

    grid = {"fit__C": [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1]}
    tenth = StratifiedShuffleSplit(1, test_size=0.1, random_state=0)
    classify(GridSearchCV(logistic_regression(), grid, cv=tenth))


def onnx():
    import torch

    blank, batch = torch.zeros(2, 3, side, side), {0: torch.export.Dim("batch")}
    torch.onnx.export(network(), (blank,), out, dynamic_shapes=(batch,), verbose=False)


if __name__ == "__main__":
    command, name, weights, side, images, out = sys.argv[1:]
    side, images, out = int(side), Path(images), Path(out)
    {job.__name__: job for job in (embed, predict, knn, linear, tuned, onnx)}[command]()
