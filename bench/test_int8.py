"""A ResNet-18's ONNX graph in int8, beside the same graph in fp32."""

import onnx
import pytest
import torch

from dcfast.export.int8 import quantised
from dcfast.export.onnx_file import OnnxEncoder, save_onnx
from dcfast.models.resnet import ResNet

IMAGES = torch.randn(8, 3, 224, 224)


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "resnet18.onnx"
    save_onnx(path, ResNet("resnet18", 3, small_stem=False).eval(), IMAGES.shape[1:], {})
    whole = onnx.load(path)
    return {"fp32": whole, "dcfast": quantised(whole, iter([IMAGES]))}


@pytest.mark.parametrize("implementation", ["dcfast", "fp32"])
def test_int8(measure, graphs, implementation):
    graph = graphs[implementation].SerializeToString()
    network = OnnxEncoder(graph)
    measure(
        lambda: network(IMAGES),
        subject="ResNet-18 in int8, 8 images of 224×224",
        implementation=implementation,
        items=len(IMAGES),
        unit="images",
        peer=implementation != "dcfast",
        memory=False,
        note=f"{len(graph) / 1e6:.1f} MB",
    )
