"""Run as a script: the features that each library gives for the exported files in a folder."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
import torchvision
from safetensors import safe_open
from safetensors.torch import load_file

folder = Path(sys.argv[1])
images, features = np.load(folder / "images.npy"), {}

for path in folder.glob("*.torchvision.safetensors"):
    with safe_open(path, "pt") as file:
        name = json.loads(file.metadata()["dcfast"])["spec"]["backbone"]
    model = torchvision.models.get_model(name)
    model.fc = torch.nn.Identity()
    model.load_state_dict(load_file(path))
    features[path.name] = model.eval()(torch.from_numpy(images)).detach().numpy()

for path in folder.glob("*.timm.safetensors"):
    model = timm.create_model(path.name.split(".")[0], num_classes=0, checkpoint_path=path)
    features[path.name] = model.eval()(torch.from_numpy(images)).detach().numpy()

for path in folder.glob("*.onnx"):
    (features[path.name],) = onnxruntime.InferenceSession(path).run(None, {"images": images})

assert not any(name.startswith("dcfast") for name in sys.modules)
np.savez(folder / "features.npz", **features)
