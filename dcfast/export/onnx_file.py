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

from dcfast.artifacts.files import check_stamp, stamp, write_bytes
from dcfast.errors import DamagedFile, UserError
from dcfast.models.spec import EncoderSpec
from dcfast.runs.encoder_file import StoredEncoder

log = logging.getLogger(__name__)

# The oldest that torch's exporter writes without converting, and so the most widely read.
OPSET = 18
# Large enough that no feature map is one cell wide, which the exporter would take for a constant.
TRACED_SIZE = (128, 192)
CHECKED_SIZES = [(96, 64), (75, 117)]
# Of the features' norm. Rounding stays a hundred times below it.
TOLERANCE = 1e-3
FATAL_ONLY = 4


class OnnxEncoder(nn.Module):
    def __init__(self, session: Any) -> None:
        super().__init__()
        self._session = session
        self.takes_any_size = not isinstance(session.get_inputs()[0].shape[-1], int)

    def forward(self, images: Tensor) -> Tensor:
        (features,) = self._session.run(None, {"images": images.cpu().contiguous().numpy()})
        return torch.from_numpy(features)


def save_onnx(path: Path, encoder: StoredEncoder, record: Mapping[str, Any]) -> None:
    _require("onnxscript")
    network, size = encoder.network, encoder.spec.image_size
    # timm builds these for one size, and a transformer's grid of patches is traced as a constant.
    is_fixed = getattr(network, "pretrained_cfg", {}).get("fixed_input_size", False)
    model = None if is_fixed else _trace_for_any_size(network)
    if model is None:
        model = _trace(network, size, size, any_size=False)
        log.info("This encoder's graph takes only images of %d×%d pixels.", size, size)
    # The exporter leaves stack traces here, which would give away the user's folders.
    for node in model.graph.node:
        node.ClearField("metadata_props")
    model.metadata_props.add(key="dcfast", value=json.dumps({**stamp("encoder"), **record}))
    write_bytes(path, model.SerializeToString())


def _trace(network: nn.Module, height: int, width: int, *, any_size: bool) -> Any:
    sides = dict.fromkeys((2, 3), torch.export.Dim.AUTO) if any_size else {}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            network,
            (torch.zeros(2, 3, height, width),),
            input_names=["images"],
            output_names=["features"],
            dynamic_shapes=({0: torch.export.Dim("batch"), **sides},),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


@torch.no_grad()
def _trace_for_any_size(network: nn.Module) -> Any | None:
    """A graph that gives PyTorch's features at other sizes than the traced one, if there is one.

    The exporter drops what a network assumes about sizes, so only running the graph can tell.
    """
    _require("onnxruntime")
    try:
        model = _trace(network, *TRACED_SIZE, any_size=True)
    except torch.onnx.OnnxExporterError:
        return None
    graph = OnnxEncoder(_open_session(model.SerializeToString()))
    for size in CHECKED_SIZES:
        images = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0))
        try:
            expected, found = network(images), graph(images)
        # Neither ONNX Runtime nor timm has one kind of error for a size that does not fit.
        except Exception:
            return None
        if (found - expected).norm() > TOLERANCE * expected.norm():
            return None
    return model


def _open_session(graph: bytes) -> Any:
    runtime = _require("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = FATAL_ONLY  # It would print each error that it also raises.
    return runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def load_onnx(path: Path) -> tuple[OnnxEncoder, EncoderSpec]:
    _require("onnxruntime")
    graph = path.read_bytes()
    try:
        session = _open_session(graph)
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
