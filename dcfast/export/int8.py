"""A graph in 8-bit integers, by ONNX Runtime's tools."""

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dcfast.export.onnx_file import require

# The adapter's layer and a classifier's are small, and the scores hang on their fine differences.
ROUNDED = ["Conv", "Add", "Relu", "MaxPool"]


class _Batches:
    """As ONNX Runtime reads them."""

    def __init__(self, batches: Iterator[Tensor]) -> None:
        self._batches = batches

    def get_next(self) -> dict[str, np.ndarray] | None:
        images = next(self._batches, None)
        return None if images is None else {"images": images.contiguous().numpy()}


def quantised(model: Any, batches: Iterator[Tensor]) -> Any:
    """The graph with its layers in int8, whose ranges are those that `batches` of images reach."""
    tools = require("onnxruntime.quantization")
    with tempfile.TemporaryDirectory() as folder:
        whole, rounded = Path(folder, "whole.onnx"), Path(folder, "rounded.onnx")
        whole.write_bytes(model.SerializeToString())
        before = logging.root.manager.disable
        logging.disable(logging.WARNING)  # It gives advice through the root logger.
        try:
            if _is_convolutional(model):
                tools.quantize_static(
                    whole,
                    rounded,
                    _Batches(batches),
                    op_types_to_quantize=ROUNDED,
                    per_channel=True,
                    activation_type=tools.QuantType.QUInt8,
                    # With all 8 bits in the weights, sums overflow on processors without VNNI.
                    reduce_range=True,
                    extra_options={"CalibMovingAverage": True},
                )
            else:  # A transformer's activations have outliers that no fixed range suits.
                tools.quantize_dynamic(
                    whole,
                    rounded,
                    op_types_to_quantize=["MatMul"],
                    per_channel=True,
                    reduce_range=True,
                )
        finally:
            logging.disable(before)
        return require("onnx").load_from_string(rounded.read_bytes())


def _is_convolutional(model: Any) -> bool:
    """Whether most of the weights are in convolutions."""
    sizes = {tensor.name: np.prod(tensor.dims) for tensor in model.graph.initializer}

    def weights(kind: str) -> float:
        inputs = (name for node in model.graph.node if node.op_type == kind for name in node.input)
        return sum(sizes.get(name, 0) for name in inputs)

    return weights("Conv") >= weights("MatMul")
