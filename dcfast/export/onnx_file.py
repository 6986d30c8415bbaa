"""ONNX graphs: writing an encoder's or a classifier's, and running an encoder's."""

import json
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from dcfast.artifacts.files import check_stamp, write_bytes
from dcfast.errors import DamagedFile, UserError
from dcfast.models.adapter import split_adapter
from dcfast.models.sizes import is_built_for_a_size
from dcfast.models.spec import EncoderSpec
from dcfast.models.transformers_backbone import TransformersBackbone
from dcfast.runtime.imports import importing

log = logging.getLogger(__name__)

# The oldest that torch's exporter writes without converting, and so the most widely read.
OPSET = 18
# Large enough that no feature map is one cell wide, which the exporter would take for a constant.
TRACED_SIZE = (128, 192)
CHECKED_SIZES = [(96, 64), (75, 117)]
# Of the features' norm. Rounding stays a hundred times below it.
TOLERANCE = 1e-3
FATAL_ONLY = 4

Convert = Callable[[Any], Any]
"""Maps a finished graph to the one that is written."""


class OnnxEncoder(nn.Module):
    graph: Tensor
    """The file's bytes. They are its weights, to whatever stores or compares those."""

    def __init__(self, graph: bytes) -> None:
        super().__init__()
        runtime = require("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = FATAL_ONLY  # It would print each error that it also raises.
        self.session = runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self.takes_any_size = not isinstance(self.session.get_inputs()[0].shape[-1], int)
        self.register_buffer("graph", torch.frombuffer(bytearray(graph), dtype=torch.uint8))

    def forward(self, images: Tensor) -> Tensor:
        (features,) = self.session.run(None, {"images": images.cpu().contiguous().numpy()})
        return torch.from_numpy(features).to(images.device)

    def forward_stages(self, images: Tensor) -> NoReturn:
        raise UserError("An ONNX graph gives only the pooled features. Name its run.")


def save_onnx(
    path: Path,
    encoder: nn.Module,
    image_shape: tuple[int, int, int],
    record: Mapping[str, Any],
    head: nn.Linear | None = None,
    convert: Convert | None = None,
) -> None:
    """The graph gives `features`, or with a `head`, `logits`."""
    require("onnxscript")
    require("onnxruntime")
    channels, size = image_shape[0], image_shape[1:]
    if isinstance(encoder, OnnxEncoder):
        model = require("onnx").load_from_string(encoder.graph.numpy().tobytes())
    else:
        log.info("Tracing the encoder, and checking its graph.")
        model = _trace_encoder(encoder, channels, size)
    if model.graph.input[0].type.tensor_type.shape.dim[-1].HasField("dim_value"):
        log.info("This graph takes only images of %d×%d pixels, height first.", *size)
    if head is not None:
        _append_head(model.graph, head)
    if convert is not None:
        model = convert(model)
    # The exporter leaves stack traces here, which would give away the user's folders.
    for node in model.graph.node:
        node.ClearField("metadata_props")
    model.ClearField("metadata_props")
    model.metadata_props.add(key="dcfast", value=json.dumps(record))
    write_bytes(path, model.SerializeToString())


def check_images(channels: int, height: int, width: int) -> Tensor:
    """Fixed noise, on which an export is compared with its source."""
    return torch.randn(1, channels, height, width, generator=torch.Generator().manual_seed(0))


def is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= TOLERANCE * expected.norm())


def _append_head(graph: Any, head: nn.Linear) -> None:
    """Not traced with the encoder, since that may be a graph already."""
    onnx = require("onnx")
    tensors = {f"classifier:{name}": tensor for name, tensor in head.state_dict().items()}
    graph.initializer.extend(onnx.numpy_helper.from_array(t.numpy(), n) for n, t in tensors.items())
    graph.node.append(onnx.helper.make_node("Gemm", ["features", *tensors], ["logits"], transB=1))
    shape = ["batch", head.out_features]
    graph.ClearField("output")
    graph.output.append(onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, shape))


def _trace_encoder(network: nn.Module, channels: int, size: tuple[int, int]) -> Any:
    """A graph for any size where one gives PyTorch's features, or else one for `size` alone.

    The exporter drops what a network assumes about sizes, so only running the graph can tell.
    """
    if _may_take_any_size(network):
        with suppress(torch.onnx.OnnxExporterError):
            model = _trace(network, channels, *TRACED_SIZE, any_size=True)
            if _agrees(model, network, channels, [size, *CHECKED_SIZES]):
                return model
    try:
        model = _trace(network, channels, *size, any_size=False)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"PyTorch cannot export this encoder to ONNX: {reason}") from None
    if not _agrees(model, network, channels, [size]):
        raise UserError("This encoder's ONNX graph does not give its features, so none is written.")
    return model


def _may_take_any_size(encoder: nn.Module) -> bool:
    network, _ = split_adapter(encoder)
    # A transformer's grid of patches is traced as a constant.
    has_patches = isinstance(network, TransformersBackbone) and network.patch_side > 1
    # TensorFlow's padding nests a formula of the size in each layer, and the exporter's time
    # grows exponentially with their depth.
    pads_by_size = any(type(part).__name__.endswith("2dSame") for part in network.modules())
    return not (is_built_for_a_size(network) or has_patches or pads_by_size)


def _trace(network: nn.Module, channels: int, height: int, width: int, *, any_size: bool) -> Any:
    sides = dict.fromkeys((2, 3), torch.export.Dim.AUTO) if any_size else {}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            network,
            (torch.zeros(2, channels, height, width),),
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
def _agrees(
    model: Any, network: nn.Module, channels: int, sizes: Iterable[tuple[int, int]]
) -> bool:
    try:
        graph = OnnxEncoder(model.SerializeToString())
        batches = (check_images(channels, *size) for size in sizes)
        return all(is_close(graph(images), network(images)) for images in batches)
    # Neither ONNX Runtime nor timm has one kind of error for a size that does not fit.
    except Exception:
        return False


def load_onnx(path: Path) -> tuple[OnnxEncoder, EncoderSpec]:
    require("onnxruntime")
    graph = path.read_bytes()
    try:
        encoder = OnnxEncoder(graph)
        metadata = encoder.session.get_modelmeta().custom_metadata_map
        record = dict(json.loads(metadata.get("dcfast", "{}")))
    # ONNX Runtime's errors have no base class of their own.
    except Exception as error:
        raise DamagedFile(f"{path} is damaged, or is no ONNX file ({error}).") from None
    check_stamp(path, record, "encoder")
    return encoder, EncoderSpec.model_validate(record["spec"])


def require(module: str) -> Any:
    try:
        with importing():
            return import_module(module)
    except ImportError:
        raise UserError(
            "ONNX needs the `onnx` extra. Install it with: pip install onnx onnxruntime onnxscript"
        ) from None
