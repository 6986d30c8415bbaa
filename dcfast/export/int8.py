"""A graph in 8-bit integers, by ONNX Runtime's tools."""

import logging
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dcfast.errors import UserError
from dcfast.export.onnx_file import require

# These stay in integers between convolutions, so that nothing is converted back and forth.
BETWEEN_CONVOLUTIONS = ("Add", "Relu", "Clip", "MaxPool")
# An adapter's layer and a classifier's give these. The scores hang on their fine differences.
KEPT_EXACT = {"features", "logits"}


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
    convolutional, linear = _convolutional_nodes(model.graph), _linear_nodes(model.graph)
    if not (convolutional or linear):
        raise UserError("This graph has no layer that int8 would shrink. Export it without --int8.")
    with tempfile.TemporaryDirectory() as folder:
        whole, rounded = Path(folder, "whole.onnx"), Path(folder, "rounded.onnx")
        whole.write_bytes(model.SerializeToString())
        # It gives advice through the root logger, which would then print our lines twice too.
        silence = logging.NullHandler()
        logging.root.addHandler(silence)
        try:
            if _weights(model.graph, convolutional) >= _weights(model.graph, linear):
                tools.quantize_static(
                    whole,
                    rounded,
                    _Batches(batches),
                    nodes_to_quantize=[node.name for node in convolutional],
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
                    nodes_to_quantize=[node.name for node in linear],
                    per_channel=True,
                    reduce_range=True,
                )
        finally:
            logging.root.removeHandler(silence)
        return require("onnx").load_from_string(rounded.read_bytes())


def _convolutional_nodes(graph: Any) -> list[Any]:
    """The convolutions, and whatever reads nothing but their results."""
    nodes, rounded = [], {""} | {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        is_between = node.op_type in BETWEEN_CONVOLUTIONS and rounded.issuperset(node.input)
        if node.op_type == "Conv" or is_between:
            nodes.append(node)
            rounded.update(node.output)
    return nodes


def _linear_nodes(graph: Any) -> list[Any]:
    weights = {tensor.name for tensor in graph.initializer}
    return [
        node
        for node in graph.node
        if node.op_type == "MatMul" and node.input[1] in weights and not KEPT_EXACT & {*node.output}
    ]


def _weights(graph: Any, nodes: list[Any]) -> int:
    names = {name for node in nodes for name in node.input}
    return sum(math.prod(tensor.dims) for tensor in graph.initializer if tensor.name in names)
