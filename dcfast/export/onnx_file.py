"""An encoder as an ONNX graph: writing one, and running one."""

import json
import logging
import warnings
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dcfast.artifacts.atomic import write_bytes
from dcfast.artifacts.encoder_file import StoredEncoder
from dcfast.artifacts.stamp import DamagedFile, check_stamp, stamp
from dcfast.errors import UserError
from dcfast.models.spec import EncoderSpec

# The oldest that torch's exporter writes without converting, and so the most widely read.
OPSET = 18


class OnnxEncoder(nn.Module):
    def __init__(self, session: Any) -> None:
        super().__init__()
        self._session = session

    def forward(self, images: Tensor) -> Tensor:
        (features,) = self._session.run(None, {"images": images.cpu().contiguous().numpy()})
        return torch.from_numpy(features)


def save_onnx(path: Path, encoder: StoredEncoder, record: Mapping[str, Any]) -> None:
    _require("onnxscript")
    size = encoder.spec.image_size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            encoder.network,
            (torch.zeros(2, 3, size, size),),
            input_names=["images"],
            output_names=["features"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # The exporter leaves stack traces here, which would give away the user's folders.
    for node in model.graph.node:
        node.ClearField("metadata_props")
    model.metadata_props.add(key="dcfast", value=json.dumps({**stamp("encoder"), **record}))
    write_bytes(path, model.SerializeToString())


def load_onnx(path: Path) -> tuple[OnnxEncoder, EncoderSpec]:
    runtime, graph = _require("onnxruntime"), path.read_bytes()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        record = dict(json.loads(session.get_modelmeta().custom_metadata_map.get("dcfast", "{}")))
    # ONNX Runtime's errors have no base class of their own.
    except Exception as error:
        raise DamagedFile(f"{path} is damaged, or is no ONNX file ({error}).") from None
    check_stamp(path, record, "encoder")
    return OnnxEncoder(session), EncoderSpec.model_validate(record["spec"])


def _require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise UserError(
            "ONNX needs the `onnx` extra. Install it with: pip install onnx onnxruntime onnxscript"
        ) from None
