"""A ResNet as the pickle that detectron2 reads, with the configuration file that it needs."""

import io
import logging
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from dcfast.artifacts.files import write_bytes
from dcfast.models.spec import EncoderSpec

log = logging.getLogger(__name__)

# Without a version, detectron2 guesses how old a configuration file is.
CONFIG_VERSION = 2
# Each norm is a child of its convolution there.
PARTS = {
    "bn1": "conv1.norm",
    "bn2": "conv2.norm",
    "bn3": "conv3.norm",
    "downsample.0": "shortcut",
    "downsample.1": "shortcut.norm",
}
KEY = re.compile(r"(?:layer(?P<stage>\d)\.(?P<block>\d+)\.)?(?P<part>.+)\.(?P<tensor>\w+)")


def save_detectron2(path: Path, resnet: Any, spec: EncoderSpec, record: Mapping[str, Any]) -> None:
    """`resnet` is one of torchvision's, without its `fc`. detectron2 can build each of them."""
    settings = detectron2_settings(resnet, spec)
    contents = {
        "model": {
            _renamed(name): tensor.contiguous().numpy()
            for name, tensor in resnet.state_dict().items()
            if not name.endswith("num_batches_tracked")
        },
        # Without an author, the checkpointer would take these for Caffe2's names.
        "__author__": "dcfast",
        "matching_heuristics": True,
        "dcfast": {**record, "settings": settings},
    }
    _PortablePickler(file := io.BytesIO(), protocol=4).dump(contents)
    write_bytes(path, file.getvalue())
    config = _nested({"VERSION": CONFIG_VERSION, "MODEL.WEIGHTS": str(path.absolute()), **settings})
    write_bytes(config_path(path), yaml.safe_dump(config, default_flow_style=None).encode())
    log.info(
        "Wrote %s. Merge it into detectron2's configuration after the model's own file: "
        "without it, the weights load and give wrong features.",
        config_path(path),
    )


class _PortablePickler(pickle.Pickler):
    """NumPy 2 pickles an array by a private module's name, which NumPy 1 lacks."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        return NotImplemented


def config_path(weights: Path) -> Path:
    return weights.with_suffix(".yaml")


def detectron2_settings(resnet: Any, spec: EncoderSpec) -> dict[str, Any]:
    """Its defaults are for BGR images and another placing of strides, which load with no error."""
    # The depth counts the main path's convolutions, and the linear layer that is left out here.
    depth = 1 + sum("conv" in name for name, _ in resnet.named_modules())
    return {
        "INPUT.FORMAT": "RGB",
        "MODEL.PIXEL_MEAN": [round(255 * value, 4) for value in spec.mean],
        "MODEL.PIXEL_STD": [round(255 * value, 4) for value in spec.std],
        "MODEL.RESNETS.DEPTH": depth,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": resnet.layer2[0].conv1.in_channels,
        "MODEL.RESNETS.NUM_GROUPS": resnet.groups,
        "MODEL.RESNETS.WIDTH_PER_GROUP": resnet.base_width,
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
    }


def _nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def _renamed(name: str) -> str:
    key = KEY.fullmatch(name)
    assert key is not None
    block = f"res{int(key['stage']) + 1}.{key['block']}" if key["stage"] else "stem"
    return f"{block}.{PARTS.get(key['part'], key['part'])}.{key['tensor']}"
