"""Run as a script: each exported classifier in a folder labels the images in another.

It knows only what the files' metadata says, as someone who deploys them would.
"""

import json
import sys
from pathlib import Path

import onnxruntime
import timm
import torch
import torchvision
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from support.export_docs import make_transform

folder, paths, found = Path(sys.argv[1]), sorted(Path(sys.argv[2]).rglob("*.png")), {}


for file in folder.iterdir():
    if file.suffix == ".onnx":
        session = onnxruntime.InferenceSession(file)
        record = json.loads(session.get_modelmeta().custom_metadata_map["dcfast"])
    else:
        with safe_open(file, "pt") as opened:
            record = json.loads(opened.metadata()["dcfast"])
    pictures = [Image.open(path).convert("RGB") for path in paths]
    images = torch.stack([*map(make_transform(record["spec"]), pictures)])
    if "timm" in record:
        model = timm.create_model(**record["timm"])
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        # Pillow resizes for timm, and its rounding differs by up to a level in each direction.
        levels = 255 * torch.tensor(record["spec"]["std"]).view(3, 1, 1)
        assert ((torch.stack([*map(transform, pictures)]) - images) * levels).abs().max() < 2.5
    elif "torchvision" in record:
        model = torchvision.models.get_model(**record["torchvision"])
    if file.suffix == ".onnx":
        logits = torch.from_numpy(session.run(["logits"], {"images": images.numpy()})[0])
    else:
        model.load_state_dict(load_file(file), strict=True)
        logits = model.eval()(images)
    found[file.name] = {
        str(path): (record["classes"][int(row.argmax())], row.max().item())
        for path, row in zip(paths, logits.softmax(1), strict=True)
    }

assert not any(name.startswith("dcfast") for name in sys.modules)
json.dump(found, sys.stdout)
