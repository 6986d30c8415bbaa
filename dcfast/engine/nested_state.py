"""Tensors and plain values in any nest of containers, as named tensors and with no pickle."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dcfast.engine.task import Tensors

SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, torch.Size)}
FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (dict, list, int, float)}
DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}

Memory = tuple[torch.device, int, torch.dtype]
Blocks = dict[Memory, tuple[str, Tensor]]
"""Each piece of memory that the tensors lie in, as a name and a flat tensor."""


def _memory_of(tensor: Tensor) -> Memory:
    return tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype


class Unstorable(Exception):
    """Its text names the type of the value."""


class StateCodec:
    """The nest is JSON, whose bytes are one more tensor. A parameter is stored as its name."""

    def __init__(self, parameters: Mapping[str, Tensor], device: torch.device, prefix: str) -> None:
        self._parameters, self._device, self._prefix = parameters, device, prefix
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._owners = {_memory_of(parameter): name for name, parameter in parameters.items()}

    def can_pack(self, value: Any) -> bool:
        try:
            self._encode(value, {})
        except (Unstorable, RecursionError):
            return False
        return True

    def pack(self, value: Any) -> Tensors:
        found: Blocks = {}
        nest = self._encode(value, found)
        packed = {name: block.to("cpu", copy=True) for name, block in found.values()}
        # Some optimisers keep their counts on the host.
        on_device = {name: block.device == self._device for name, block in found.values()}
        text = json.dumps({"nest": nest, "on_device": on_device})
        packed["nest"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        return {self._prefix + name: tensor for name, tensor in packed.items()}

    def unpack(self, packed: Mapping[str, Tensor]) -> Any:
        record = json.loads(packed[f"{self._prefix}nest"].numpy().tobytes())
        blocks = {name: parameter.detach() for name, parameter in self._parameters.items()}
        for name, on_device in record["on_device"].items():
            device = self._device if on_device else "cpu"
            blocks[name] = packed[self._prefix + name].to(device, copy=True)
        return self._decode(record["nest"], blocks)

    def _block_of(self, tensor: Tensor, found: Blocks) -> str:
        """Tensors that share memory must go on sharing it, with each other or with a parameter."""
        key = _memory_of(tensor)
        if key in self._owners:
            return self._owners[key]
        if key not in found:
            length = tensor.untyped_storage().nbytes() // tensor.element_size()
            found[key] = f"#{len(found)}", tensor.detach().as_strided((length,), (1,), 0)
        return found[key][0]

    def _encode(self, value: Any, found: Blocks) -> Any:
        """A plain value as it is, and any other as a list that starts with its kind."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return [kind, value.tolist(), value.dtype.str, value.shape]
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._names:
            return ["parameter", self._names[id(value)]]
        if isinstance(value, Tensor) and value.layout == torch.strided:
            block = self._block_of(value, found)
            return ["tensor", block, value.shape, value.stride(), value.storage_offset()]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value)]
        if isinstance(value, torch.Generator):
            return ["generator", value.get_state().tolist(), value.device.type == "cpu"]
        if isinstance(value, dict):
            factory = getattr(value, "default_factory", None)
            if factory is None or factory in FACTORIES.values():
                pairs = [self._encode(pair, found) for pair in value.items()]
                return ["dict", pairs, factory and factory.__name__]
        if isinstance(value, deque):
            return ["deque", self._encode(list(value), found), value.maxlen]
        if type(value) in SEQUENCES.values():
            return [type(value).__name__, [self._encode(item, found) for item in value]]
        raise Unstorable(type(value).__name__)

    def _decode(self, code: Any, tensors: Tensors) -> Any:
        match code:
            case ["array", values, dtype, shape]:
                return np.array(values, dtype).reshape(shape)
            case ["scalar", value, dtype, _]:
                return np.dtype(dtype).type(value)
            case ["parameter", name]:
                return self._parameters[name]
            case ["tensor", block, shape, stride, offset]:
                return tensors[block].as_strided(shape, stride, offset)
            case ["dtype", name]:
                return DTYPES[name]
            case ["generator", state, on_host]:
                generator = torch.Generator("cpu" if on_host else self._device)
                return generator.set_state(torch.tensor(state, dtype=torch.uint8))
            case ["dict", pairs, factory]:
                entries = dict(self._decode(pair, tensors) for pair in pairs)
                return defaultdict(FACTORIES[factory], entries) if factory else entries
            case ["deque", items, length]:
                return deque(self._decode(items, tensors), length)
            case [kind, items]:
                return SEQUENCES[kind]([self._decode(item, tensors) for item in items])
        return code
